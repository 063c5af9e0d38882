"""A sharded training step gives what one device does, and moves no more weights than in float."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.sharding import AxisType

import qjax
from tests.xla.support import STATIC, W8A8, flat, recipe

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

RECIPES = {
    "by block": recipe({"weights": {"format": "int4", "block_size": 32, "symmetric": False}}),
    "dynamic": recipe(W8A8),
    "static": recipe(STATIC),
}
# The specs of the inputs, and of the parameters of the layers that have any.
LAYOUTS = {
    "data": (P("all"), {}),
    "FSDP": (P("all"), {"up": P("all", None), "down": P(None, "all")}),
    "tensor": (P(), {"up": P(None, "all"), "down": P("all", None)}),
}
CNN_LAYOUTS = {  # FSDP splits the batch too, and leaves the batch norm whole.
    "FSDP": (P("all"), {"conv": P(None, None, "all"), "head": P("all")}),
    "tensor": (P(), {"conv": P(None, None, None, "all"), "head": P(None, "all")}),
}
WIDTH, HIDDEN = 128, 512  # Enough for the reductions that only large arrays get.


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


X, IMAGES = normal(8, 3, WIDTH), normal(8, 6, 6, 4)


def like(x):
    """Under explicit sharding, a product over a sharded axis must be told its result's sharding."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


class Mlp(nnx.Module):
    def __init__(self):
        self.up = nnx.Param(jnp.asarray(normal(WIDTH, HIDDEN) / 11))
        self.down = nnx.Param(jnp.asarray(normal(HIDDEN, WIDTH) / 22))

    def __call__(self, x):
        return x + jnp.dot(nnx.relu(x @ self.up[...]), self.down[...], out_sharding=like(x))


class MappedMlp(Mlp):
    def __call__(self, x):
        @functools.partial(
            jax.shard_map,
            mesh=mesh_of(AxisType.Auto),
            in_specs=(P(), *LAYOUTS["tensor"][1].values()),
            out_specs=P(),
        )
        def block(x, up, down):
            return jax.lax.psum(nnx.relu(x @ up) @ down, "all")

        return x + block(x, self.up[...], self.down[...])


class Cnn(nnx.Module):
    def __init__(self):
        self.conv = nnx.Conv(4, 8, (3, 3), use_bias=False, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(8, 4, rngs=nnx.Rngs(1))

    def __call__(self, x):
        y = nnx.gelu(self.norm(self.conv(x, out_sharding=like(x))))
        return self.head(y.mean((1, 2)))


def mesh_of(kind):
    return jax.make_mesh((4,), ("all",), (kind,), devices=jax.devices()[:4])


@contextlib.contextmanager
def sharded(model, x, layout, kind):
    mesh, (inputs, layers) = mesh_of(kind), layout
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        spec = layers.get(path[0], P()) if variable.ndim > 1 else P()
        variable.set_value(jax.device_put(variable[...], jax.NamedSharding(mesh, spec)))
    # Automatic sharding needs no mesh in context.
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        yield jax.device_put(x, jax.NamedSharding(mesh, inputs))


def step(model, x):
    """The output, the gradients and the state after one step of SGD, and the compiled program."""
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest, x):
        model = nnx.merge(graphdef, params, rest, copy=True)
        y = model(x)
        return jnp.square(y).mean(), (y, nnx.state(model, nnx.Not(nnx.Param)))

    def run(params, rest, x):
        gradients, (y, rest) = jax.grad(loss, has_aux=True)(params, rest, x)
        updated = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)
        return {"output": y, "gradients": gradients, "params": updated, "state": rest}

    compiled = jax.jit(run).lower(params, rest, x).compile()
    return compiled(params, rest, x), compiled.as_text()


def trained(model, recipe, x):
    """Calibrating on other data than the step's makes the ranges move, and clip."""
    wrapped = qjax.wrap(model, recipe, x)
    if wrapped.qjax.ranges:
        qjax.calibrate(wrapped, [x * 0.75])
    return step(wrapped, x)


@functools.cache
def on_one_device(make, name):
    return trained(make(), RECIPES.get(name, name), IMAGES if make is Cnn else X)[0]


@functools.cache
def float_step(layout, kind):
    with sharded(model := Mlp(), X, LAYOUTS[layout], kind) as x:
        return step(model, x)


