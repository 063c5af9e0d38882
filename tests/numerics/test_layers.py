import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from qjax import NotCalibratedError, Spec, fake_quant, linen, lut
from qjax.nnx import FakeQuant, LutActivation
from tests.numerics.helpers import normal

GRIDS = (1 / 32, 0, 1 / 100, 0)
call = nnx.jit(lambda layer, x: layer(x))


def test_the_range_follows_training_and_freezes_in_eval():
    layer = FakeQuant(Spec("uint8"), momentum=0.75)
    call(layer, jnp.array([-1, 3, np.nan, -3e38]))
    call(layer, jnp.array([-5, 7, np.inf, 0]))
    assert (layer.low[...], layer.high[...]) == (-2, 4)
    x = 3 * normal(500, 4)
    frozen = nnx.view(layer, use_running_average=True)(x)
    layer.eval()
    assert_array_equal(
        frozen, fake_quant(x, Spec("uint8"), scale=np.float32(6) / 255, zero_point=85)
    )
    assert_array_equal(call(layer, x[:1]), frozen[:1])
    assert (layer.low[...], layer.high[...]) == (-2, 4)
    assert not jax.tree.leaves(nnx.state(layer, nnx.Param))


def test_eval_before_any_data_is_refused():
    layer = FakeQuant(Spec("int8"), use_running_average=True)
    with pytest.raises(NotCalibratedError, match="calibrate"):
        layer(normal(3))
    for run in (call, nnx.jit(nnx.vmap(nnx.grad(lambda f, x: f(x), argnums=1), in_axes=(None, 0)))):
        with pytest.raises(Exception, match="no range in a FakeQuant layer"):
            run(layer, normal(3)).block_until_ready()


def test_a_frozen_layer_can_be_exported_with_its_range_as_an_argument():
    layer, x = FakeQuant(Spec("int8")), normal(3)
    empty, expected = nnx.clone(layer), layer(x)
    layer.eval()
    empty.eval()
    exported = jax.export.export(jax.jit(lambda layer: layer(x)))(layer)
    assert_array_equal(exported.call(layer), expected)
    assert np.isnan(exported.call(empty)).all()


def test_ranges_by_channel_and_by_block():
    x = normal(6, 40)
    assert_array_equal(FakeQuant(Spec("int4", -1), (1, 40))(x), fake_quant(x, Spec("int4", -1)))
    assert_array_equal(FakeQuant(Spec("mxfp4"))(x), fake_quant(x, Spec("mxfp4")))
    with pytest.raises(ValueError, match="pass the shape"):
        FakeQuant(Spec("int4", -1))
    with pytest.raises(ValueError, match=r"holds \(1, 1\)"):
        FakeQuant(Spec("int4", -1), (1, 1))(x)


def fit(layer, x, target, rate):
    """The losses before and after training."""
    optimizer = nnx.Optimizer(layer, optax.adam(rate), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: jnp.mean((layer(x) - target) ** 2))(
            layer
        )
        optimizer.update(layer, gradients)
        return loss

    losses = [step(layer, optimizer) for _ in range(150)]
    return losses[0], losses[-1]


def test_a_learned_step_and_offset_beat_the_first_range():
    x, layer = np.exp(normal(100, 20) / 2) + 1, FakeQuant(Spec("uint3"), learned=True)
    before, after = fit(layer, x, x, 0.02)
    assert after < before / 3
    assert layer.offset[...] > 0.5


def test_a_trainable_table_learns_another_function():
    x, layer = normal(2000), LutActivation("tanh", *GRIDS, trainable=True)
    assert_array_equal(layer(x), LutActivation("tanh", *GRIDS)(x))
    before, after = fit(layer, x, np.sin(x), 0.03)
    assert after < 2e-4 < before / 10
    assert_allclose(layer.table()(np.int8([-50, 50])), [-100, 100], atol=1)


@pytest.mark.parametrize("learned", [False, True])
def test_linen_fake_quant_equals_nnx(learned):
    spec = Spec("uint4", -1)
    ours, twin = linen.FakeQuant(spec, learned=learned), FakeQuant(spec, (1, 5), learned=learned)
    variables = ours.init(jax.random.key(0), jnp.ones((1, 5)), False)
    with pytest.raises(NotCalibratedError, match="calibrate"):
        ours.apply(variables, normal(8, 5), True)
    for seed in range(2):
        out, state = ours.apply(variables, normal(8, 5, seed=seed), False, mutable="batch_stats")
        variables |= state
        assert_array_equal(out, twin(normal(8, 5, seed=seed)))
    twin.eval()
    assert_array_equal(ours.apply(variables, 2 * normal(8, 5), True), twin(2 * normal(8, 5)))
    assert set(variables.get("params", ())) == ({"step", "offset"} if learned else set())


@pytest.mark.parametrize("trainable", [False, True])
def test_linen_lut_activation(trainable):
    layer, x = linen.LutActivation("tanh", *GRIDS, trainable=trainable), normal(9)
    variables = layer.init(jax.random.key(0), x)
    assert_array_equal(jax.jit(layer.apply)(variables, x), lut.activation(x, "tanh", *GRIDS))
    assert_array_equal(
        layer.apply(variables, method="table").entries, lut.build("tanh", *GRIDS).entries
    )
    assert [leaf.shape for leaf in jax.tree.leaves(variables)] == [(256,)] * trainable
