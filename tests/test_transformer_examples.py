"""The examples of integer-only transformers, shrunk."""

import json
import re

import numpy as np
from flax import nnx
from safetensors.numpy import save_file
from scipy.special import erf, softmax

from examples import datasets, minilm, vision_transformer
from tests.serving.support import seeded

WORDS, WIDTH = ["[PAD]", "[UNK]", "the", "cat", "dog", "saw", "a", "."], 24


def test_the_vision_transformer_on_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(vision_transformer, "CHECKED", 4)
    data = datasets.digits()
    data = data._replace(test_images=data.test_images[:100], test_labels=data.test_labels[:100])
    model = seeded(lambda: vision_transformer.VisionTransformer(8, 16, 1, nnx.Rngs(0)))
    vision_transformer.train(model, data, 80, 2e-2)
    assert vision_transformer.run(model, data, ["int8"], 0, tmp_path) == 0
    in_float, in_int8 = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert in_int8 > in_float - 5 > 40


def publish_bert(folder):
    """A layer of BERT with random weights, under the published names. Returns it as a function."""
    random, tensors = np.random.default_rng(0), {}

    def draw(name, *shape, mean=0):
        return tensors.setdefault(name, random.normal(mean, 0.2, shape).astype(np.float32))

    def dense(name, x, outputs=WIDTH):
        name = f"encoder.layer.0.{name}"
        return x @ draw(f"{name}.weight", outputs, x.shape[-1]).T + draw(f"{name}.bias", outputs)

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        name = f"{name}.LayerNorm"
        return x * draw(f"{name}.weight", WIDTH, mean=1) + draw(f"{name}.bias", WIDTH)

    def embed(ids):
        x = draw("embeddings.word_embeddings.weight", len(WORDS), WIDTH)[ids]
        x = x + draw("embeddings.position_embeddings.weight", 512, WIDTH)[: len(ids)]
        x = norm("embeddings", x + draw("embeddings.token_type_embeddings.weight", 2, WIDTH)[0])
        q, k, v = (
            dense(f"attention.self.{name}", x).reshape(len(ids), 12, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        heads = (softmax(q @ k.mT / np.sqrt(q.shape[-1]), -1) @ v).swapaxes(0, 1)
        x += dense("attention.output.dense", heads.reshape(x.shape))
        x = norm("encoder.layer.0.attention.output", x)
        hidden = dense("intermediate.dense", x, 4 * WIDTH)
        x += dense("output.dense", hidden * (1 + erf(hidden / np.sqrt(2))) / 2)
        mean = norm("encoder.layer.0.output", x).mean(0)
        return mean / np.linalg.norm(mean)

    embed([0])
    save_file(tensors, folder / "model.safetensors")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    tokenizer = {"model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return embed


def test_minilm_with_one_narrow_layer(tmp_path, monkeypatch, capsys):
    embed = publish_bert(tmp_path)
    for name, value in {"WORDS": len(WORDS), "WIDTH": WIDTH, "DEPTH": 1, "TOKENS": 6}.items():
        monkeypatch.setattr(minilm, name, value)
    monkeypatch.setattr(minilm, "hf_hub_download", lambda _, name: str(tmp_path / name))
    (tmp_path / "text.txt").write_text("the cat saw a dog . a dog saw . too short\n")
    ((ids, mask),) = text = minilm.batches(minilm.sentences(tmp_path / "text.txt", 9))
    assert sorted(mask.sum(1)) == [4, 6]
    found = nnx.jit(minilm.MiniLM.__call__)(minilm.pretrained(), ids, mask)
    expected = [embed(row[kept]) for row, kept in zip(ids, mask, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert minilm.run("int16x8", text, text, tmp_path) == 0
    assert float(re.search(r"least ([\d.]+)\.", capsys.readouterr().out)[1]) > 0.999
