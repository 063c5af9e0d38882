"""The language-model example, on a small checkpoint with Llama's files and names."""

import json
import re
import sys

import numpy as np
from flax import nnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import language_models, serve

WORDS = [f"w{number}" for number in range(40)]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "tie_word_embeddings": True,
}


def write_checkpoint(folder):
    shapes = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    shapes |= {f"self_attn.{name}_proj": (8 if name in "kv" else 16, 16) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (16, 16) for name in ("gate", "up", "down")}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (40, 16), "norm": (16,)}
    random = np.random.default_rng(0)
    arrays = {f"model.{k}.weight": random.standard_normal(s, "f") / 2 for k, s in shapes.items()}
    save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="w0")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("valid.txt", "test.txt"):
        (folder / name).write_text(" ".join(random.choice(WORDS, 16 * serve.WINDOW)))


def test_the_example(tmp_path, monkeypatch, capsys):
    write_checkpoint(tmp_path)
    options = ["--model", str(tmp_path), "--recipe", "w8", "--windows", "1", "--prompt", "w1 w2"]
    monkeypatch.setattr(sys, "argv", ["serve", str(tmp_path), *options])
    serve.main()
    printed = capsys.readouterr().out
    in_float, quantized = map(float, re.findall(r"^\w+ +(\d+\.\d\d) ", printed, re.M))
    assert abs(quantized / in_float - 1) < 0.02

    # Decoding with the cache gives the tokens that the whole sequence predicts.
    sample = [int(n) for n in re.findall(r"w(\d+)", re.search("float32: (.*)", printed)[1])]
    model = language_models.pretrained(str(tmp_path))
    logits = nnx.jit(language_models.Llama.__call__)(model, np.array([sample]))
    assert len(set(sample)) > 4
    assert np.argmax(logits[0, 1:-1], -1).tolist() == sample[2:]
