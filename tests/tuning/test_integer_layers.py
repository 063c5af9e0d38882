"""`calibrate(..., fit_weights=True)` for integer models."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import qjax
from qjax.nnx.verbs import prepare_as_example
from qjax.tuning import integer
from qjax.wrapping.integer import lift_call
from tests.models.support import Net, calibrated, normal, relative_error, shaken

UNEQUAL = np.float32([0.1, 0.3, 1, 3])


def images(count, seed):
    """Neighbours are alike, as in real pictures."""
    return normal(count, 1, 1, 2, seed=seed) + normal(count, 4, 4, 2, seed=seed + 9) / 2


def separable(between=lambda x: nnx.avg_pool(x, (2, 2), (2, 2))):
    def kernel(key, shape, dtype):  # Flax's own initializer compiles for each shape.
        return jax.device_put(normal(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5))

    def forward(m, x):
        x = nnx.relu(m.depth(nnx.relu(m.norm(m.stem(x)))))
        return m.head(between(x).reshape(len(x), -1))

    own = {"rngs": nnx.Rngs(0), "kernel_init": kernel}
    layers = {
        "stem": nnx.Conv(2, 4, (3, 3), use_bias=False, **own),
        "norm": nnx.BatchNorm(4, rngs=own["rngs"]),
        "depth": nnx.Conv(4, 8, (3, 3), feature_group_count=4, **own),
        "head": nnx.Linear(32, 3, **own),
    }
    model = shaken(Net(forward, **layers))
    for variable, factors in zip(
        (model.norm.scale, model.norm.bias, model.depth.kernel),
        (UNEQUAL, UNEQUAL, 1 / UNEQUAL.repeat(2)),
        strict=True,
    ):
        variable[...] = jax.device_put(np.asarray(variable[...]) * factors)
    model.eval()
    return model


@jax.jit
def call(model, x):
    return nnx.clone(model)(x)


def test_fitting_halves_the_error_on_new_data():
    model, x, held_out = separable(), images(128, 0), images(128, 1)
    wrapped = calibrated(model, x, recipe="w4a4")
    before = relative_error(wrapped(held_out), call(model, held_out))
    qjax.calibrate(wrapped, [x], fit_weights=True)
    assert relative_error(wrapped(held_out), call(model, held_out)) < before / 2
    np.testing.assert_array_equal(wrapped.norm.var[...], model.norm.var[...])


@pytest.mark.parametrize(
    ("between", "reaches_head"),
    [
        (lambda x: nnx.max_pool(x, (2, 2), (2, 2)), True),
        (lambda x: nnx.avg_pool(x, (2, 2), (2, 2)) + 1, False),
        (lambda x: x.reshape(len(x), 32, 4).max(2), False),
    ],
)
def test_equalizing_keeps_the_float_function_in_both_modes(between, reaches_head):
    model, x = separable(between), images(128, 0)
    wrapped = qjax.wrap(model, "w4a4", x)
    prepared, state, inputs = prepare_as_example(wrapped, None, qjax.Arguments(x))
    leaves, lifted = prepared.subject.leaves(), lift_call(prepared, state, inputs)
    trained = frozenset(n for n, leaf in enumerate(leaves) if leaf.is_trained)
    editor, twin = integer.Editor(lifted, state, trained), nnx.clone(model)
    integer.equalize(editor, [integer.Batch(lifted, inputs)])
    for number, new in editor.changed.items():
        _, layer, name = leaves[number].path.parts
        getattr(getattr(twin, layer), name).set_value(new)
    assert np.ptp(np.log(twin.norm.scale[...])) < np.ptp(np.log(model.norm.scale[...])) / 2
    assert (np.asarray(twin.head.kernel[...]) != model.head.kernel[...]).any() == reaches_head
    for mode in (nnx.Module.eval, nnx.Module.train)[: 1 + reaches_head]:
        mode(model), mode(twin)
        np.testing.assert_allclose(call(twin, x), call(model, x), atol=1e-4)


def test_a_function_keeps_the_weights_that_it_shares_or_switches_off():
    def function(p, x):
        x = x @ p["tied"] @ p["tied"]
        return x @ p["turned"].T * p["gain"]

    params = {
        "tied": normal(4, 4),
        "turned": normal(4, 4, seed=1),
        "gain": np.float32([0, 1, 1, -2]),
    }
    x = normal(64, 4)
    x[0, 0] = np.nan
    fitted, _ = qjax.transform(function, "w4a4", x).fit(params, [x])
    np.testing.assert_array_equal(fitted["tied"], params["tied"])
    assert (fitted["turned"] != params["turned"]).any(1).tolist() == [False, True, True, True]
    assert 0 < relative_error(fitted["turned"], params["turned"]) < 0.5


def test_linen_ships_the_fitted_codes_and_other_recipes_are_refused():
    model, x = nn.Dense(64), normal(64, 4)
    variables = {"params": {"kernel": normal(4, 64), "bias": normal(64)}}
    wrapped = qjax.linen.wrap(model, "w4a4", x)
    fitted = qjax.linen.calibrate(wrapped, variables, [x], fit_weights=True)
    constants = qjax.linen.convert(wrapped, fitted).constants
    shipped = {key.rpartition(":")[2]: array for key, array in constants.items()}
    weights = shipped["weights"] * shipped["weight_scale"][None]
    np.testing.assert_allclose(weights, fitted["params"]["kernel"], rtol=1e-4, atol=1e-6)
    with pytest.raises(ValueError, match="learned: true"):
        qjax.linen.calibrate(qjax.linen.wrap(model, "int8", x), variables, [x], fit_weights=True)
