import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qjax import Spec, fake_quant
from qjax.numerics import find_range, ranges, scale_and_zero_point
from tests.numerics.helpers import normal


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((7, 9), None), ((7, 9), -1), ((70, 1031), -1), ((1031, 67), 0), ((70, 3, 90, 4), (0, 2))],
)
def test_min_max_equals_numpy(shape, axis):
    x = normal(*shape) + 3 * normal(shape[-1], seed=1)
    assert_array_equal(ranges.min_max(x, axis), (x.min(axis), x.max(axis)))
    assert_array_equal(ranges.abs_max(x, axis), (-np.abs(x).max(axis), np.abs(x).max(axis)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_masks_and_non_finite_values_are_ignored(dtype):
    junk = jnp.array([np.nan, np.inf, -np.inf, -3e38, -1e30, float(jnp.finfo(dtype).min)]).astype(
        dtype
    )
    assert ranges.min_max(jnp.append(junk, jnp.array([2, 5], dtype))) == (2, 5)
    assert ranges.min_max(junk) == ranges.percentile(junk, 99) == ranges.EMPTY


@pytest.mark.parametrize(("percent", "axis"), [(99.9, None), (90, 0), (100, 1)])
def test_percentile_equals_numpy(percent, axis):
    x = np.round(normal(200, 30) ** 3, 1)
    x[::7, ::4] = np.nan
    wanted = np.nanpercentile(np.float64(x), [100 - percent, percent], axis)
    assert_allclose(ranges.percentile(x, percent, axis), wanted, rtol=1e-5, atol=1e-6)


def test_the_moving_average_starts_from_the_first_batch():
    average = ranges.EMPTY
    for _ in range(100):
        average = ranges.moving_average(average, (-20.0, 30.0), 0.999)
    assert average == (-20, 30)
    assert ranges.moving_average(average, ranges.EMPTY, 0.5) == (-20, 30)
    assert ranges.moving_average(average, (0.0, 10.0), 0.75) == (-15, 25)


def test_ranges_are_widened_to_hold_zero():
    low, high = jnp.array([1, -255, np.inf]), jnp.array([255, -1, -np.inf])
    scale, zero_point = scale_and_zero_point(low, high, Spec("int8", symmetric=False))
    assert (scale.tolist(), zero_point.tolist()) == ([1, 1, 1], [-128, 127, -128])


@pytest.mark.parametrize("symmetric", [True, False])
def test_least_squares_is_as_good_as_an_exhaustive_search(symmetric):
    x = np.stack([normal(2000), np.exp(normal(2000, seed=1) / 2) - 1, normal(2000, seed=2) ** 3])
    spec = Spec("int4", 0, symmetric=symmetric, range_method="mse")
    for row, found in zip(x, np.asarray(fake_quant(x, spec)), strict=True):
        scales = np.geomspace(0.02, 8, 200, dtype=np.float32)[:, None]
        best = min(
            np.mean(
                (np.clip(np.rint(row / scales), spec.qmin - zero, 7 - zero) * scales - row) ** 2, 1
            ).min()
            for zero in ([0] if symmetric else range(-8, 8))
        )
        assert np.mean((found - row) ** 2) < 1.04 * best


@pytest.mark.parametrize("method", ["minmax", "percentile"])
def test_a_short_block_has_a_range_of_its_own(method):
    spec = Spec("int8", 0, 2, range_method=method, percentile=100)
    low, high = find_range(jnp.array([1.0, 2, 3, -1e30, 5]), spec)
    assert (low.tolist(), high.tolist()) == ([1, 3, 5], [2, 3, 5])
