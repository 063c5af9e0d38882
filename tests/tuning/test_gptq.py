"""GPTQ through the public verbs, against rounding to nearest on data that it has not seen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import qjax
from qjax.errors import NotCalibratedError, RecipeError


def recipe(method="gptq", ops=("dense", "conv", "experts"), activations=None, **weights):
    weights = {"format": "int4", "block_size": 8, "symmetric": False, "method": method} | weights
    rule = {"ops": ops, "weights": weights, "activations": activations}
    return qjax.Recipe(target="xla", rules=[rule])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(seed, *shape):
    """Its last axis is close to a subspace of a quarter of the dimensions."""
    basis = normal(99, shape[-1] // 4, shape[-1]) * (4 / shape[-1]) ** 0.5
    return normal(seed, *shape[:-1], len(basis)) @ basis + 0.05 * normal(seed + 50, *shape)


def error(y, exact):
    return float(np.square(np.float32(y) - np.float32(exact)).mean())


def gain(function, params, *shape, batches=None, **weights):
    """GPTQ's squared error over that of rounding to nearest, and what it made of `params`."""
    x = correlated(0, *shape)
    quantized = qjax.transform(function, recipe(**weights))
    fitted, state = quantized.fit(params, batches or [correlated(s, *shape) for s in (1, 2)])
    y, exact = quantized(fitted, x, state=state), jax.jit(function)(params, x)
    # The weights are on their grids, so rounding them changes nothing.
    assert error(y, jax.jit(function)(fitted, x)) < 0.01 * error(y, exact)
    nearest = qjax.transform(function, recipe("nearest", **weights))(params, x)
    return error(y, exact) / error(nearest, exact), fitted, state


def dense(w, x):
    return x @ w


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = nnx.LayerNorm(16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x):
        return x + self.linear(self.norm(x))


class Predictor(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(40, 16, rngs=rngs), nnx.RMSNorm(16, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))

    def __call__(self, tokens):
        run = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.embed.attend(self.norm(run(self.embed(tokens), self.blocks)))


def test_a_scanned_language_model_with_a_tied_head():
    model = nnx.eval_shape(lambda: Predictor(nnx.Rngs(0)))
    for seed, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(model))):
        value = normal(seed, *variable.shape)
        variable.set_value(jnp.asarray(np.exp(value / 2) if path[-1] == "scale" else value / 4))
    before = jax.tree.map(np.array, nnx.state(model))
    tokens, *batches = np.random.default_rng(0).integers(40, size=(3, 128), dtype=np.int32)
    fitted, nearest = (qjax.wrap(model, recipe(how), tokens) for how in ("gptq", "nearest"))
    with pytest.raises(NotCalibratedError):
        fitted(tokens)
    qjax.calibrate(fitted, iter(batches))
    exact = jax.nn.log_softmax(nnx.jit(Predictor.__call__)(model, tokens))

    def divergence(logits):
        return (np.exp(exact) * (exact - jax.nn.log_softmax(logits))).sum(-1).mean()

    assert divergence(fitted(tokens)) < 0.6 * divergence(nearest(tokens))
    converted = qjax.convert(fitted)
    np.testing.assert_allclose(converted(tokens), fitted(tokens), atol=1e-4)
    assert converted.embed.embedding.get_value().values is None  # The lookup reads the codes too.
    # The norms in the block take factors. The last one's result is left as it is.
    assert not np.allclose(fitted.blocks.norm.scale[...], model.blocks.norm.scale[...])
    np.testing.assert_array_equal(fitted.norm.scale[...], model.norm.scale[...])
    jax.tree.map(np.testing.assert_array_equal, before, nnx.state(model))


def test_linen_with_a_grouped_convolution_and_static_activations():
    model = nn.Conv(8, (3, 2), strides=(1, 2), feature_group_count=2, kernel_dilation=(2, 1))
    x, *batches = (correlated(s, 64, 1, 1, 12) + correlated(s, 64, 6, 6, 12) / 4 for s in range(3))
    variables = {"params": {"kernel": normal(0, 3, 2, 6, 8), "bias": normal(1, 8)}}
    errors = []
    for method in ("gptq", "nearest"):
        own = recipe(method, block_size=4, activations={"format": "int12", "static": True})
        wrapped = qjax.linen.wrap(model, own, x)
        y = wrapped.apply(qjax.linen.calibrate(wrapped, variables, batches), x)
        errors.append(error(y, model.apply(variables, x)))
    assert errors[0] < 0.5 * errors[1]


def test_a_scanned_stack_gives_what_its_layers_give_one_by_one():
    def layer(x, w):
        return x + jnp.tanh(x @ w), None

    def scanned(params, x):
        return lax.scan(jax.checkpoint(layer), x, params, reverse=True)[0]

    def looped(params, x):
        for w in params[::-1]:
            x, _ = layer(x, w)
        return x

    stack = normal(0, 3, 16, 16) / 4
    ratio, fitted, state = gain(scanned, stack, 128, 16)
    assert ratio < 0.5
    batches = [correlated(seed, 128, 16) for seed in (1, 2)]
    layers, own = qjax.transform(looped, recipe()).fit(list(stack), batches)
    np.testing.assert_allclose(fitted, np.stack(layers), atol=1e-5)
    np.testing.assert_allclose(
        *state.ranges.values(), [x for _, x in sorted(own.ranges.items())], atol=1e-5
    )


