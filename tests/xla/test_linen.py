"""The same verbs for Flax Linen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import qjax
from tests.models.support import assert_runtimes_agree, normal, relative_error
from tests.xla.support import STATIC, W8A8, flat, operands_of_products, recipe

X, KEY = normal(4, 6, 8), jax.random.key(0)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        kernel_init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("in", "out"))
        return x + nn.Dense(8, kernel_init=kernel_init)(nn.gelu(x)), None


class Transformer(nn.Module):
    def setup(self):
        self.embed = nn.Embed(11, 8)
        options = {"metadata_params": {nn.PARTITION_NAME: "layers"}, "length": 3}
        self.blocks = nn.scan(
            nn.remat(Block), {"params": 0}, split_rngs={"params": True}, **options
        )()

    def encode(self, x):
        return self.blocks(x, None)[0]

    def __call__(self, x):
        return self.embed.attend(self.encode(x))


class Cnn(nn.Module):
    train: bool | None = None

    @nn.compact
    def __call__(self, x, train=None):
        train = nn.merge_param("train", self.train, train)
        x = nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(8, (3,))(x)))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=not train)(x.mean(1)))


@functools.cache
def float_variables(make):
    return jax.jit(make().init)(KEY, X)


@pytest.mark.parametrize(
    "make",
    [
        Transformer,
        lambda: nn.RNN(nn.GRUCell(8)),
        lambda: nn.Sequential([nn.ConvTranspose(4, 3, 2), nn.Dense(3)]),
    ],
)
def test_a_float_checkpoint_is_calibrated_quantized_and_trained(make):
    model = make()
    variables, wrapped = float_variables(make), qjax.linen.wrap(model, recipe(STATIC))
    calibrated = qjax.linen.calibrate(wrapped, variables, [X])

    def output_and_gradient(model, variables):
        def loss(params):
            y = model.apply({**variables, "params": params}, X)
            return jnp.square(y).sum(), y

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    for pair in zip(
        output_and_gradient(wrapped, calibrated), output_and_gradient(model, variables), strict=True
    ):
        assert 1e-4 < relative_error(*map(flat, pair)) < 0.15
    assert set(operands_of_products(wrapped.apply, calibrated, X)) == {2}


def test_init_gives_the_float_parameters_and_empty_ranges_for_each_stacked_layer():
    model = Transformer()
    wrapped = qjax.linen.wrap(model, recipe(STATIC))
    variables = jax.jit(wrapped.init)(KEY, X)
    np.testing.assert_array_equal(flat(variables["params"]), flat(float_variables(Transformer)))
    assert variables["qjax"]["ranges"]["blocks/Dense_0"].shape == (3, 2)
    with pytest.raises(qjax.NotCalibratedError):
        wrapped.apply(variables, X)
    variables |= wrapped.apply(variables, X, mutable=["qjax"])[1]
    assert variables["qjax"]["step"] == 1
    expected = model.apply({"params": variables["params"]}, X, method="encode")
    for method in ("encode", Transformer.encode, model.encode, lambda m, x: m.encode(x)):
        assert 1e-4 < relative_error(wrapped.apply(variables, X, method=method), expected) < 0.04


def test_one_layer_inside_a_model_keeps_its_name():
    class Head(nn.Module):
        wrap: callable

        def setup(self):
            self.first = self.wrap(nn.Dense(8))

        def __call__(self, x):
            return self.last(self.first(x))

        @nn.compact
        def last(self, x):
            return self.wrap(nn.Dense(3))(x)

    plain, mixed = (
        Head(lambda layer: layer),
        Head(lambda layer: qjax.linen.wrap(layer, recipe(W8A8))),
    )
    variables = plain.init(KEY, X)
    assert jax.tree.structure(mixed.init(KEY, X)) == jax.tree.structure(variables)
    assert 1e-4 < relative_error(mixed.apply(variables, X), plain.apply(variables, X)) < 0.03
    assert set(operands_of_products(mixed.apply, variables, X)) == {2}


def test_a_layer_whose_sublayers_belong_to_its_parent_is_refused():
    class Parent(nn.Module):
        @nn.compact
        def __call__(self, x):
            return qjax.linen.wrap(nn.Sequential([nn.Dense(4)]), "w8")(x)

    with pytest.raises(TypeError, match="'Dense_0' belong to the module that created it"):
        Parent().init(KEY, X)


def test_dropout_draws_the_float_models_masks_and_new_ones_in_a_second_call():
    model = nn.Sequential([nn.Dense(8), nn.Dropout(0.5, deterministic=False)])
    variables = {"params": {"layers_0": {"kernel": normal(8, 8), "bias": normal(8)}}}
    in_float, quantized = (
        np.array(each.apply(variables, X, rngs=KEY, method=lambda m, x: (m(x), m(x)))) == 0
        for each in (model, qjax.linen.wrap(model, "w8"))
    )
    np.testing.assert_array_equal(quantized[0], in_float[0])
    assert (quantized[0] != quantized[1]).any()


def test_decoding_updates_the_cache():
    model = nn.MultiHeadDotProductAttention(2, decode=True)
    wrapped, outputs = qjax.linen.wrap(model, recipe(W8A8)), []
    for each in (wrapped, model):
        variables = each.init(KEY, X)
        for t in range(3):
            y, changed = each.apply(variables, X[:, t : t + 1], mutable=["cache"])
            variables |= changed
        outputs.append(y)
        assert variables["cache"]["cache_index"] == 3
    assert 1e-4 < relative_error(*outputs) < 0.04


@pytest.mark.parametrize("mode_is_an_attribute", [False, True])
def test_an_integer_model_trains_and_ships(mode_is_an_attribute):
    if mode_is_an_attribute:
        training, options = qjax.linen.wrap(Cnn(True), "int8", X, eval_model=Cnn(False)), ({}, {})
        evaluating = qjax.linen.wrap(Cnn(False), "int8", X)
    else:
        training = evaluating = qjax.linen.wrap(Cnn(), "int8", X, train=False)
        options = {"train": True}, {"train": False}
    variables = jax.jit(functools.partial(training.init, **options[0]))(KEY, X)
    variables = qjax.linen.calibrate(training, variables, [X])
    _, changed = training.apply(
        variables, X, rngs={"dropout": KEY}, mutable=["batch_stats", "qjax"], **options[0]
    )
    assert changed["batch_stats"]["BatchNorm_0"]["mean"].any()
    variables |= changed
    converted = qjax.linen.convert(training, variables)
    np.testing.assert_array_equal(converted(X), evaluating.apply(variables, X, **options[1]))
    if mode_is_an_attribute:  # Both ways give one graph.
        assert_runtimes_agree(converted, converted.quantize_inputs(X))
