"""Ships the published sentence encoder all-MiniLM-L6-v2 in integers alone, without training.

python -m examples.minilm CALIBRATION.txt HELD_OUT.txt [--recipe int16x8] [--out FOLDER]
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

import qjax
from qjax import runtimes

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
WORDS, WIDTH, DEPTH, TOKENS, BATCH = 30522, 384, 6, 64, 16
_PUBLISHED = {
    "words": "embeddings.word_embeddings",
    "norm": "embeddings.LayerNorm",
    "attention/query": "attention.self.query",
    "attention/key": "attention.self.key",
    "attention/value": "attention.self.value",
    "attention/out": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm2": "output.LayerNorm",
}
Text = tuple[np.ndarray, np.ndarray]  # Token ids, and where they are not padding.


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(12, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.norm1 = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.norm1(x + self.attention(x, mask=mask[:, None, None]))
        return self.norm2(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class MiniLM(nnx.Module):
    """From token ids to an embedding of length 1: BERT, then the mean over the tokens."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((512, WIDTH)))
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)
        self.layers = nnx.List([Layer(rngs) for _ in range(DEPTH)])

    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.norm(self.words(ids) + self.positions[: ids.shape[1]])
        for layer in self.layers:
            x = layer(x, mask)
        total = (x * mask[..., None]).sum(1)
        return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def pretrained() -> MiniLM:
    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    model = nnx.eval_shape(lambda: MiniLM(nnx.Rngs(0)))
    for (*module, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        if leaf == "positions":  # With the embedding of the first segment, the only one here.
            array = tensors["embeddings.position_embeddings.weight"]
            array = array + tensors["embeddings.token_type_embeddings.weight"][0]
        else:
            layer = f"encoder.layer.{module[1]}." if module[0] == "layers" else ""
            name = layer + _PUBLISHED["/".join(module[2:] if layer else module)]
            array = tensors[f"{name}.{'bias' if leaf == 'bias' else 'weight'}"]
        variable.set_value(
            jnp.asarray(array.T if leaf == "kernel" else array).reshape(variable.shape)
        )
    model.eval()
    return model


def sentences(file: pathlib.Path, count: int) -> list[str]:
    """A fixed random choice of those with at least three words."""
    lines = file.read_text("utf-8-sig").replace(" . ", " .\n").splitlines()
    found = [line.strip() for line in lines if len(line.split()) >= 3]
    return [found[index] for index in np.random.default_rng(0).permutation(len(found))[:count]]


def batches(texts: list[str]) -> list[Text]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = Padding(length=TOKENS), Truncation(TOKENS)
    encoded = tokenizer.compile().encode_batch(texts)
    ids = np.array([text.ids for text in encoded], np.int32)
    mask = np.array([text.attention_mask for text in encoded], bool)
    return [(ids[i : i + BATCH], mask[i : i + BATCH]) for i in range(0, len(ids), BATCH)]


def run(recipe: str, calibration: list[Text], held_out: list[Text], out: pathlib.Path) -> int:
    """Prints the results, and returns how many outputs differ or runtimes failed."""
    model, first = pretrained(), tuple(x[:1] for x in held_out[0])
    qmodel = qjax.wrap(model, recipe, *first)
    qjax.calibrate(qmodel, calibration)
    imodel = qjax.convert(qmodel)

    in_float = nnx.jit(MiniLM.__call__)
    expected = np.concatenate([in_float(model, *text) for text in held_out])
    results = np.concatenate([imodel(*text) for text in held_out])
    cosines = np.sum(results * expected, 1) / np.linalg.norm(results, axis=1)
    print(f"Cosine to the float embedding, over {len(cosines):,} held-out sentences:", end=" ")
    print(f"mean {cosines.mean():.4f}, least {cosines.min():.4f}.")

    out.mkdir(parents=True, exist_ok=True)
    for file in (out / "minilm.tflite", out / "minilm.safetensors"):
        qjax.export(imodel, file)
        print(f"Wrote {file}: {file.stat().st_size / 1e6:.1f} MB.")
    wrapped = np.asarray(qmodel(*held_out[0]))
    differing = int(np.sum(wrapped != results[: len(wrapped)]))
    print(f"{'wrapped, JAX':20} {differing} of {wrapped.size:,} outputs differ.")
    codes = imodel.quantize_inputs(*(x[:2] for x in held_out[0]))
    for result in qjax.verify(imodel, *codes, using=runtimes.installed(".tflite")):
        outcome = f"{result.differing} of {result.compared:,} outputs differ."
        print(f"{result.runtime:20} {result.error or outcome}")
        differing += result.differing + bool(result.error)
    return differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("calibration", type=pathlib.Path, help="a file of English text")
    parser.add_argument("held_out", type=pathlib.Path, help="another one")
    parser.add_argument("--recipe", default="int16x8", help="a preset or a YAML file")
    parser.add_argument("--out", type=pathlib.Path, default="out", metavar="FOLDER")
    options = parser.parse_args()
    calibration = batches(sentences(options.calibration, 128))
    held_out = batches(sentences(options.held_out, 512))
    raise SystemExit(run(options.recipe, calibration, held_out, options.out) > 0)


if __name__ == "__main__":
    main()
