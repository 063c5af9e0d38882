"""Every way to write a product is reached, is really quantized, and trains."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import qjax
from tests.models.support import Net, normal, relative_error
from tests.xla.support import STATIC, W8A8, flat, operands_of_products, recipe

X = normal(4, 6, 8)
TOKENS = np.arange(24).reshape(4, 6) % 11


def dense(seed=0):
    return nnx.Linear(8, 8, rngs=nnx.Rngs(seed))


def weights(*shape):
    return nnx.Param(jnp.asarray(normal(*shape, seed=1) / 3))


def stacked():
    return nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )


def scanned(m, x):
    return nnx.scan(
        lambda x, layer: 3 * nnx.remat(lambda f, x: f(x))(layer, x), out_axes=nnx.Carry
    )(x, m.layers)


def looped(m, x):
    w = m.w[...]
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.tanh(s[1] @ w)), (0, x))[1]


def sharded(m, x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("data",))
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    return jax.shard_map(jnp.matmul, mesh=mesh, **specs)(x, m.w[...])


@jax.custom_vjp
def halving_matmul(x, w):
    return x @ w


halving_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: jax.vjp(jnp.matmul, *saved)[1](g / 2)
)


def rnn(cell):
    return nnx.RNN(cell(8, 8, rngs=nnx.Rngs(0)))


ZOO = {
    "@": lambda: Net(lambda m, x: x @ m.w[...], w=weights(8, 5)),
    "einsum": lambda: Net(lambda m, x: jnp.einsum("oct,btc->ob", m.w[...], x), w=weights(5, 8, 6)),
    "attention": lambda: nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)),
    "conv": lambda: nnx.Conv(8, 4, 3, feature_group_count=2, rngs=nnx.Rngs(0)),
    "transposed conv": lambda: nnx.ConvTranspose(8, 4, 3, 2, rngs=nnx.Rngs(0)),
    "LSTM": lambda: rnn(nnx.OptimizedLSTMCell),
    "GRU": lambda: rnn(nnx.GRUCell),
    "ragged experts": lambda: Net(
        lambda m, x: lax.ragged_dot(x[0], m.w[...], jnp.array([1, 3, 2])), w=weights(3, 8, 5)
    ),
    "picked experts": lambda: Net(
        lambda m, x: jnp.einsum("btc,bco->bto", x, m.w[...][x[:, 0, :3].argmax(-1)]),
        w=weights(3, 8, 5),
    ),
    "jit": lambda: Net(lambda m, x: nnx.jit(lambda f, x: f(x))(m.a, x), a=dense()),
    "scan and checkpoint": lambda: Net(scanned, layers=stacked()),
    "cond": lambda: Net(
        lambda m, x: nnx.cond(x.sum() < 1e9, lambda m: m.a(x), lambda m: m.b(x), m),
        a=dense(),
        b=dense(1),
    ),
    "while": lambda: Net(looped, w=weights(8, 8)),
    "vmap": lambda: Net(lambda m, x: nnx.vmap(lambda f: f(x))(m.layers), layers=stacked()),
    "shard_map": lambda: Net(sharded, w=weights(8, 5)),
    "custom_vjp": lambda: Net(lambda m, x: halving_matmul(x, m.w[...]), w=weights(8, 5)),
}


@functools.partial(nnx.jit, static_argnums=1)
def output_and_gradient(model, differentiate):
    if not differentiate:
        return model(X), 1
    gradient, y = nnx.grad(lambda m: (jnp.square(y := m(X)).sum(), y), has_aux=True)(model)
    return y, gradient


def products_of(model):
    return operands_of_products(lambda m, x: nnx.clone(m)(x), model, X)


@functools.cache
def in_float(name):
    model = ZOO[name]()
    return model, output_and_gradient(nnx.clone(model), name != "while"), products_of(model)


# A static range depends on the control flow around a product, and not on how that is written.
SAME_WHEN_STATIC = ("einsum", "transposed conv", "LSTM", "picked experts")


@pytest.mark.parametrize(
    ("name", "rule"),
    [(name, W8A8) for name in ZOO]
    + [(name, STATIC) for name in ZOO if name not in SAME_WHEN_STATIC],
    ids=lambda x: x if isinstance(x, str) else "static" if x is STATIC else "dynamic",
)
def test_each_construct_is_quantized_and_trains(name, rule):
    if name == "shard_map" and jax.device_count() < 4:
        pytest.skip("needs four devices")
    model, expected, float_products = in_float(name)
    wrapped = qjax.wrap(model, recipe(rule), X)
    y, gradient = output_and_gradient(wrapped, name != "while")
    assert 1e-4 < relative_error(y, expected[0]) < 0.04
    assert relative_error(flat(gradient), flat(expected[1])) < 0.05

    wrapped.eval()
    quantized = products_of(wrapped)
    assert set(float_products) == {0}
    assert quantized.count(2) >= len(float_products)
    # A custom rule keeps its float product, for the derivative alone.
    assert quantized.count(2) == len(quantized) - (name == "custom_vjp")


def test_each_stacked_layer_has_its_own_range_and_a_recurrent_cell_one_for_all_steps():
    model = Net(scanned, layers=stacked())
    wrapped = qjax.wrap(model, recipe(STATIC), X)
    qjax.calibrate(wrapped, [X])
    x, expected = X, []
    for kernel in model.layers.kernel[...]:
        expected.append([x.min(), x.max()])
        x = 3 * x @ kernel
    np.testing.assert_allclose(wrapped.qjax.ranges["layers"][...], expected, rtol=2e-3)

    wrapped = qjax.wrap(rnn(nnx.GRUCell), recipe(STATIC), X)
    qjax.calibrate(wrapped, [X, X[:, :3]])
    np.testing.assert_array_equal(wrapped.qjax.ranges["cell/dense_i"][...], [X.min(), X.max()])
    wrapped.eval()
    np.testing.assert_allclose(wrapped(X[:1, :2]), wrapped(X)[:1, :2], atol=0.01)


def test_attention_behind_one_projection_has_a_range_for_each_operand():
    def forward(m, x):
        return jax.nn.dot_product_attention(*jnp.split(m.qkv(x)[:, :, None], 3, -1))

    wrapped = qjax.wrap(Net(forward, qkv=nnx.Linear(8, 24, rngs=nnx.Rngs(0))), recipe(STATIC), X)
    qjax.calibrate(wrapped, [X])
    assert list(wrapped.qjax.ranges) == ["qkv", "qkv/matmul", "qkv/matmul2"]
    assert any(0 <= low < high <= 1 for low, high in wrapped.qjax.ranges["qkv/matmul2"][...])


def test_a_tied_embedding_is_quantized_alike_in_both_uses():
    def forward(m, tokens, x):
        return m.embed(tokens), m.embed.attend(x), m.other(tokens)

    embed, other = (nnx.Embed(11, 8, rngs=nnx.Rngs(seed)) for seed in range(2))
    model = Net(forward, embed=embed, other=other)
    rows, logits, untied = qjax.wrap(model, "w8", TOKENS, X)(TOKENS, X)
    table = qjax.fake_quant(embed.embedding[...], qjax.Spec("int8", axis=0))
    np.testing.assert_array_equal(rows, table[TOKENS])
    np.testing.assert_allclose(logits, X @ table.T, atol=1e-5)
    np.testing.assert_array_equal(untied, other(TOKENS))

    tied = {"ops": ["dense", "tied"], "weights": {"format": "int4"}}
    mixed = qjax.mix_precision(
        model, recipe(tied), [(TOKENS, X)], max_bytes=4 * 88 + 44 + 4 * 11, formats=["int4"]
    )
    assert mixed.rules[0].takes_tied


def test_a_branch_that_calibration_never_took_is_still_quantized():
    model = Net(
        lambda m, x, first: nnx.cond(first, lambda m: m.a(x), lambda m: m.b(x), m),
        a=dense(),
        b=dense(1),
    )
    wrapped = qjax.wrap(model, recipe(STATIC), X, jnp.array(True))
    qjax.calibrate(wrapped, [(X, jnp.array(True))])
    wrapped.eval()
    assert 1e-4 < relative_error(wrapped(X, jnp.array(False)), model.b(X)) < 0.03


def test_a_product_out_of_reach_is_reported():
    def solved(m, x):
        w = m.w[...]
        return m.a(lax.custom_linear_solve(lambda v: v @ w, x, lambda _, b: b @ jnp.linalg.inv(w)))

    with pytest.warns(UserWarning, match="stays float: it is inside `custom_linear_solve`"):
        qjax.wrap(Net(solved, w=weights(8, 8), a=dense()), "w8", X)
