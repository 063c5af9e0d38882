import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from qjax import Spec, pack, quantize
from qjax.numerics import pack_codes, unpack_codes
from tests.numerics.helpers import normal


def test_the_low_nibble_comes_first():
    assert bytes(np.asarray(pack_codes(np.int8([-8, 7, -1]), Spec("int4")))) == b"\x78\x0f"


@pytest.mark.parametrize("name", ["int2", "uint3", "int4", "int5", "uint6", "int7", "int8"])
def test_packing_equals_numpys_bit_stream(name):
    spec = Spec(name, narrow=False)
    codes = np.random.default_rng(0).integers(
        spec.qmin, spec.qmax + 1, (3, 101), spec.element.dtype
    )
    bits = np.unpackbits(codes.view(np.uint8)[..., None], -1, spec.element.bits, "little")
    data = pack_codes(codes, spec)
    assert_array_equal(data, np.packbits(bits.reshape(3, -1), -1, "little"), strict=True)
    assert_array_equal(unpack_codes(data, spec, 101), codes, strict=True)


@pytest.mark.parametrize(
    ("spec", "bits"),
    [
        (Spec("mxfp4"), 4.25),
        (Spec("nvfp4"), 4.5),
        (Spec("mxfp8"), 8.25),
        (Spec("nf4", 1, 64), 4.5),
        (Spec("uint3", 1, 128), 3.3125),
    ],
    ids=str,
)
def test_a_packed_array_is_small_and_lossless(spec, bits):
    q = quantize(normal(32, 256) * np.exp(3 * normal(32, 1, seed=1)), spec)
    assert pack(q).nbytes * 8 / q.codes.size == pytest.approx(bits, abs=0.005)
    for pair in zip(*map(jax.tree.leaves, (pack(q).unpack(), q)), strict=True):
        assert np.asarray(pair[0]).tobytes() == np.asarray(pair[1]).tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (0, 3)])
def test_scalars_and_empty_arrays(shape):
    q = quantize(np.full(shape, -1.0), Spec("int3"))
    assert_array_equal(pack(q).unpack().codes, np.full(shape, -3, np.int8), strict=True)


def test_errors():
    with pytest.raises(ValueError, match="up to 8 bits"):
        pack(quantize(normal(4), Spec("int12")))
    with pytest.raises(ValueError, match="take 3 uint8"):
        unpack_codes(np.zeros(2, np.uint8), Spec("int4"), 5)
