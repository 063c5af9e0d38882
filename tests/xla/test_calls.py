"""Methods, arguments, mutable state and schedules, in NNX and in plain functions."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx

import qjax
from tests.models.support import Net, normal, relative_error
from tests.xla.support import STATIC, W8A8, flat, recipe

X = normal(4, 6, 8)


def dense(seed=0):
    return nnx.Linear(8, 8, rngs=nnx.Rngs(seed))


class Autoencoder(nnx.Module):
    def __init__(self):
        self.encoder, self.decoder, self.dropout = dense(), dense(1), nnx.Dropout(0.5)

    def encode(self, batch, *, mask=None, twice=False, rngs=None):
        z = self.dropout(self.encoder(batch["x"]), deterministic=rngs is None, rngs=rngs)
        return {"z": z * (1 + twice) if mask is None else z * mask, "name": None}

    @nnx.jit
    def decode(self, z):
        return self.decoder(z)

    def sample(self, count):
        return self.decoder(jax.random.normal(jax.random.key(0), (count, 8)))

    def describe(self):
        return f"{self.encoder.in_features} features"


def test_other_methods_with_keywords_options_and_pytrees():
    model, mask = Autoencoder(), normal(4, 6, 1)
    methods = {"encode": qjax.Arguments({"x": X}, mask=mask), "decode": X}
    wrapped = qjax.wrap(model, recipe(STATIC), methods=methods)
    qjax.calibrate(wrapped, [qjax.Arguments({"x": X}, mask=mask)], method="encode")
    qjax.calibrate(wrapped, [X], method="decode")
    wrapped.eval()
    assert wrapped.describe() == "8 features"
    for call in (
        lambda m: m.encode({"x": X}, mask=mask)["z"],
        lambda m: m.encode({"x": X[:1, :3]}, twice=True)["z"],
        lambda m: m.encode({"x": X}, rngs=nnx.Rngs(1))["z"],
        lambda m: m.decode(X),
        lambda m: m.sample(2),
    ):
        assert 1e-4 < relative_error(call(wrapped), call(model)) < 0.03
    rngs = nnx.Rngs(1)
    assert not np.array_equal(*(wrapped.encode({"x": X}, rngs=rngs)["z"] for _ in range(2)))


@dataclasses.dataclass
class Config:
    inner: object


class Gained(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x):
        return nn.Dense(8)(x) * self.config.inner.gains[0]


def configured(place, config):
    def forward(m, x, option=None):
        return m.a(x) * (option or m.config).inner.gains[0]

    if place == "Linen":
        model = qjax.linen.wrap(Gained(config), "w8")
        variables = {"params": {"Dense_0": {"kernel": normal(8, 8), "bias": normal(8)}}}
        return lambda: model.apply(variables, X)
    if place == "option":
        model = qjax.wrap(Net(forward, a=dense()), "w8", X, option=config)
        return lambda: model(X, option=config)
    model = qjax.wrap(Net(forward, a=dense(), config=config), "w8", X)
    model = qjax.convert(model) if place == "converted" else model
    return lambda: model(X)


@pytest.mark.parametrize("place", ["wrapped", "converted", "option", "Linen"])
def test_a_changed_config_is_seen_and_an_unchanged_one_compiles_nothing(place, caplog):
    config = Config(types.SimpleNamespace(gains=[1.0]))
    config.inner.parent = config
    call = configured(place, config)
    first = np.asarray(call())
    config.inner.gains[0] = 2.0
    np.testing.assert_array_equal(call(), 2 * first)
    config.inner.gains[0] = 1.0
    with jax.log_compiles():
        np.testing.assert_array_equal(call(), first)
    assert not caplog.messages


def test_a_method_without_inputs_is_traced_only_once():
    calls = []

    class Logging(nnx.Linear):
        def log(self):
            calls.append(isinstance(self.kernel[...], jax.core.Tracer))

    wrapped = qjax.wrap(Logging(8, 8, rngs=nnx.Rngs(0)), "w8", X)
    for _ in range(3):
        wrapped.log()
    assert calls == [True, False, False, False]


def test_a_layer_may_be_named_like_a_kind_of_range():
    quantized = qjax.transform(lambda params, x: x @ params["a:history"], recipe(STATIC))
    with pytest.raises(qjax.NotCalibratedError):
        quantized({"a:history": normal(8, 2)}, X)


def test_a_method_without_an_example_works_unless_it_needs_a_range():
    wrapped = qjax.wrap(Autoencoder(), "w4", methods={"decode": X})
    assert 0.01 < relative_error(wrapped.encode({"x": X})["z"], wrapped.encoder(X)) < 0.15
    wrapped = qjax.wrap(Autoencoder(), recipe(STATIC), methods={"decode": X})
    with pytest.raises(ValueError, match=r"reaches 'encoder'.*`methods`"):
        wrapped.encode({"x": X})


def test_an_integer_model_from_another_method():
    wrapped = qjax.wrap(Autoencoder(), "int8", methods={"decode": X})
    qjax.calibrate(wrapped, [X])
    wrapped.eval()
    np.testing.assert_array_equal(wrapped.decode(X), qjax.convert(wrapped)(X))


def test_decoding_with_a_cache_uses_the_ranges_of_the_whole_sequence():
    model = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    wrapped, causal = qjax.wrap(model, recipe(STATIC), X), nnx.make_causal_mask(X[..., 0])
    qjax.calibrate(wrapped, [X], mask=causal)
    wrapped.eval()
    whole = wrapped(X, mask=causal)
    wrapped.init_cache(X.shape)
    step = nnx.jit(lambda model, x: model(x, decode=True))
    steps = jnp.concatenate([step(wrapped, X[:, t : t + 1]) for t in range(6)], 1)
    assert wrapped.cache_index[...] == 6
    assert relative_error(steps, whole) < 1e-3 < relative_error(whole, model(X, mask=causal))


FORMATS = {
    "by tensor": ({"format": "int4", "granularity": "tensor"}, qjax.Spec("int4")),
    "by channel": ({"format": "e4m3"}, qjax.Spec("e4m3", axis=1)),
    "by block": ({"format": "uint3", "block_size": 3}, qjax.Spec("uint3", 0, 3)),
    "mxfp4": ({"format": "mxfp4"}, qjax.Spec("mxfp4", 0)),
    "clipped": (
        {"format": "int2", "range_method": "mse"},
        qjax.Spec("int2", 1, range_method="mse"),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("role", ["weights", "activations"])
def test_formats_and_granularities(name, role):
    (format, spec), layer, x = FORMATS[name], dense(), X[0]
    kernel, y = layer.kernel[...], qjax.wrap(layer, recipe({role: format}), x)(x)
    expected = (
        x @ qjax.fake_quant(kernel, spec)
        if role == "weights"
        else qjax.fake_quant(x.T, spec).T @ kernel
    )
    np.testing.assert_allclose(y, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("fields", "ranges"), [({"granularity": "channel"}, 8), ({"block_size": 3}, 3)]
)
def test_static_ranges_by_feature(fields, ranges):
    x = X * 4.0 ** np.arange(8, dtype=np.float32)
    model = Net(lambda m, x: x @ m.w[...], w=nnx.Param(jnp.eye(8)))
    wrapped = qjax.wrap(model, recipe({"activations": {"static": True, **fields}}), x)
    qjax.calibrate(wrapped, [x])
    assert wrapped.qjax.ranges["w"].shape == (ranges, 2)
    assert 0 < relative_error(wrapped(x)[..., 2], x[..., 2]) < 0.02


def test_rules_choose_by_path_and_kind_and_can_leave_a_layer_in_float():
    def forward(m, x):
        return m.a(x), m.b(x), m.c(x), x @ x.mT

    model = Net(forward, a=dense(), b=dense(), c=dense())
    rules = {"match": "a"}, {"match": "b", "weights": {"format": "int3"}}, {"ops": "dense", **W8A8}
    errors = list(map(relative_error, qjax.wrap(model, recipe(*rules), X)(X), model(X)))
    assert max(errors[0], errors[3]) < 1e-6 < errors[2] < 0.02 < errors[1]
    with pytest.raises(qjax.RecipeError, match="quantizes nothing"):
        qjax.wrap(model, recipe({"ops": "conv", **W8A8}), X)
    with pytest.raises(qjax.RecipeError, match="that layer is a dense"):
        qjax.wrap(model, recipe({"match": "a", "ops": "conv", **W8A8}, W8A8), X)


@pytest.mark.parametrize("preset", ["w8", "w4", "nf4", "mxfp4", "int8-dynamic"])
def test_presets_need_no_calibration_and_add_no_state(preset):
    model = nnx.Linear(8, 8, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    wrapped = qjax.wrap(model, preset, X)
    y = jax.jit(lambda x: wrapped(x))(X)
    assert y.dtype == jnp.bfloat16
    assert 0 < relative_error(y, model(X)) < 0.2
    assert len(jax.tree.leaves(nnx.state(wrapped))) == 2


def test_a_call_that_asks_for_eval_mode_moves_no_range():
    class Moded(nnx.Linear):
        def __call__(self, x, train):
            return super().__call__(x)

    wrapped = qjax.wrap(Moded(8, 8, rngs=nnx.Rngs(0)), recipe(STATIC), X, False)
    wrapped(X, True)
    wrapped(2 * X, False)
    wrapped(2 * X, train=False)
    assert wrapped.qjax.step[...] == 1


def test_gptq_refuses_its_own_result_but_takes_new_weights():
    model = dense()
    wrapped = qjax.wrap(model, "w4-gptq", X)
    qjax.calibrate(wrapped, [X])
    first = wrapped.kernel[...]
    with pytest.raises(ValueError, match="already rounded"):
        qjax.calibrate(wrapped, [X])
    nnx.update(wrapped, nnx.state(model))
    qjax.calibrate(wrapped, [X])
    np.testing.assert_array_equal(wrapped.kernel[...], first)


def test_static_ranges_need_calibration_in_eval_mode():
    wrapped = qjax.wrap(dense(), recipe(STATIC), X)
    wrapped.eval()
    with pytest.raises(qjax.NotCalibratedError):
        wrapped(X)
    with pytest.raises(Exception, match=r"qjax\.calibrate"):
        nnx.jit(lambda model: model(X))(wrapped).block_until_ready()


@pytest.mark.parametrize("fields", [{"target": "xla", "rules": [STATIC]}, {"rules": [{}]}])
def test_quantization_starts_and_ranges_freeze_at_given_steps_in_one_compilation(fields):
    model, traces = nnx.Sequential(dense()), []
    wrapped = qjax.wrap(
        model, qjax.Recipe(start_step=2, freeze_step=3, range_momentum=0.5, **fields), X
    )

    @nnx.jit
    def step(wrapped, x):
        traces.append(1)
        return wrapped(x)

    exact, highs = [], []
    for gain in (1, 0.9, 0.8, 0.7, 0.6):
        exact.append(relative_error(step(wrapped, gain * X), model(gain * X)) < 1e-3)
        highs.append(wrapped.qjax.ranges["layers/0"][1])
    assert exact == [True, True, False, False, False]
    assert highs[0] > highs[1] > highs[2] == highs[3] == highs[4]
    assert len(traces) == 1


@pytest.mark.parametrize("fields", [{"target": "xla", "rules": [STATIC]}, {"rules": [{}]}])
def test_training_continues_identically_from_a_checkpoint(fields, tmp_path):
    def start():
        model = nnx.Sequential(dense(), nnx.gelu, nnx.Dropout(0.2, rngs=nnx.Rngs(0)), dense(1))
        wrapped = qjax.wrap(model, qjax.Recipe(start_step=1, freeze_step=5, **fields), X)
        return wrapped, nnx.Optimizer(wrapped, optax.adamw(1e-2, weight_decay=0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))

    original, restored = start(), start()
    for seed in range(3):
        step(*original, normal(4, 6, 8, seed=seed))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(original))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "state", nnx.state(restored)))
    for seed in range(3, 7):
        for each in (original, restored):
            step(*each, normal(4, 6, 8, seed=seed))
    assert restored[0].qjax.step[...] == 7
    states = (flat(nnx.state(each, nnx.Not(nnx.RngKey))) for each in (original, restored))
    np.testing.assert_array_equal(*states)


def mlp(params, x, *, gain=1.0):
    return jnp.tanh(x @ params["hidden"]["kernel"]) @ params["out"] * gain


PARAMS = {"hidden": {"kernel": normal(8, 16) / 3}, "out": normal(16, 2)}


def test_transform_of_a_plain_function():
    quantized = qjax.transform(mlp, recipe({"match": "out"}, {"weights": {"format": "int4"}}))
    kernel = qjax.fake_quant(PARAMS["hidden"]["kernel"], qjax.Spec("int4", axis=1))
    rounded = PARAMS | {"hidden": {"kernel": kernel}}
    results = (
        jax.jit(jax.value_and_grad(lambda p, f=f: f(p, X, gain=2.0).sum()))(params)
        for f, params in ((quantized, PARAMS), (mlp, rounded))
    )
    np.testing.assert_allclose(*map(flat, results), rtol=1e-4, atol=1e-5)
    with pytest.raises(qjax.RecipeError, match="Did you mean 'hidden'"):
        qjax.transform(mlp, recipe({"match": "hiden", **W8A8}))(PARAMS, X)


def test_transform_with_ranges_as_explicit_state_converts():
    quantized = qjax.transform(mlp, "int8", X)
    with pytest.raises(qjax.NotCalibratedError):
        quantized(PARAMS, X)
    calibrated = quantized.calibrate(PARAMS, [X])
    _, state = jax.jit(quantized.train)(PARAMS, 2 * X, state=calibrated)
    assert state.ranges["input"][1] > calibrated.ranges["input"][1]
    y = quantized(PARAMS, X, state=state)
    assert relative_error(y, mlp(PARAMS, X)) < 0.03
    np.testing.assert_array_equal(y, quantized.convert(PARAMS, state)(X))
