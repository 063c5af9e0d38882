"""The networks that several features are timed on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

import qjax
from benchmarks.speed.feature import Call, normal
from examples.vision_transformer import VisionTransformer

QWIX_INT8 = [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")]


def filled(build: Any, *arguments: Any) -> Any:
    """A model with random weights, made without compiling an initializer for each shape."""
    model = nnx.eval_shape(lambda: build(*arguments, nnx.Rngs(0)))
    for seed, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(model))):
        x = variable.get_value()
        if isinstance(variable, nnx.RngKey):
            variable.set_value(jax.random.key(seed))
        elif x.ndim > 1:
            variable.set_value(normal(*x.shape, dtype=x.dtype, seed=seed) * _spread(x))
        else:
            variable.set_value(jnp.full(x.shape, path[-1] in ("scale", "var"), x.dtype))
    return model


def _spread(weight: Any) -> float:
    return (2 * weight.shape[-1] / weight.size) ** 0.5


def cnn(rngs: nnx.Rngs) -> nnx.Module:
    """Five convolutions of up to 256 channels, with batch norm."""
    layers: list[Any] = []
    for inputs, outputs, stride in (
        (3, 64, 1),
        (64, 128, 2),
        (128, 128, 1),
        (128, 256, 2),
        (256, 256, 1),
    ):
        conv = nnx.Conv(inputs, outputs, (3, 3), stride, use_bias=False, rngs=rngs)
        layers += [conv, nnx.BatchNorm(outputs, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), nnx.Linear(256, 10, rngs=rngs))


def mlp(depth: int, width: int, rngs: nnx.Rngs) -> nnx.Module:
    layers = [(nnx.Linear(width, width, rngs=rngs), nnx.relu) for _ in range(depth)]
    return nnx.Sequential(*sum(layers, ())[:-1])


def vision_transformer(rngs: nnx.Rngs) -> nnx.Module:
    return VisionTransformer(28, 64, 2, rngs)


def calibrated(model: nnx.Module, recipe: str, x: jax.Array) -> nnx.Module:
    wrapped = qjax.wrap(model, recipe, x)
    qjax.calibrate(wrapped, [x], progress=False)
    return wrapped


@functools.lru_cache(1)  # Inputs that differ only in their batch size share a model.
def converted(build: Any, recipe: str, *shape: int) -> tuple[nnx.Module, Any]:
    """The float model and the converted one."""
    model = filled(build)
    model.eval()
    return model, qjax.convert(calibrated(model, recipe, normal(1, *shape)))


def with_qwix(model: nnx.Module, provider: Any, x: jax.Array) -> nnx.Module:
    peer = nnx.clone(model)
    peer.set_attributes(attention_fn=_plain_attention, raise_if_not_found=False)
    # It calls the model once, which would otherwise run op by op.
    return nnx.jit(lambda peer: qwix.quantize_model(peer, provider, x))(peer)


def _plain_attention(q: jax.Array, k: jax.Array, v: jax.Array, **options: object) -> jax.Array:
    """Flax's own uses vmap, inside which Qwix cannot keep its ranges."""
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q / q.shape[-1] ** 0.5, k))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def forward(model: Any, x: jax.Array) -> Call:
    """The model is an argument, so that XLA cannot fold its weights."""
    arrays, tree = jax.tree.flatten(model)

    def run(given: list[jax.Array], x: jax.Array) -> jax.Array:
        return (model if given is arrays else tree.unflatten(given))(x)

    return Call(run, (arrays, x))
