"""Each kind of layer stays close to float, and gives the same bits in every runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.models.support import Net, assert_ships, normal, op_names, shaken

pytestmark = pytest.mark.usefixtures("quick_compiles")
IMAGES, SIGNALS = normal(3, 9, 10, 8), normal(3, 21, 8)


def conv(outputs=8, size=(3, 3), **options):
    return nnx.Conv(8, outputs, size, rngs=nnx.Rngs(1), **options)


def norm(channels=8, **options):
    return nnx.BatchNorm(channels, rngs=nnx.Rngs(2), **options)


def assert_all_ship(branches, folder, x, tolerance, **layers):
    """One model with an input and an output for each branch, since compiling takes the time."""
    model = Net(lambda m, xs: {name: branches[name](m, xs[name]) for name in xs}, **layers)
    return assert_ships(shaken(model), folder, dict.fromkeys(branches, x), tolerance=tolerance)


@pytest.mark.parametrize("x", [IMAGES, SIGNALS], ids=["2-D", "1-D"])
def test_convolutions(x, tmp_path):
    settings = [
        {"strides": 2},
        {"size": (2, 4), "strides": (1, 3), "padding": "VALID", "use_bias": False},
        {"kernel_dilation": (2, 3), "strides": 2, "padding": [(3, 0), (1, 4)]},
        {"padding": [(-1, 2), (0, -2)]},
        {"padding": "CIRCULAR"},
        {"padding": "REFLECT", "size": (5, 3)},
        {"feature_group_count": 8, "outputs": 24, "kernel_dilation": 2},
        {"feature_group_count": 8, "size": (8, 8)},
        {"feature_group_count": 2, "outputs": 6},
        {"size": (4,), "padding": "CAUSAL", "kernel_dilation": 2},
        {"size": (3,), "strides": 2, "feature_group_count": 8},
    ]
    convs = {str(s): conv(**s) for s in settings if len(s.get("size", (3, 3))) == x.ndim - 2}
    branches = {name: lambda m, x, name=name: m.convs[name](x) for name in convs}
    assert_all_ship(branches, tmp_path, x, 0.02, convs=nnx.Dict(convs))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.ConvTranspose(8, 8, (3, 3), (2, 2), rngs=nnx.Rngs(0)),
        lambda: nnx.ConvTranspose(8, 8, (4, 2), (2, 1), transpose_kernel=True, rngs=nnx.Rngs(0)),
        lambda: conv(feature_group_count=4),
    ],
)
def test_batch_norm_folds_along_the_true_output_channel(make, tmp_path):
    model = shaken(nnx.Sequential(make(), norm(), nnx.relu))
    converted = assert_ships(model, tmp_path, IMAGES, tolerance=0.02)
    assert not {"ScaledSum", "Table"} & set(op_names(converted))


def test_channels_first_convolutions_keep_their_layout_and_lose_their_inner_transposes(tmp_path):
    def forward(m, x):
        for kernel in (m.first, m.second):
            x = nnx.relu(jax.lax.conv(x, kernel[...], (1, 1), "SAME") + m.bias[...][:, None, None])
        return x

    first, second = (nnx.Param(jnp.asarray(normal(9, 9, 3, 3, seed=s))) for s in (1, 2))
    model = Net(forward, first=first, second=second, bias=nnx.Param(jnp.asarray(normal(9))))
    converted = assert_ships(model, tmp_path, IMAGES)
    assert op_names(converted) == ["Transpose", "Conv", "Conv", "Transpose"]


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda m, x: x @ m.w[...], (8, 5)),
        (lambda m, x: jax.jit(jnp.dot)(x[:, 0], m.w[...].T), (5, 8)),
        (lambda m, x: jnp.einsum("oct,btc->ob", m.w[...], x), (5, 8, 21)),
        (lambda m, x: jnp.einsum("btc,thd->bhcd", x, m.w[...]), (21, 2, 3)),
        (lambda m, x: x @ m.w[...], (8,)),
    ],
)
def test_matmuls_however_written(forward, shape, tmp_path):
    model = Net(forward, w=nnx.Param(jnp.asarray(normal(*shape, seed=3))))
    assert_ships(model, tmp_path, SIGNALS, tolerance=0.02)


def test_clamps_fuse_however_written(tmp_path):
    clamps = [
        nnx.relu,
        nnx.relu6,
        nnx.hard_tanh,
        lambda x: jnp.where(x > 0, x, 0),
        lambda x: 0.5 * (x + jnp.abs(x)),
        lambda x: jnp.clip(x, -0.3, 0.8),
    ]
    branches = {str(i): lambda m, x, f=f: f(m.norm(m.conv(x))) for i, f in enumerate(clamps)}
    converted = assert_all_ship(branches, tmp_path, 3 * IMAGES, 0.05, conv=conv(), norm=norm())
    assert op_names(converted) == ["Conv"] * len(clamps)


def test_any_elementwise_function_is_one_table(tmp_path):
    functions = [
        nnx.gelu,
        nnx.silu,
        jax.nn.mish,
        nnx.hard_swish,
        nnx.elu,
        lambda x: jnp.where(x > 0.3, x, 0),
        lambda x: x + jnp.sin(3 * x) ** 2,
    ]
    branches = {str(i): lambda m, x, f=f: f(m.conv(x)) for i, f in enumerate(functions)}
    branches["learned"] = lambda m, x: m.prelu(m.conv(x))
    converted = assert_all_ship(branches, tmp_path, IMAGES, 0.08, conv=conv(), prelu=nnx.PReLU(0.2))
    assert sorted(op_names(converted)) == ["Conv"] * len(branches) + ["Table"] * len(branches)


MOVES_AND_POOLS = {
    "max pool": lambda x: nnx.max_pool(x, (3, 3), (2, 2), "SAME"),
    "padded max pool": lambda x: nnx.max_pool(x - 9, (3, 2), (2, 1), [(1, 1), (1, 0)]),
    "1-D max pool": lambda x: nnx.max_pool(x[:, 0], (2,), (2,)),
    "global max": lambda x: x.max((1, 2)),
    "average pool": lambda x: nnx.avg_pool(x, (2, 2), (2, 2)),
    "padded average pool": lambda x: nnx.avg_pool(x, (3, 3), (1, 1), "SAME"),
    "uncounted padding": lambda x: nnx.avg_pool(x, (3, 3), (2, 2), "SAME", False),
    "whole-image pool": lambda x: nnx.avg_pool(x, (9, 10)),
    "mean": lambda x: x.mean((1, 2)),
    "mean of channels": lambda x: x.mean(-1, keepdims=True),
    "long mean": lambda x: jnp.abs(x).mean((1, 2, 3)),
    "minima": lambda x: (x.min(1), nnx.min_pool(x + 9, (3, 2), (2, 1), "SAME")),
    "pixel shuffle": lambda x: (
        x.reshape(-1, 9, 10, 2, 2, 2).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 18, 20, 2)
    ),
    "sum": lambda x: x.sum(1),
    "transpose": lambda x: x.transpose(0, 3, 1, 2).reshape(len(x), -1),
    "slices": lambda x: x[:, 7:1:-2, -1, None, 1::3],
    "split and stack": lambda x: jnp.stack(jnp.split(x, 2, -1)[::-1], 1),
    "pad": lambda x: jnp.pad(x, [(0, 0), (1, 2), (0, 0), (3, 0)]),
    "pad with a value": lambda x: jnp.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], constant_values=7),
    "upsample": lambda x: x.repeat(2, 1).repeat(2, 2),
    "many pieces": lambda x: jnp.tile(x, (1, 1, 23, 1)),
    "identity": lambda x: (x, x),
}


def test_moves_and_pools(tmp_path):
    branches = {name: lambda m, x, f=f: f(x) for name, f in MOVES_AND_POOLS.items()}
    assert assert_all_ship(branches, tmp_path, IMAGES, 0.02).graph.any_batch


def test_large_windows_keep_their_gain(tmp_path):
    x = np.abs(normal(2, 120, 130, 3)) * np.array([1, 2, 3], np.float32)
    model = nnx.Sequential(lambda x: (x.mean((1, 2)), nnx.avg_pool(x, (40, 50), (30, 30))))
    assert_ships(model, tmp_path, x, tolerance=0.005)


JOINS = {
    "residual": lambda m, x: nnx.relu(x + m.a(x)),
    "difference": lambda m, x: m.a(x) - m.b(x),
    "one tensor in three sums": lambda m, x: (x + m.a(x), x + m.b(x), m.a(x) - x),
    "maxout": lambda m, x: (jnp.maximum(m.a(x), m.b(x)), jnp.minimum(x[:, :1], x)),
    "gate": lambda m, x: m.a(x) * nnx.sigmoid(m.b(x)),
    "squeeze and excite": lambda m, x: x + x * nnx.sigmoid(m.a(x).mean((1, 2), keepdims=True)),
    "product on one grid": lambda m, x: x[:, 1:] * x[:, :-1],
    "dense block": lambda m, x: jnp.concatenate([x, nnx.relu(m.a(x)), m.b(x)], -1),
    "concat and sum of the same": lambda m, x: jnp.concatenate([x + m.a(x), x], 1),
    "batch norm alone": lambda m, x: m.a(nnx.relu(m.norm(x))) + x,
    "input scaling": lambda m, x: m.a((x / 255 - np.arange(8) / 300) / np.arange(1, 9)),
    "positions": lambda m, x: x + normal(9, 10, 8, seed=5),
}


def test_joins(tmp_path):
    layers = {"a": conv(), "b": conv(size=(1, 1)), "norm": norm()}
    assert assert_all_ship(JOINS, tmp_path, IMAGES, 0.05, **layers).graph.any_batch


def test_several_inputs_and_outputs(tmp_path):
    def forward(m, image, extra):
        features = m.a(image).mean((1, 2)) + extra["tabular"]
        return {"logits": m.head(features), "more": [features, extra["gain"] * features]}

    model = shaken(Net(forward, a=conv(), head=nnx.Linear(8, 4, rngs=nnx.Rngs(0))))
    assert_ships(model, tmp_path, IMAGES, {"tabular": normal(3, 8), "gain": normal(3, 1, seed=4)})


def test_uint8_images_and_a_bfloat16_model(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, IMAGES.shape, np.uint8)
    layers = conv(dtype=jnp.bfloat16), norm(dtype=jnp.bfloat16), nnx.relu, conv(dtype=jnp.bfloat16)
    model = shaken(nnx.Sequential(lambda x: x / 255, *layers, nnx.gelu))
    assert op_names(assert_ships(model, tmp_path, images)) == ["Table", "Conv", "Conv", "Table"]