def moved_weights(program):
    """The bytes of each array that is reassembled, if it is as large as one device's weights."""
    moves = r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\("
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", " ".join(re.findall(moves, program)))
    sizes = [(bits, math.prod(map(int, re.findall(r"\d+", shape)))) for bits, shape in arrays]
    return [int(bits or 8) // 8 * size for bits, size in sizes if size >= WIDTH * HIDDEN // 4]


def assert_matches(results, expected):
    # Sums are taken in another order, which may move a value across a tie.
    for key in ("output", "gradients", "state"):
        got, wanted = flat([0, results[key]]), flat([0, expected[key]])
        assert np.linalg.norm(got - wanted) <= 2e-4 * np.linalg.norm(wanted), key


def assert_sharded_alike(tree, reference):
    for x, original in zip(jax.tree.leaves(tree), jax.tree.leaves(reference), strict=True):
        assert x.sharding.is_equivalent_to(original.sharding, x.ndim)


def assert_replicated(state):
    assert all(x.is_fully_replicated and len(x.devices()) == 4 for x in jax.tree.leaves(state))


each_kind = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"]
)


@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", RECIPES)
def test_a_step_matches_one_device_and_gathers_no_weight_for_a_range(name, layout, kind):
    expected, (in_float, float_program) = on_one_device(Mlp, name), float_step(layout, kind)
    with sharded(model := Mlp(), X, LAYOUTS[layout], kind) as x:
        results, program = trained(model, RECIPES[name], x)
    assert_matches(results, expected)
    with pytest.raises(AssertionError, match="output"):
        assert_matches(results, in_float)
    assert_sharded_alike(results["params"], nnx.state(model))
    assert_sharded_alike(results["gradients"], nnx.state(model))
    assert_replicated(results["state"])
    moved, moved_in_float = moved_weights(program), moved_weights(float_program)
    assert bool(moved_in_float) == (layout == "FSDP")
    assert len(moved) <= len(moved_in_float)
    assert sum(moved) <= sum(moved_in_float)


def test_static_ranges_in_a_tensor_parallel_shard_map_cover_all_devices():
    static = recipe({"activations": STATIC["activations"]})
    with sharded(model := MappedMlp(), X, LAYOUTS["tensor"], AxisType.Auto) as x:
        results, program = trained(model, static, x)
    assert_matches(results, trained(Mlp(), static, X)[0])
    assert_replicated(results["state"])
    assert moved_weights(program) == []


def test_in_a_shard_map_the_features_at_one_local_index_share_a_static_range():
    static = recipe({"activations": STATIC["activations"] | {"granularity": "channel"}})
    with sharded(model := MappedMlp(), X, LAYOUTS["tensor"], AxisType.Auto) as x:
        qjax.calibrate(wrapped := qjax.wrap(model, static, x), [x])
    highest = np.maximum(X @ np.asarray(model.up[...]), 0).reshape(-1, HIDDEN // 4).max(0)
    np.testing.assert_allclose(wrapped.qjax.ranges["down"][:, 1], highest, rtol=1e-5)


@each_kind
@pytest.mark.parametrize("layout", CNN_LAYOUTS)
def test_an_integer_model_trains_as_on_one_device(layout, kind):
    expected = on_one_device(Cnn, "int8")
    with sharded(model := Cnn(), IMAGES, CNN_LAYOUTS[layout], kind) as x:
        results, _ = trained(model, "int8", x)
    assert_matches(results, expected)
    for layer in ("conv", "head"):
        for key in ("params", "gradients"):
            assert_sharded_alike(results[key][layer]["kernel"], getattr(model, layer).kernel)
    assert_replicated(results["state"]["qjax"])


def test_a_grouped_convolution_with_gptq_under_explicit_sharding():
    def make():
        return nnx.Conv(4, 8, (3, 3), feature_group_count=2, rngs=nnx.Rngs(0))

    expected, _ = trained(make(), "w4a4-gptq", IMAGES)
    with sharded(model := make(), IMAGES, LAYOUTS["data"], AxisType.Explicit) as x:
        results, _ = trained(model, "w4a4-gptq", x)
    assert_matches(results, expected)
    assert_replicated(results["state"]["qjax"])
