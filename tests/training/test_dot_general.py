"""One product whose forward and backward passes take 8-bit operands."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import qjax
from tests.training.support import MATMUL, error, normal, there_and_back, training

INT8 = training("int8", "int8")


def quantized(recipe, numbers=MATMUL, **options):
    return lambda a, b: qjax.dot_general(a, b, numbers, recipe=recipe, **options)


def test_fp8_is_the_product_of_numpys_fp8_values():
    def rounded(x, dtype):
        x = np.asarray(x, np.float64)
        scale = 2 ** np.ceil(np.log2(np.abs(x).max() / float(ml_dtypes.finfo(dtype).max)))
        return (x / scale).astype(dtype).astype(np.float64) * scale

    x, w, g = normal(9, 33) * 1e-3, normal(33, 7) * 50, normal(9, 7) * 1e-9
    got = there_and_back(quantized("fp8"), x, w, g)
    x, w = (rounded(a, ml_dtypes.float8_e4m3fn) for a in (x, w))
    g = rounded(g, ml_dtypes.float8_e5m2)
    # The tensor cores of an H100 add up FP8 products in fewer bits than float32 has.
    tolerance = 1e-6 if jax.default_backend() == "cpu" else 1e-3
    assert max(map(error, got, (x @ w, g @ w.T, x.T @ g))) < tolerance


def test_int8_takes_the_codes_of_quantize_and_scales_gradients_by_row_and_column():
    sizes = np.logspace(-4, 4, 9, dtype=np.float32)
    x, w, g = normal(9, 33), normal(33, 9), normal(9, 9)
    y, dx, _ = there_and_back(quantized(INT8), x, w, g * sizes[:, None])
    _, _, dw = there_and_back(quantized(INT8), x, w, g * sizes)
    a, b = (qjax.quantize(v, qjax.Spec("int8", axis)) for axis, v in enumerate((x, w)))
    np.testing.assert_array_equal(y, qjax.dot_general(a, b, MATMUL))
    x, w = (np.asarray(qjax.dequantize(q)) for q in (a, b))
    assert error(y, x @ w) < 1e-6
    assert 1e-4 < error(dx / sizes[:, None], np.asarray(g) @ w.T) < 0.01
    assert 1e-4 < error(dw / sizes, x.T @ np.asarray(g)) < 0.01


RECIPES = {
    "int8": (INT8, 0.02),
    "fp8": ("fp8", 0.1),
    "fp8 by row": (training("e4m3", "e5m2", granularity="channel"), 0.1),
    "blocks of 4": (training("e4m3", "e5m2", block_size=4), 0.1),
    "mxfp8": (training("mxfp8", "mxfp8"), 0.1),
    "int8 with fp8": (training("int8", "e5m2", stochastic=True), 0.15),
}


@pytest.mark.parametrize("seed", range(12))
def test_any_dimension_numbers(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcdefgh", rng.permutation([3, 3, 5, 5, 6, 7, 2, 9]), strict=True))
    least = (0, 1, 0, 1)
    batch, summed, left, right = (
        letters[: rng.integers(low, 3)]
        for letters, low in zip(("ab", "cd", "ef", "gh"), least, strict=True)
    )
    names = [list(rng.permutation([*batch, *summed, *own])) for own in (left, right)]
    numbers = tuple(tuple([n.index(c) for c in axes] for n in names) for axes in (summed, batch))
    a, b = (normal(*(sizes[c] for c in n), seed=side) for side, n in enumerate(names))
    recipe, tolerance = list(RECIPES.values())[seed % len(RECIPES)]
    exact = functools.partial(lax.dot_general, dimension_numbers=numbers, precision="highest")
    got, want = (there_and_back(f, a, b) for f in (quantized(recipe, numbers), exact))
    assert all(1e-4 < e < tolerance for e in map(error, got, want))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_dtype_and_does_not_overflow(dtype):
    x, w = jnp.abs(normal(8, 64)).astype(dtype), jnp.abs(normal(64, 8)).astype(dtype)
    got, want = (there_and_back(f, x, w) for f in (quantized("fp8"), jnp.matmul))
    assert [x.dtype for x in got] == [dtype] * 3
    assert max(map(error, got, want)) < 0.1


@pytest.mark.parametrize("recipe", ["fp8", "int8-training", RECIPES["blocks of 4"][0]])
def test_residuals_are_codes(recipe):
    _, back = jax.eval_shape(lambda *xs: jax.vjp(quantized(recipe), *xs), *[normal(64, 64)] * 2)
    assert [x.dtype.itemsize for x in jax.tree.leaves(back) if x.size >= 64 * 64] == [1, 1]


def test_rows_of_zeros_do_not_coarsen_the_gradient():
    x, w = (normal(32, 16) * 1e-4).at[::2].set(0), normal(16, 8)
    got, want = (there_and_back(f, x, w) for f in (quantized(INT8), jnp.matmul))
    assert max(map(error, got, want)) < 0.02
    assert not np.any(there_and_back(quantized(INT8), x, w * 0)[1])


@pytest.mark.parametrize("recipe", ["fp8", "int8-training"])
def test_an_overflow_stays_visible(recipe):
    x, w, g = normal(300, 300), normal(300, 8), normal(300, 8)
    run = jax.jit(functools.partial(there_and_back, quantized(recipe)))
    for bad in (np.nan, -np.inf):
        assert not np.isfinite(run(x.at[3, 5].set(bad), w, g)[0][3]).any()
        assert not any(np.isfinite(d).all() for d in run(x, w, g.at[3, 5].set(bad))[1:])


@pytest.mark.parametrize("recipe", ["int8-training", "int8-dynamic", "w4"])
def test_a_nan_in_a_weight_reaches_the_result(recipe):
    @jax.jit
    def both(x, w):
        images = qjax.conv_general_dilated(
            x[..., None], w.T[..., None], (1,), "VALID", recipe=recipe
        )
        return quantized(recipe)(x, w), images[..., 0]

    for y in both(normal(3, 8), normal(8, 4).at[2, 1].set(np.nan)):
        assert np.isnan(y).any(0).tolist() == [False, True, False, False]


def test_a_gradient_sums_more_tokens_than_int32_could():
    signs = jnp.sign(normal(140_001, 1))
    _, _, dw = there_and_back(quantized(INT8), signs * jnp.ones(2), jnp.ones((2, 1)), signs)
    np.testing.assert_allclose(dw, 140_001, rtol=1e-5)


def test_an_empty_batch_has_a_zero_gradient():
    y, dx, dw = there_and_back(quantized("fp8"), normal(0, 8), normal(8, 3))
    assert (y.shape, dx.shape, dw.tolist()) == ((0, 3), (0, 8), [[0] * 3] * 8)


def test_stochastic_rounding_keeps_what_lies_below_half_a_step():
    eye, g = jnp.eye(64), (0.002 + 1e-4 * normal(64, 64)).at[:, 0].set(1)

    def small_part(recipe, key):
        return there_and_back(quantized(recipe, key=key), eye, eye, g)[1][:, 1:]

    keys = jax.random.split(jax.random.key(0), 100)
    draws = jax.vmap(functools.partial(small_part, "int8-training"))(keys)
    assert not small_part(INT8, None).any()
    assert abs(draws.mean() / 0.002 - 1) < 0.02
    assert error(draws.mean(0), g[:, 1:]) < 0.2  # Independent draws give 0.17.


@pytest.mark.parametrize("name", ["int8", "fp8", "blocks of 4"])
def test_convolutions(name):
    recipe, tolerance = RECIPES[name]
    x, w = normal(4, 9, 9, 6), normal(3, 3, 3, 8)
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}

    def convolve(a, b, recipe=None):
        return qjax.conv_general_dilated(a, b, (2, 1), "SAME", recipe=recipe, **options)

    rounding = functools.partial(convolve, recipe=recipe)
    got, want = (there_and_back(f, x, w) for f in (rounding, convolve))
    assert all(1e-3 < e < tolerance for e in map(error, got, want))
    _, back = jax.eval_shape(functools.partial(jax.vjp, rounding), x, w)
    assert {r.dtype.itemsize for r in jax.tree.leaves(back) if r.shape == x.shape} == {1}


def test_an_eager_call_is_traced_once_and_follows_its_recipes_file(tmp_path, caplog):
    x, path = normal(4, 4), tmp_path / "recipe.yaml"
    dot, errors = quantized(path, [([1], np.array([0])), ([], [])]), []
    for format in ("int8", "int3"):
        path.write_text(f"target: xla\nrules: [weights: {{format: {format}}}]")
        errors.append(error(dot(x, x), np.asarray(x) @ np.asarray(x)))
    assert errors[0] < 0.01 < errors[1]
    with jax.log_compiles():
        dot(x, x)
    assert not caplog.messages


def test_misuse_is_named():
    x = normal(4, 4)
    with pytest.raises(qjax.RecipeError, match="needs state"):
        quantized("fp8-delayed")(x, x)
    with pytest.raises(qjax.RecipeError, match="target: xla"):
        quantized("int8")(x, x)
    with pytest.raises(TypeError, match="quantized already"):
        quantized("fp8")(x, qjax.quantize(x, qjax.Spec("int8")))
    with pytest.raises(TypeError, match="no second derivative"):
        jax.grad(lambda w: jax.grad(lambda x: quantized("fp8")(x, w).sum())(x).sum())(x)
    with pytest.raises(ValueError, match="signed, symmetric"):
        training("int8", "uint8")
