import numpy as np
import pytest

from qjax.fixed_point import multiplier_and_shift, requantize
from tests.numerics.helpers import vectors


@pytest.mark.parametrize("rounding", ["double", "single"])
def test_tosa_vectors(rounding):
    for case in vectors("requantize"):
        assert (
            requantize(case["acc"], case["multiplier"], case["shift"], rounding).tolist()
            == case[rounding]
        )


@pytest.mark.parametrize("rounding", ["double", "double_up", "single"])
def test_litert_vectors(rounding):
    for case in vectors("requantize", "int8_cases"):
        s_in, s_weight, s_out = (
            float(np.float32(case[f"{k}_scale"])) for k in ("input", "weight", "output")
        )
        factor = multiplier_and_shift(s_in * s_weight / s_out)
        assert factor == (case["multiplier"], case["shift"])
        found = np.asarray(requantize(case["acc"], *factor, rounding)) + case["output_zero_point"]
        assert np.clip(found, -128, 127).tolist() == case[rounding]


def unbounded(acc, multiplier, shift, rounding):
    """The definitions, in Python's integers."""
    if rounding == "single" or shift <= 31:
        return min(max((acc * multiplier + 2 ** (shift - 1)) >> shift, -(2**31)), 2**31 - 1)
    first, half = (acc * multiplier + 2**30) >> 31, 2 ** (shift - 32)
    return (
        -((half - first) >> (shift - 31))
        if first < 0 and rounding == "double"
        else (first + half) >> (shift - 31)
    )


@pytest.mark.parametrize("rounding", ["double", "double_up", "single"])
def test_every_shift_against_unbounded_integers(rounding):
    rng, count = np.random.default_rng(0), 30000
    acc = rng.integers(-(2**31), 2**31, count) >> rng.integers(0, 31, count)
    acc[:4000] = rng.choice([-(2**31), 2**31 - 1], 4000)
    multiplier = np.where(
        rng.random(count) < 0.4,
        rng.choice([0, 2**30, 2**31 - 1], count),
        rng.integers(0, 2**31, count),
    )
    shift = rng.integers(2, 63, count)
    wanted = [
        unbounded(*case, rounding)
        for case in zip(acc.tolist(), multiplier.tolist(), shift.tolist(), strict=True)
    ]
    assert requantize(acc, multiplier, shift, rounding).tolist() == wanted


def test_factors_at_the_edges():
    multiplier, shift = multiplier_and_shift([1 - 2**-40, 0, 2**-32, 2**-34])
    assert (multiplier.tolist(), shift.tolist()) == ([2**30, 0, 2**30, 0], [30, 31, 62, 31])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: multiplier_and_shift(-0.5), "at least 0"),
        (lambda: multiplier_and_shift(2.0**29), "below 2"),
        (lambda: multiplier_and_shift(np.nan), "got nan"),
        (lambda: requantize(1, 2**30, 63), r"shift must be in 2\.\.62"),
        (lambda: requantize(2**31, 2**30, 31), "acc must be in"),
        (lambda: requantize(1.0, 2**30, 31), "acc must hold integers"),
        (lambda: requantize(1, 2**30, 31, "doubel"), "Did you mean 'double'"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
