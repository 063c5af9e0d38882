import dataclasses

import jax
import jax.numpy as jnp
import pytest

from qjax import Spec


@pytest.mark.parametrize(
    ("spec", "ends"),
    [
        (Spec("int8"), (-127, 127)),
        (Spec("int8", narrow=False), (-128, 127)),
        (Spec("int8", symmetric=False), (-128, 127)),
        (Spec("int2"), (-1, 1)),
        (Spec("uint4"), (0, 15)),
        (Spec("mxfp4"), (-6, 6)),
    ],
    ids=str,
)
def test_ends_of_the_grid(spec, ends):
    assert (spec.qmin, spec.qmax) == ends


def test_equal_meanings_are_equal_specs():
    assert Spec(jnp.int4, [0], (32,)) == Spec("int4", 0, 32)
    assert Spec(jnp.float8_e4m3fn) == Spec("float8_e4m3fn") == Spec("e4m3")
    assert len({Spec("mxfp8"), Spec("mxfp8", axis=-1, block_size=32)}) == 1
    assert dataclasses.replace(Spec("int8"), axis=1) == Spec("int8", 1)
    assert jax.tree.leaves(Spec("int8")) == []


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        (Spec("int8"), ()),
        (Spec("int8", -1), (1, 1, 70)),
        (Spec("int8", (0, 2)), (3, 1, 70)),
        (Spec("int8", 2, 32), (3, 8, 3)),
        (Spec("int8", (1, 2), (4, 64)), (3, 2, 2)),
    ],
    ids=str,
)
def test_scale_shapes(spec, shape):
    assert spec.scale_shape((3, 8, 70)) == shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Spec("Int8"), "Did you mean 'int8'"),
        (lambda: Spec("e4m3fn"), "Did you mean 'e4m3'"),
        (lambda: Spec(jnp.float32), "Unknown format 'float32'"),
        (lambda: Spec("int8", rounding="evn"), "Did you mean 'even'"),
        (lambda: Spec("int8", range_method="min_max"), "Did you mean 'minmax'"),
        (lambda: Spec("int8", block_size=32), "needs an axis"),
        (lambda: Spec("int8", 0, 0), "at least 1"),
        (lambda: Spec("int8", 0.5), "axis must be an int"),
        (lambda: Spec("int8", symmetric="no"), "True or False"),
        (lambda: Spec("int8", percentile=0.999), "above 50"),
        (lambda: Spec("e4m3", symmetric=False), "only integers"),
        (lambda: Spec("uint8", symmetric=True, narrow=True), "no code for 0"),
        (lambda: Spec("mxfp4", 0, 64), "use 'e2m1'"),
        (lambda: Spec("int8", 2).scale_shape((3, 4)), r"use -2\.\.1"),
        (lambda: Spec("int8", (1, -1)).scale_shape((3, 4)), "twice"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
