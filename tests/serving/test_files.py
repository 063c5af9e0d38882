"""Packed models come back from their files whole, and on the devices that were asked for."""

import pathlib

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import Mesh, NamedSharding

import qjax
from tests.models.support import Net, normal
from tests.serving.support import EVERYTHING, TOKENS, Language, seeded

X = normal(3, 64)
STORED = pathlib.Path(__file__).parent / "v1_packed.safetensors"


def build():
    rngs = nnx.Rngs(0)
    layers = {"a": nnx.Linear(64, 16, rngs=rngs), "drop": nnx.Dropout(0.5, rngs=rngs)}
    return Net(through, **layers)


def through(m, x):
    return m.drop(m.a(x))


def assert_same_state(found, wanted):
    def numbers(tree):
        leaves = jax.tree.leaves(tree)
        return [jax.random.key_data(x) if "key" in str(x.dtype) else x for x in leaves]

    for a, b in zip(numbers(found), numbers(wanted), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_a_stored_language_model_loads_sharded_and_is_written_the_same(tmp_path):
    mesh = Mesh(jax.devices("cpu")[:2], ("model",))
    abstract = nnx.eval_shape(Language)
    sharding = NamedSharding(mesh, jax.P(None, "model"))
    abstract.layers.kernel.set_value(abstract.layers.kernel.get_value().update(sharding=sharding))
    loaded = qjax.load(STORED, abstract)
    for x in jax.tree.leaves(loaded.layers.kernel):
        assert x.addressable_shards[0].data.size * 2 == x.size
    converted = qjax.convert(qjax.wrap(seeded(Language), EVERYTHING, TOKENS[:1, :3]))
    assert_same_state(loaded, converted)
    np.testing.assert_allclose(loaded(TOKENS), converted(TOKENS), atol=1e-5)
    loaded.init_cache(2)
    qjax.export(loaded, tmp_path / "again.safetensors")
    assert_same_state(qjax.load(tmp_path / "again.safetensors", abstract), converted)


def test_ranges_and_random_streams_are_kept(tmp_path):
    int8 = {"format": "int8"}
    rule = {"weights": int8, "activations": int8 | {"static": True}}
    wrapped = qjax.wrap(build(), qjax.Recipe(target="xla", rules=[rule]), X)
    qjax.calibrate(wrapped, [X])
    converted = qjax.convert(wrapped)
    qjax.export(converted, tmp_path / "m.SafeTensors")
    loaded = qjax.load(tmp_path / "m.SafeTensors", nnx.eval_shape(build))
    assert_same_state(loaded, converted)
    np.testing.assert_array_equal(loaded(X), converted(X))


def test_linen_and_functions(tmp_path):
    path, kernel = tmp_path / "m.safetensors", normal(64, 16)
    layer = nn.Dense(16, use_bias=False)
    converted = qjax.linen.convert(qjax.linen.wrap(layer, "nf4", X), {"params": {"kernel": kernel}})
    qjax.export(converted, path)
    np.testing.assert_array_equal(qjax.load(path, layer)(X), converted(X))

    def function(params, x):
        return x @ params[0]

    converted = qjax.transform(function, "nf4", X).convert([kernel])
    qjax.export(converted, path)
    assert_same_state(qjax.load(path, function, jax.eval_shape(lambda: [kernel])), converted)
    with pytest.raises(ValueError, match=r"is exported to \.safetensors"):
        qjax.export(converted, tmp_path / "m.tflite")


class Stack(nn.Module):
    depth: int = 2
    width: int = 8
    biased: bool = True

    @nn.compact
    def __call__(self, batch, *, train):
        x = batch["x"]
        for _ in range(self.depth):
            x = nn.Dense(self.width, use_bias=self.biased)(x)
        return x * self.param("only_in_training", nn.initializers.ones, ()) if train else x


def test_a_linen_module_is_checked_without_its_variables(tmp_path):
    path, batch = tmp_path / "m.safetensors", {"x": X}
    like = jax.eval_shape(lambda: Stack().init(jax.random.key(0), batch, train=True))
    variables = jax.tree.map(lambda x: np.asarray(normal(*x.shape)), like)
    converted = qjax.linen.convert(qjax.linen.wrap(Stack(), "w8", batch, train=False), variables)
    qjax.export(converted, path)
    qjax.export(loaded := qjax.load(path, Stack()), path)
    assert_same_state(loaded, converted)
    for other, message in [
        (Stack(depth=1), "'params/Dense_1/bias', which the model does not read"),
        (Stack(biased=False), "'params/Dense_0/bias', which the model does not read"),
        (Stack(depth=3), "does not fit the file.*Dense_2"),
        (Stack(width=9), "does not fit the file.*Dense_0"),
    ]:
        with pytest.raises(ValueError, match=message):
            qjax.load(path, other)


@pytest.mark.parametrize("changed", [b'"I32","shape":[16]', b'"F32","shape":[4,4]'])
def test_a_changed_type_or_shape_in_the_header_is_damage(changed, tmp_path):
    qjax.export(qjax.convert(qjax.wrap(build(), "w4", X)), path := tmp_path / "m.safetensors")
    contents, entry = path.read_bytes(), b'"a/bias":{"dtype":'
    length = int.from_bytes(contents[:8], "little")
    header = contents[8 : 8 + length].replace(entry + b'"F32","shape":[16]', entry + changed)
    path.write_bytes(len(header).to_bytes(8, "little") + header + contents[8 + length :])
    with pytest.raises(qjax.FileFormatError, match="'a/bias' does not match its checksum"):
        qjax.load(path, nnx.eval_shape(build))


def test_mistakes_and_damage_are_named(tmp_path):
    abstract, path, contents = (
        nnx.eval_shape(Language),
        tmp_path / "m.safetensors",
        STORED.read_bytes(),
    )
    with pytest.raises(qjax.FileFormatError, match="Give the float model"):
        qjax.load(STORED)
    with pytest.raises(ValueError, match="The model has 'a/bias', which the file does not"):
        qjax.load(STORED, nnx.eval_shape(build))
    for damaged, message in [
        (contents[:-9], "damaged, or no safetensors"),
        (contents[:-1] + bytes([contents[-1] ^ 1]), "does not match its checksum"),
        (contents.replace(b'group\\":32', b'group\\":64'), "description is damaged"),
        (contents.replace(b'{\\"version\\":1', b'{\\"version\\":2'), "Upgrade qjax"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(qjax.FileFormatError, match=message):
            qjax.load(path, abstract)
    abstract.layers.bias = None
    with pytest.raises(ValueError, match="The file has 'layers/bias', which the model does not"):
        qjax.load(STORED, abstract)


@pytest.mark.parametrize("recipe", ["w4", "int8-dynamic"])
def test_adapters_that_were_added_after_converting_come_back_in_float(recipe, tmp_path):
    def adapted(model):
        drawn = {"b_initializer": nnx.initializers.normal(1), "rngs": nnx.Rngs(1)}
        model.a = nnx.LoRA(64, 4, 16, base_module=model.a, **drawn)
        return model

    tuned = adapted(qjax.convert(qjax.wrap(build(), recipe, X)))
    qjax.export(tuned, path := tmp_path / "tuned.safetensors")
    np.testing.assert_array_equal(
        qjax.load(path, nnx.eval_shape(lambda: adapted(build())))(X), tuned(X)
    )
    with pytest.raises(TypeError, match="not what builds it"):
        qjax.load(path, build)


def test_a_diverged_model_is_not_converted():
    wrapped = qjax.wrap(build(), "w4", X)
    wrapped.a.kernel[...] *= np.nan
    with pytest.raises(ValueError, match="'a/kernel' holds NaN"):
        qjax.convert(wrapped)
