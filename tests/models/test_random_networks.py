"""Seeded random networks from all supported ops: no output differs in any runtime."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.models.support import assert_same_bits, calibrated, normal, relative_error, shaken

NETWORKS = int(os.environ.get("QJAX_RANDOM_NETWORKS", "3"))
ACTIVATIONS = [nnx.relu, nnx.relu6, nnx.gelu, nnx.silu, jnp.tanh, nnx.leaky_relu, nnx.hard_swish]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_conv(rng, shape, rngs):
    channels, spatial = shape[-1], len(shape) - 2
    groups = pick(rng, [1, 1, channels, 2 if channels % 2 == 0 else 1])
    outputs = groups * int(rng.integers(1, 3 if groups > 2 else 9))
    padding = pick(
        rng, ["SAME", "SAME", tuple((int(rng.integers(2, 5)), 2) for _ in range(spatial))]
    )
    layers = [
        nnx.Conv(
            channels,
            outputs,
            tuple(rng.integers(1, 4, spatial).tolist()),
            pick(rng, [1, 1, 2]),
            padding=padding,
            kernel_dilation=pick(rng, [1, 1, 2]),
            feature_group_count=groups,
            use_bias=rng.random() < 0.7,
            rngs=rngs,
        )
    ]
    layers += [nnx.BatchNorm(outputs, rngs=rngs)] * (rng.random() < 0.5)
    layers += [nnx.Dropout(0.2, rngs=rngs)] * (rng.random() < 0.2)
    return nnx.Sequential(*layers, *[pick(rng, ACTIVATIONS)] * (rng.random() < 0.7))


def random_layer(rng, shape, rngs):
    spatial, gain = len(shape) - 2, float(np.exp(rng.normal()))
    window, strides = (pick(rng, [2, 3]),) * spatial, (pick(rng, [1, 2]),) * spatial
    widths = [(0, 0), *(tuple(rng.integers(0, 3, 2).tolist()) for _ in shape[1:])]
    return pick(
        rng,
        [
            *[lambda: random_conv(rng, shape, rngs)] * 5,
            lambda: nnx.Linear(shape[-1], int(rng.integers(2, 12)), rngs=rngs),
            lambda: nnx.BatchNorm(shape[-1], rngs=rngs),
            lambda: pick(rng, ACTIVATIONS),
            lambda: lambda x: x * gain,
            lambda: lambda x: nnx.max_pool(x, window, strides, "SAME"),
            lambda: lambda x: nnx.avg_pool(x, window, strides, "SAME"),
            lambda: lambda x: jnp.pad(x, widths),
            lambda: lambda x: x.swapaxes(1, -1),
            lambda: lambda x: x[:, shape[1] // 3 :: 2],
            lambda: lambda x: x.reshape(len(x), -1, shape[-1]),
        ],
    )()


class Join(nnx.Module):
    """Combines the latest tensor with an earlier one, which it first brings to the same shape."""

    def __init__(self, rng, earlier, latest, rngs):
        self.kind = pick(rng, ["add", "add", "sub", "mul", "concat"])
        self.same = earlier[1:] == latest[1:]
        self.fit = nnx.Linear(earlier[-1], latest[-1], rngs=rngs)

    def __call__(self, earlier, x):
        if not self.same:
            means = self.fit(earlier.mean(tuple(range(1, earlier.ndim - 1))))
            earlier = means.reshape(len(x), *[1] * (x.ndim - 2), -1)
        if self.kind == "concat":
            return jnp.concatenate([x, jnp.broadcast_to(earlier, x.shape)], -1)
        return {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply}[self.kind](x, earlier)


class RandomNetwork(nnx.Module):
    def __init__(self, seed, shapes):
        rng, rngs = np.random.default_rng(seed), nnx.Rngs(seed)
        shapes, layers, sources = list(shapes), [], []
        for _ in range(rng.integers(5, 10)):
            latest = len(shapes) - 1
            if latest and rng.random() < 0.35:
                alike = [i for i, shape in enumerate(shapes[:-1]) if shape == shapes[-1]]
                sources.append((pick(rng, alike or range(latest)), latest))
                layers.append(Join(rng, shapes[sources[-1][0]], shapes[-1], rngs))
            else:
                sources.append((latest,))
                layers.append(random_layer(rng, shapes[-1], rngs))
            operands = [jax.ShapeDtypeStruct(shapes[i], jnp.float32) for i in sources[-1]]
            shapes.append(jax.eval_shape(lambda *xs: nnx.clone(layers[-1])(*xs), *operands).shape)
        self.layers, self.sources = nnx.List(layers), tuple(sources)
        self.extra_output = int(rng.integers(len(shapes)))
        self.head = nnx.Linear(int(np.prod(shapes[-1][1:])), 10, rngs=rngs)

    def __call__(self, *inputs):
        tensors = list(inputs)
        for layer, sources in zip(self.layers, self.sources, strict=True):
            tensors.append(layer(*(tensors[i] for i in sources)))
        last = tensors[-1]
        return self.head(last.reshape(len(last), -1)), last, tensors[self.extra_output]


@pytest.mark.parametrize("seed", range(NETWORKS))
def test_random_networks_give_the_same_bits_everywhere(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = (16, *rng.integers(7, 14, pick(rng, [1, 2, 2])).tolist(), int(rng.integers(1, 13)))
    shapes = [shape] * pick(rng, [1, 1, 2])
    inputs = [normal(*shape, seed=seed + i) + rng.normal() for i, shape in enumerate(shapes)]
    model = shaken(RandomNetwork(seed, shapes), seed)
    model.eval()
    wrapped = calibrated(model, *inputs)
    expected = nnx.jit(lambda model: model(*inputs)[1])(model)
    assert relative_error(wrapped(*inputs)[1], expected) < 0.15

    # A step in train mode moves the ranges and the batch statistics.
    wrapped.train()
    wrapped(*inputs)
    wrapped.eval()
    # Wider than in calibration, so that some codes saturate.
    assert_same_bits(
        wrapped, tmp_path, *(1.3 * normal(*shape, seed=99 + i) for i, shape in enumerate(shapes))
    )
