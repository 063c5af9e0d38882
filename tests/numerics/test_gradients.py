import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qjax import Spec, fake_quant, learned_fake_quant
from tests.numerics.helpers import normal

INT4 = Spec("int4", narrow=False)


def test_end_codes_keep_learning():
    gradient = jax.grad(lambda x: fake_quant(x, INT4, scale=1).sum())(jnp.array([-8, 6.8, 7, 9]))
    assert gradient.tolist() == [1, 1, 1, 0]


def test_a_scale_made_from_the_largest_weight_does_not_clip_its_gradient():
    w = normal(3, 3000)
    scale = np.abs(w).max(0) / 127
    assert np.all(jax.grad(lambda w: fake_quant(w, Spec("int8", 1), scale=scale).sum())(w) == 1)


@pytest.mark.parametrize("spec", [Spec("uint2"), Spec("mxfp4"), Spec("nf4", 0)], ids=str)
def test_a_min_max_range_passes_the_whole_gradient(spec):
    x, cotangent = (normal(3, 40, seed=seed).astype(jnp.bfloat16) for seed in (0, 1))
    assert_array_equal(
        jax.vjp(lambda x: fake_quant(x, spec), x)[1](cotangent)[0], cotangent, strict=True
    )


def test_a_percentile_range_stops_the_gradient_of_outliers():
    spec, x = (
        Spec("int8", range_method="percentile", percentile=90),
        np.append(np.linspace(0, 1, 8).repeat(4), 50),
    )
    assert jax.grad(lambda x: fake_quant(x, spec).sum())(x).tolist() == [1] * 32 + [0]


def test_second_and_forward_derivatives():
    def loss(x):
        return jnp.sum(fake_quant(x, INT4, scale=0.5) ** 2)

    x = jnp.array([0.7, -1.2, 9])
    assert jax.jvp(loss, (x,), (jnp.ones(3),))[1] == 2 * (0.5 - 1)
    assert_array_equal(jax.hessian(loss)(x), np.diag([2, 2, 0]))


def test_a_quantized_convolution_has_gradients():
    def loss(w, x):
        return jnp.sum(
            jax.lax.conv(
                fake_quant(x, Spec("uint8")), fake_quant(w, Spec("int8", 0)), (1, 1), "SAME"
            )
        )

    w, x = normal(4, 2, 3, 3), normal(1, 2, 6, 6, seed=1)
    exact = jax.grad(lambda w: jnp.sum(jax.lax.conv(x, w, (1, 1), "SAME")))(w)
    assert_allclose(jax.grad(loss)(w, x), exact, atol=0.2)


def test_scale_and_zero_point_gradients_follow_the_papers():
    def output(scale, zero_point):
        x = jnp.array([-9, -1.3, 0.4, 2.6, np.inf, np.nan])
        return fake_quant(x, Spec("int4", symmetric=False), scale=scale, zero_point=zero_point)

    by_scale, by_zero_point = jax.jacrev(output, (0, 1))(jnp.float32(0.5), jnp.float32(1.2))
    assert_allclose(by_scale, [-9, -3 + 2.6, 1 - 0.8, 5 - 5.2, 6, 0], atol=1e-6)
    assert by_zero_point.tolist() == [-0.5, 0, 0, 0, -0.5, 0]


@pytest.mark.parametrize(("batched", "sharing"), [(False, 60), (True, 10)])
def test_lsq_plus_matches_the_pseudocode_of_the_lsq_paper(batched, sharing):
    def passing(value, surrogate):
        return jax.lax.stop_gradient(value - surrogate) + surrogate

    def reference(x, step, offset):
        step, offset = (passing(v, v / np.sqrt(sharing * 7)) for v in (step, offset))
        y = jnp.clip((x - offset) / step, -8, 7)
        return passing(jnp.round(y), y) * step + offset

    def ours(x, step, offset):
        return learned_fake_quant(x, Spec("int4", -1, narrow=False), step, offset, batched=batched)

    arguments = normal(6, 10, 3), jnp.array([0.1, 0.2, 0.3]), jnp.array([0.03, -0.4, 0.2])
    (found, back), (wanted, back_wanted) = (
        jax.vjp(jax.jit(fn), *arguments) for fn in (ours, reference)
    )
    assert_allclose(found, wanted, atol=1e-6)
    for pair in zip(
        back(normal(6, 10, 3, seed=1)), back_wanted(normal(6, 10, 3, seed=1)), strict=True
    ):
        assert_allclose(*pair, atol=1e-5)


def test_a_learned_step_stays_positive():
    x, step = jnp.array([-0.08, 0.07, 1]), jnp.float32(0.01) - 0.02
    assert_allclose(learned_fake_quant(x, INT4, step), [-0.08, 0.07, 0.07], rtol=1e-6)
    value, gradient = jax.value_and_grad(lambda s: learned_fake_quant(x, INT4, s).sum())(0.0)
    assert np.isfinite(value)
    assert 0 < gradient < np.inf


def test_descent_finds_the_best_step():
    x = normal(4000)
    loss = jax.jit(jax.value_and_grad(lambda s: jnp.sum((learned_fake_quant(x, INT4, s) - x) ** 2)))
    step = jnp.float32(1)
    for _ in range(200):
        step -= 0.005 * loss(step)[1]
    assert step == pytest.approx(0.335, abs=0.03)  # The best for 16 levels and normal data.
