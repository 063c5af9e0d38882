"""Attention, norms, embeddings and recurrent cells, in 8 bits, in 16 and mixed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import qjax
from tests.models.support import (
    Net,
    assert_same_bits,
    assert_ships,
    calibrated,
    normal,
    on_reals,
    op_names,
    relative_error,
    shaken,
)

X = normal(3, 6, 8)
LENGTHS = np.int32([4, 6, 1])
KEEP = np.arange(6) < LENGTHS[:, None]
IDS = np.random.default_rng(0).integers(1, 20, (3, 6), np.int32) * KEEP
RNGS = nnx.Rngs(0)


def recipe(*rules):
    return qjax.Recipe(rules=[{"activations": {"format": f}} | where for f, where in rules])


def assert_file_is_close(model, folder, *inputs, recipe="int16x8", tolerance):
    """Wrapped for one example, the model ships for any number, and LiteRT is near to float."""
    model.eval()
    wrapped = qjax.wrap(model, recipe, *(x[:1] for x in inputs))
    qjax.calibrate(wrapped, [inputs])
    converted = qjax.convert(wrapped)
    qjax.export(converted, folder / "model.tflite", batch_size=len(inputs[0]))
    expected = jax.tree.leaves(nnx.jit(lambda model: model(*inputs))(model))
    results = on_reals(folder / "model.tflite", inputs)
    errors = [relative_error(*pair) for pair in zip(results, expected, strict=True)]
    assert max(errors) < tolerance, errors
    return converted, results


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.positions = nnx.Embed(20, 8, rngs=rngs), nnx.Param(0.3 * normal(6, 8))
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, decode=False, rngs=rngs)
        self.up, self.dropout = nnx.Linear(8, 16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids) + self.positions[...]
        mask = nnx.combine_masks((ids != 0)[:, None, None], nnx.make_causal_mask(ids))
        x += self.dropout(self.attention(self.norm(x), mask=mask))
        gate, value = jnp.split(self.up(x), 2, -1)
        return self.embed.attend(nnx.silu(gate) * value)


def test_a_decoder_trains_and_ships_in_mixed_widths(tmp_path):
    model = shaken(Decoder(nnx.Rngs(0)))
    model.eval()
    mixed = recipe(("int8", {"match": "up"}), ("int8", {"match": "*/value"}), ("int16", {}))
    wrapped = calibrated(model, IDS, recipe=mixed)

    @nnx.jit
    def gradient(model):
        return nnx.grad(lambda model: jnp.sum(model(IDS) * normal(3, 6, 20)))(model)

    # Calibration saw no dropout, and a value that saturates has no gradient.
    nnx.update(
        wrapped.qjax, jax.tree.map(lambda x: x if x.ndim == 0 else 1.5 * x, nnx.state(wrapped.qjax))
    )
    # Both have the same random streams, and so drop the same values.
    model.train(), wrapped.train()
    pairs = zip(*(nnx.to_flat_state(gradient(each)) for each in (wrapped, model)), strict=True)
    for (path, actual), (_, expected) in pairs:
        if path != ("attention", "key", "bias"):  # Softmax cancels it.
            assert relative_error(actual[...], expected[...]) < 0.1, path

    wrapped.eval()
    converted = assert_same_bits(wrapped, tmp_path, IDS)
    kinds = dict(
        zip((node.name for node in converted.graph.nodes), op_names(converted), strict=True)
    )
    assert [kinds[name] for name in ("up", "attention/value", "attention/key")] == [
        *("Dense", "Dense", "Dense16")
    ]
    assert {"Lookup", "MatMul", "MatMul16", "Rescale", "Table16"} <= {*kinds.values()}
    for suffix in (".safetensors", ".tflite"):
        qjax.export(converted, tmp_path / f"again{suffix}")
        loaded = qjax.load(tmp_path / f"again{suffix}")
        np.testing.assert_array_equal(loaded.run(IDS), converted.run(IDS), strict=True)
        with pytest.raises(ValueError, match="indices from 0 to 19; got 20"):
            loaded(np.where(KEEP, IDS, 20))
    assert np.isnan(wrapped(IDS - 1)).all()


@pytest.mark.usefixtures("quick_compiles")
class TestLayers:
    def test_linen_attention_in_int8(self, tmp_path):
        class Block(linen.Module):
            @linen.compact
            def __call__(self, x, keep):
                mask = linen.make_attention_mask(keep, keep)
                return linen.MultiHeadDotProductAttention(2)(linen.RMSNorm()(x), mask=mask)

        inputs = X, KEEP.astype(np.int32)
        variables = jax.jit(Block().init)(jax.random.key(0), *inputs)
        wrapped = qjax.linen.wrap(Block(), "int8", *inputs)
        variables = qjax.linen.calibrate(wrapped, variables, [inputs])
        converted = qjax.linen.convert(wrapped, variables)
        assert converted.input_types == ["int8", "int8"]
        results = wrapped.apply(variables, *inputs)
        assert relative_error(results, jax.jit(Block().apply)(variables, *inputs)) < 0.03
        qjax.export(converted, tmp_path / "model.tflite")
        np.testing.assert_array_equal(on_reals(tmp_path / "model.tflite", inputs)[0], results)

    def test_grouped_queries_and_a_class_token(self, tmp_path):
        def forward(m, x):
            x = jnp.concatenate([jnp.tile(m.token[...], (len(x), 1, 1)), x], 1)
            return m.attention(x, is_causal=True)

        attention = nnx.MultiHeadAttention(4, 8, num_kv_heads=2, decode=False, rngs=RNGS)
        model = Net(forward, attention=attention, token=nnx.Param(normal(1, 1, 8)))
        assert_file_is_close(shaken(model), tmp_path, X, tolerance=0.02)

    def test_masks_however_written(self, tmp_path):
        slopes = np.where(np.tri(6), -np.arange(6.0), -np.inf)

        def forward(m, x, keep, flags, lengths):
            return [
                nnx.softmax(x / 2 + (1 - flags[:, None]) * -3e38),
                nnx.softmax(jnp.where(flags[:, None] == 0, -1e4, x)),
                nnx.softmax(jnp.where(jnp.arange(6) < lengths[:, None, None], x, -1e9)),
                nnx.softmax(x.mT, 1, where=keep[..., None]).mT,
                nnx.softmax(
                    x + (jnp.where(keep[:, None], 0, -1e9) + np.triu(np.full((6, 6), -1e9), 1))
                ),
                nnx.softmax(x + slopes),
                nnx.softmax(x @ normal(6) / 4, 1),  # Attention pooling.
            ]

        inputs = 3 * X[..., :6], KEEP, KEEP.astype(np.float32), LENGTHS
        _, results = assert_file_is_close(Net(forward), tmp_path, *inputs, tolerance=0.002)
        for shares in results[:5]:
            assert not np.any(shares * ~KEEP[:, None])

    def test_norms_however_written(self, tmp_path):
        def forward(m, x):
            centred = x - x.mean(-1, keepdims=True)
            return [
                m.layer(x),
                m.group(x),
                centred / (x.std(-1, keepdims=True) + 1e-6) * m.gain[...] + 1,
                (1 + m.gain[...]) * (x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 0.5)),
                x / jnp.linalg.norm(x, axis=-1, keepdims=True),
            ]

        layer = nnx.LayerNorm(8, epsilon=2, use_fast_variance=False, rngs=RNGS)
        model = Net(forward, layer=layer, group=nnx.GroupNorm(8, 2, rngs=RNGS))
        model.gain = nnx.Param(normal(8))
        assert_file_is_close(shaken(model), tmp_path, X + 1, tolerance=0.001)

    @pytest.mark.parametrize("length", [384, 4096])
    def test_each_row_is_precise_whatever_its_size_and_shape(self, length, tmp_path):
        sizes = np.float32([1, 30, 1, 0.3, 3, 0])[:, None]
        x = normal(6, length) * sizes
        x[2, 5], x[3, 7] = 120, -9  # One value outweighs all others of its row.
        model = Net(lambda m, x: (m.norm(x), nnx.softmax(x)), norm=nnx.LayerNorm(length, rngs=RNGS))
        _, (normed, shares) = assert_file_is_close(model, tmp_path, x, tolerance=0.02)
        for actual, expected in zip(normed[:5], model.norm(x), strict=False):
            assert relative_error(actual, expected) < 0.025
        assert not normed[5].any()
        assert np.abs(shares - nnx.softmax(x)).max() < 0.004

    def test_scanned_layers_and_pooling_by_a_mask(self, tmp_path):
        def forward(m, x, keep):
            step = nnx.scan(lambda x, f: x + nnx.gelu(f(x)), out_axes=nnx.Carry)
            return step(x, m.layers).mean(1, where=keep[..., None])

        layers = nnx.vmap(lambda rngs: nnx.Linear(8, 8, rngs=rngs))(
            nnx.Rngs(jax.random.split(RNGS(), 2))
        )
        assert_file_is_close(Net(forward, layers=layers), tmp_path, X, KEEP, tolerance=0.01)

    def test_an_lstm_holds_its_weights_once(self, tmp_path):
        model = nnx.RNN(nnx.OptimizedLSTMCell(8, 8, rngs=RNGS), reverse=True)
        converted, _ = assert_file_is_close(shaken(model), tmp_path, X[:, :2], tolerance=0.02)
        qjax.export(converted, tmp_path / "model.safetensors")
        weights = converted.constants["cell/dense_i#2:weights"]
        for suffix, stored in ((".safetensors", weights), (".tflite", weights.T)):
            assert (tmp_path / f"model{suffix}").read_bytes().count(stored.tobytes()) == 1
        loaded = qjax.load(tmp_path / "model.safetensors")
        np.testing.assert_equal(loaded.constants, converted.constants)

    def test_a_cell_in_a_python_loop(self, tmp_path):
        def forward(m, x):
            carry = m.cell.initialize_carry(x[:, 0].shape, nnx.Rngs(0))
            return m.cell(m.cell(carry, x[:, 0])[0], x[:, 1])[1]

        model = shaken(Net(forward, cell=nnx.GRUCell(8, 4, rngs=RNGS)))
        assert_file_is_close(model, tmp_path, X, recipe="int8", tolerance=0.04)

    def test_an_image_decoder_in_16_bits(self, tmp_path):
        def forward(m, x):
            x = nnx.max_pool(m.depthwise(nnx.relu6(m.norm(m.up(x)))), (2, 2), (2, 2), "SAME")
            shape = (len(x), 7, 6, 4)
            return [jax.image.resize(x, shape, method) for method in ("bilinear", "nearest")]

        model = Net(
            forward,
            up=nnx.ConvTranspose(2, 4, (3, 3), (2, 2), rngs=RNGS),
            norm=nnx.BatchNorm(4, rngs=RNGS),
            depthwise=nnx.Conv(4, 4, (3, 3), feature_group_count=4, rngs=RNGS),
        )
        images = 4 * normal(2, 4, 3, 2)
        assert_ships(shaken(model), tmp_path, images, recipe="int16x8", tolerance=0.01)

    def test_logits_that_16_bits_cannot_hold_are_not_converted(self):
        wrapped = calibrated(
            nnx.Sequential(nnx.softmax), np.where(KEEP, 1, -1e9).astype(np.float32)
        )
        with pytest.raises(ValueError, match="If they hold a mask"):
            qjax.convert(wrapped)
