"""Products with a quantized operand, against NumPy's float64 product of the real values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from qjax import Spec, dequantize, pack, quantize
from qjax.kernels.weights import convolution, formulations, layouts, product
from qjax.kernels.weights.matmul import matmul

PLAIN = (((1,), (0,)), ((), ()))
W4 = Spec("int4", 0, 128, symmetric=False)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def real(q):
    return np.asarray(dequantize(q), np.float64)


def assert_close(found, wanted, tolerance=3e-6):
    assert found.shape == wanted.shape
    assert np.abs(np.asarray(found, np.float64) - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize(
    ("equation", "numbers", "shapes", "spec", "packed"),
    [
        ("mk,kn->mn", PLAIN, [(1, 320), (320, 70)], W4, True),
        ("mk,kn->mn", PLAIN, [(9, 45), (45, 70)], Spec("int3", (0, 1), (8, 16)), True),
        ("mk,kn->mn", PLAIN, [(2, 32), (32, 5)], Spec("uint8", 0), False),
        ("mk,nk->mn", (((1,), (1,)), ((), ())), [(3, 64), (70, 64)], Spec("nvfp4"), True),
        ("bmij,jbni->bmn", (((2, 3), (3, 0)), ((0,), (1,))), [(2, 3, 12, 4), (4, 2, 5, 12)],
         Spec("int4", 3, 8, symmetric=False), True),
        ("imj,jnpi->mnp", (((0, 2), (3, 0)), ((), ())), [(6, 2, 4), (4, 5, 3, 6)],
         Spec("e4m3", (0, 2)), False),
        ("m,n->mn", (((), ()), ((), ())), [(3,), (4,)], Spec("int8"), False),
    ],
)  # fmt: skip
def test_any_dimension_numbers_on_either_side(equation, numbers, shapes, spec, packed):
    x, q = normal(*shapes[0]), quantize(normal(*shapes[1]), spec)
    operand, wanted = pack(q) if packed else q, np.einsum(equation, x, real(q))
    swapped = tuple(pair[::-1] for pair in numbers)
    both = jax.jit(lambda x, q: (product(x, q, numbers), product(q, x, swapped)))(x, operand)
    assert_close(both[0], wanted)
    rows = range(len(numbers[1][0]), x.ndim - len(numbers[0][0]))
    assert_close(both[1], np.moveaxis(wanted, rows, range(-len(rows), 0)))


@pytest.mark.parametrize(
    "spec",
    [
        W4,
        Spec("int2", 0, 32),
        Spec("int8", 1),
        Spec("uint6", 0, 64),
        Spec("nf4", 0, 64),
        Spec("mxfp4", 0),
        Spec("mxfp8", 0),
        Spec("nvfp4", 0),
    ],
    ids=lambda spec: spec.format,
)
def test_every_formulation_in_every_stored_layout(spec):
    weights = normal(256, 67)
    weights[:, 3] = 0
    x, q = normal(2, 256), quantize(weights, spec)

    @jax.jit
    def results(q):
        stored = layouts.compact(q, (), (0,))
        rows = layouts.by_output(stored, narrow=True)
        words, nibbles = stored.widened(), rows.widened()
        return layouts.in_words(rows).data == stored.data, [
            matmul(x, stored),
            formulations.by_tiles(x, words),
            formulations.by_groups(x, nibbles),
            formulations.reduced(x[:1], nibbles),
        ]

    same, found = results(q)
    assert np.all(same)
    for y in found:
        assert_close(y, (x @ real(q))[: len(y)])
        assert not np.any(np.asarray(y)[:, 3])


@pytest.mark.parametrize("spec", [W4, Spec("int8", 1)], ids=lambda spec: spec.format)
def test_a_short_last_word_takes_the_fast_path(spec):
    x, q = normal(1, 139), quantize(normal(139, 5), spec)
    m = layouts.compact(q, (), (0,))
    assert formulations.run_length(m)
    assert_close(matmul(jnp.asarray(x), m), x @ real(q))


def test_derivatives_and_vmap():
    x, q = normal(3, 1, 256), quantize(normal(256, 70), W4)
    weights, cotangent = real(q), normal(3, 1, 70)
    each = jax.vmap(functools.partial(product, dimension_numbers=PLAIN), (0, None))

    @jax.jit
    def derivatives(x, q):
        y, pull_back = jax.vjp(lambda x: each(x, q), x)
        scaled = lambda s: each(x, type(q)(q.codes, q.scale * s, q.zero_point, q.spec))  # noqa: E731
        return y, pull_back(cotangent)[0], jax.jvp(scaled, (1.0,), (1.0,))[1]

    y, dx, by_scale = derivatives(x, q)
    assert_close(y, x @ weights)
    assert_close(dx, cotangent @ weights.T)
    assert_close(by_scale, x @ weights)


def test_a_backward_pass_keeps_no_float_weights():
    q = quantize(normal(256, 70), W4)
    kept = jax.eval_shape(lambda x: jax.vjp(lambda x: product(x, q, PLAIN), x)[1], normal(2, 256))
    assert max(x.size for x in jax.tree.leaves(kept) if x.dtype == jnp.float32) < q.codes.size / 8


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_sharded_weights_stay_where_they_are(kind):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("k", "n"), axis_types=(kind,) * 2)
    x, q = normal(1, 256), quantize(normal(256, 64), W4)
    wanted = x @ real(q)

    def forward_and_back(x, q):
        y, pull_back = jax.vjp(lambda x: product(x, q, PLAIN), x)
        return y, pull_back(y)[0]

    with jax.set_mesh(mesh):
        x, q = jax.device_put(x, jax.P(None, "k")), jax.device_put(q, jax.P("k", "n"))
        compiled = jax.jit(forward_and_back).lower(x, q).compile()
        y, dx = compiled(x, q)
    assert "all-gather" not in compiled.as_text()
    assert_close(y, wanted)
    assert_close(dx, wanted @ real(jax.device_get(q)).T)


def test_inside_a_shard_map():
    mesh = Mesh(jax.devices("cpu")[:2], ("n",))
    x, q = normal(9, 128), quantize(normal(128, 128), W4)
    split = jax.P(None, "n")
    each = functools.partial(product, dimension_numbers=PLAIN)
    mapped = jax.shard_map(each, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(mapped(x, q) ** 2) / 2))(x)
    assert_close(gradient, x @ real(q) @ real(q).T)


def test_a_convolution_with_packed_weights():
    x, q = normal(1, 8, 5, 5), quantize(normal(3, 8, 5, 5), Spec("int4", 0))
    found = jax.jit(lambda x, q: convolution(x, q, (1, 1), "VALID"))(x, pack(q))
    assert_close(found[..., 0, 0], np.einsum("bihw,oihw->bo", x, real(q)))


def test_dtypes_empty_operands_and_mistakes():
    q = quantize(normal(8, 4).astype(jnp.bfloat16), Spec("int8", 1))

    def result(x, dtype=None):
        return jax.eval_shape(lambda x: product(x, q, PLAIN, dtype), x)

    assert result(jnp.ones((2, 8), jnp.bfloat16)).dtype == jnp.bfloat16
    assert result(jnp.ones((2, 8), jnp.bfloat16), jnp.float32).dtype == jnp.float32
    assert result(np.ones((0, 8), np.float32)).shape == (0, 4)
    with pytest.raises(TypeError, match="contracting dimensions"):
        result(np.ones((2, 7), np.float32))
    with pytest.raises(TypeError, match="gives floats"):
        result(np.ones((2, 8), np.float32), jnp.int32)
