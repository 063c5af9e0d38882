"""A converted model holds the wrapped model's codes, packed, and computes what it does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.sharding import AxisType, Mesh

import qjax
from qjax.serving import views
from tests.models.support import Net, normal
from tests.serving.support import EVERYTHING, TOKENS, W4, Language, assert_close, nbytes, seeded

X = normal(3, 64)


def recipe(**rule):
    return qjax.Recipe(target="xla", rules=[{"weights": W4} | rule])


def linear(inputs=64, outputs=64):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0))


def test_a_language_model_keeps_its_codes_its_methods_and_its_cache():
    model = seeded(Language)
    wrapped = qjax.wrap(model, EVERYTHING, TOKENS[:1, :3])
    converted, wanted = qjax.convert(wrapped), wrapped(TOKENS)
    table = qjax.quantize(model.embed.embedding[...], qjax.Spec("int4", 1, 32, symmetric=False))
    held = converted.embed.embedding.get_value()
    np.testing.assert_array_equal(held.dequantize(), qjax.dequantize(table))
    assert len(held.matrices) == 1
    assert nbytes(nnx.state(converted)) < nbytes(nnx.state(model)) / 5
    assert isinstance(converted, Language)
    assert_close(converted(TOKENS), wanted)

    converted.init_cache(2)
    step = nnx.jit(lambda model, token: model.decode(token))
    assert_close(np.hstack([step(converted, TOKENS[:, [i]]) for i in range(5)]), wanted)
    with pytest.raises(TypeError, match="Call the converted model itself"):
        converted.layers(X)


def test_a_preset_keeps_one_set_of_codes_for_a_tied_table():
    def tied(table, tokens):
        return table[tokens] @ table.T

    table = jnp.asarray(normal(50, 256))
    quantized = qjax.transform(tied, "w4", TOKENS)
    converted = quantized.convert(table)
    assert nbytes(converted) * 8 < 4.3 * table.size
    assert_close(converted(TOKENS), quantized(table, TOKENS))


@pytest.mark.parametrize("preset", ["w8", "w4", "nf4", "mxfp4", "int8-dynamic"])
def test_a_decoding_step_holds_no_float_weight(preset):
    x, model = normal(1, 256), seeded(lambda: linear(256, 512))
    wrapped = qjax.wrap(model, preset, x)
    converted = qjax.convert(wrapped)
    bits = {"w4": 4.3, "nf4": 4.5, "mxfp4": 4.25}.get(preset, 8.125)
    assert converted.kernel.nbytes * 8 <= bits * model.kernel.size
    for rows in (x, normal(16, 256))[: 1 + (preset == "w4")]:
        step = jax.jit(lambda model, x: model(x)).lower(converted, rows).compile()
        assert step.memory_analysis().temp_size_in_bytes < model.kernel.nbytes / 2
        assert_close(step(converted, rows), wrapped(rows))


def test_experts_convolutions_and_control_flow_with_static_activations():
    def forward(params, x):
        routes = jnp.argsort(x[:, :4])[:, :2]
        routed = jnp.einsum("td,tkdf->tkf", x, params["experts"][routes])
        ragged = lax.ragged_dot(x, params["ragged"], jnp.array([1, 0, 1]))
        busy = lax.ragged_dot(jnp.tile(x, (3, 1)), params["ragged"], jnp.array([4, 2, 3]))
        convolved = lax.conv(x[..., None], params["conv"].T, (1,), "SAME")
        looped = lax.fori_loop(0, 2, lambda i, x: params["stack"][i] @ x, x.T)
        return routed, ragged, busy, convolved, looped

    shapes = {"experts": (4, 64, 6), "ragged": (3, 64, 6), "conv": (3, 64, 5), "stack": (2, 64, 64)}
    params = {name: normal(*shape) for name, shape in shapes.items()}
    rule = recipe(activations={"format": "int8", "static": True})
    function = qjax.transform(forward, rule, X)
    with pytest.raises(qjax.NotCalibratedError):
        function.convert(params)
    state = function.calibrate(params, [X])
    converted = function.convert(params, state)
    assert all(weight.values is None for weight in converted.params.values())
    for found, wanted in zip(converted(X), function(params, X, state=state), strict=True):
        assert_close(found, wanted)


def test_a_weight_that_is_needed_in_float_stays_and_a_computed_one_is_announced():
    def forward(params, tokens):
        return params["table"][tokens] @ jnp.tanh(params["computed"]) @ params["table"].T

    params = {"table": normal(50, 64), "computed": normal(64, 64)}
    function = qjax.transform(forward, recipe(ops="dense"), TOKENS)
    with pytest.warns(UserWarning, match="'computed' passes through `tanh`, so it stays float"):
        converted = function.convert(params)
    np.testing.assert_array_equal(converted.params["table"].values, params["table"])
    assert_close(converted(TOKENS), function(params, TOKENS))


def test_adapters_train_on_frozen_codes():
    model = seeded(lambda: Net(lambda m, x: m.b(jnp.tanh(m.a(x))), a=linear(), b=linear()))
    converted = qjax.convert(qjax.wrap(model, recipe(match="[ab]"), X))
    for name in "ab":
        getattr(model, name).kernel[...] = getattr(converted, name).kernel.dequantize()
    adapter = seeded(lambda: nnx.LoRA(64, 2, 64, rngs=nnx.Rngs(0)))

    def gradient(model):
        base, model.a = model.a, nnx.clone(adapter)
        model.a.base_module = nnx.data(base)
        by_adapters = nnx.grad(
            lambda m: jnp.sum(m(X) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )
        return jax.tree.leaves(nnx.jit(by_adapters)(model))

    for found, wanted in zip(gradient(converted), gradient(model), strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_packed_weights_are_sharded_as_their_parameters_were(kind):
    model = seeded(linear)
    weights = qjax.fake_quant(model.kernel[...], qjax.Spec("int4", 0, 32, symmetric=False))
    wanted = X @ np.asarray(weights) + np.asarray(model.bias[...])
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("outputs",), axis_types=(kind,))):
        model.kernel.set_value(jax.device_put(model.kernel.get_value(), jax.P(None, "outputs")))
        converted = qjax.convert(qjax.wrap(model, recipe(), X))
        found = converted(X)
    assert_close(found, wanted)
    assert found.sharding.shard_shape(found.shape) == (3, 32)
    for x in jax.tree.leaves(converted.kernel):
        assert x.addressable_shards[0].data.size * 2 == x.size


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x):
        total = self.variable("cache", "total", jnp.zeros, (64,))
        total.value += nn.Dense(
            64, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None))
        )(x).sum(0)
        return total.value


def test_linen_with_a_cache():
    shapes = jax.eval_shape(Counting().init, jax.random.key(0), X)
    variables = jax.tree.map(lambda x: normal(*x.shape), shapes)
    wrapped = qjax.linen.wrap(Counting(), recipe(), X)
    converted = qjax.linen.convert(wrapped, variables)
    assert nbytes(converted) < nbytes(variables) / 5
    step = jax.jit(lambda model, cache: model.apply(cache, X, mutable=["cache"]))
    found, after = step(converted, {"cache": variables["cache"]})
    assert_close(found, wrapped.apply(variables, X, mutable=["cache"])[0])
    np.testing.assert_array_equal(after["cache"]["total"], found)
    with pytest.raises(TypeError, match="give an example"):
        qjax.linen.convert(qjax.linen.wrap(Counting(), "w4"), variables)


def test_a_method_may_not_change_a_packed_weight():
    class Growing(nnx.Linear):
        def grow(self, x):
            self.kernel[...] += x.T @ x

    converted = qjax.convert(
        qjax.wrap(seeded(lambda: Growing(64, 64, rngs=nnx.Rngs(0))), recipe(), X)
    )
    with pytest.raises(TypeError, match=r"grow\(\) changes 'kernel', which is packed"):
        converted.grow(X)


def test_a_lookup_in_a_table_under_explicit_sharding():
    def look_up(table, tokens):
        return table.at[tokens].get(mode="fill", out_sharding=jax.P())

    table, tokens = normal(50, 64), np.array([3, 49, 50])
    wanted = np.asarray(qjax.fake_quant(table, qjax.Spec("int4", 1, 32, symmetric=False)))
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(AxisType.Explicit,))):
        function = qjax.transform(look_up, recipe(), tokens)
        converted = function.convert(jax.device_put(table, jax.P("rows")))
        found = np.asarray(converted(tokens))
    assert converted.params.values is None
    np.testing.assert_array_equal(found, [wanted[3], wanted[49], np.full(64, np.nan)])


def test_views_follow_random_transposes_and_reshapes():
    random, followed = np.random.default_rng(0), 0
    parameter = np.arange(2 * 4 * 6 * 3).reshape(2, 4, 6, 3)
    shapes = [(8, 18), (2, 24, 3), (4, 1, 36), (6, 2, 12), (144,), (3, 4, 2, 6)]
    for _ in range(200):
        x, view = parameter, views.View(0, views.whole(parameter.shape))
        for _ in range(3):
            order, shape = random.permutation(x.ndim), shapes[random.integers(len(shapes))]
            if not (view := view.transposed(order).reshaped(shape)):
                break
            x, followed = x.transpose(order).reshape(shape), followed + 1
            np.testing.assert_array_equal(views.arranged.__wrapped__(parameter, view.axes), x)
            np.testing.assert_array_equal(views.restored(x, view.axes, parameter.shape), parameter)
    assert followed > 100