def test_a_weight_first_with_batch_and_two_summed_axes_behind_a_cast():
    def function(w, x):
        w = w.astype(jnp.float32).T[:, 1:].reshape(3, 5, 2, 12)
        return jnp.einsum("eohf,thef->teo", w, x)

    w = jnp.asarray(normal(0, 121, 3), jnp.bfloat16)
    ratio, fitted, _ = gain(function, w, 128, 2, 3, 12)
    assert ratio < 0.6
    assert fitted.dtype == w.dtype
    np.testing.assert_array_equal(fitted[0], w[0])


def test_experts_of_which_one_gets_no_rows():
    def function(w, x):
        return lax.ragged_dot(x, w, jnp.array([50, 0, 78]))

    w = normal(0, 3, 16, 6)
    with pytest.warns(UserWarning, match="fewer rows than inputs"):
        ratio, fitted, _ = gain(function, w, 128, 16, block_size=None, symmetric=True)
    assert ratio < 0.5
    assert error(fitted[1], w[1]) < 0.02


def test_a_shared_weight_serves_both_its_uses():
    def function(w, x):
        return x @ w, x[:, ::-1] @ w

    w, x = normal(0, 16, 16), correlated(0, 128, 16)
    batches = [correlated(1, 128, 16), correlated(2, 64, 16)]
    fitted, _ = qjax.transform(function, recipe()).fit(w, batches)
    nearest = qjax.fake_quant(w, qjax.Spec("int4", 0, 8, symmetric=False))
    for rows in (x, x[:, ::-1]):
        assert error(rows @ fitted, rows @ w) < 0.8 * error(rows @ nearest, rows @ w)


def test_errors_go_to_outputs_that_matter_less():
    """The inputs are white, so only the covariance of the outputs can help."""
    readout, w, x = normal(1, 4, 16).T, normal(0, 16, 16), normal(2, 128, 16)
    nearest = qjax.fake_quant(w, qjax.Spec("int4", 0, 8, symmetric=False))
    quantized = qjax.transform(lambda w, x: (x @ w * readout.T[:, None]).sum(-1), recipe())
    fitted, _ = quantized.fit(w, [x])
    assert error(fitted @ readout, w @ readout) < 0.6 * error(nearest @ readout, w @ readout)


@pytest.mark.parametrize("seed", range(3))
def test_little_data_and_dead_inputs_do_no_harm(seed):
    w, few = normal(seed, 16, 16), np.zeros((128, 16), np.float32)
    few[:seed, :12] = normal(seed + 10, seed, 12)
    with pytest.warns(UserWarning, match="fewer rows than inputs"):
        fitted, _ = qjax.transform(dense, recipe()).fit(w, [few])
    nearest = qjax.fake_quant(w, qjax.Spec("int4", 0, 8, symmetric=False))
    assert error(fitted, w) < 1.3 * error(nearest, w)


@pytest.mark.parametrize("leak", ["none", "result", "parameter"])
def test_a_norm_takes_factors_only_if_nothing_else_reads_it(leak):
    def function(params, x):
        y = x * params["scale"] + params["bias"]
        return x + y @ params["w"] + {"none": 0, "result": y, "parameter": params["scale"]}[leak]

    params = {"scale": np.exp(normal(0, 16)), "bias": normal(1, 16), "w": normal(2, 16, 16)}
    x = correlated(0, 128, 16)
    fitted, _ = qjax.transform(function, recipe()).fit(params, [correlated(1, 128, 16)])
    assert np.array_equal(fitted["scale"], params["scale"]) == (leak != "none")
    assert error(function(fitted, x), function(params, x)) < 0.002 * function(params, x).var()


def test_a_loop_without_gradients_after_the_layer():
    def function(w, x):
        return lax.while_loop(lambda y: abs(y).max() > 1, lambda y: y / 2, x @ w)

    w, x = normal(0, 16, 16), correlated(0, 128, 16)
    with pytest.warns(UserWarning, match="without gradients"):
        fitted, _ = qjax.transform(function, recipe()).fit(w, [correlated(1, 128, 16)])
    nearest = qjax.fake_quant(w, qjax.Spec("int4", 0, 8, symmetric=False))
    assert error(x @ fitted, x @ w) < 0.5 * error(x @ nearest, x @ w)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w, x: x @ (w * 2), "computed by `mul`"),
        (lambda w, x: x @ w + w.sum(), "`reduce_sum` reads the same parameter"),
        (lambda w, x: x @ w @ w.T, "along other axes"),
        (lambda w, x: x @ w[:, :8] + x @ w[:, 8:], "would share a grid"),
        (lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: x), "inside `cond`"),
        (lambda w, x: lax.scan(lambda x, _: (x @ w, None), x, length=2000)[0], "1024 steps"),
    ],
)
def test_what_cannot_be_fitted_is_refused(function, reason):
    with pytest.raises(RecipeError, match=reason):
        qjax.transform(function, recipe()).fit(normal(0, 16, 16), [normal(1, 128, 16)])


def test_bad_calls():
    quantized, w = qjax.transform(dense, recipe()), normal(0, 16, 16)
    with pytest.raises(TypeError, match=r"quantized\.fit"):
        quantized.calibrate(w, [normal(1, 128, 16)])
    with pytest.raises(ValueError, match="no batches"):
        quantized.fit(w, [])
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantized.fit(w, [np.full((128, 16), np.nan, np.float32)])
