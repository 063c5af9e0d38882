"""GPT-2 and Llama in plain Flax NNX, with the weights of a Hugging Face checkpoint."""

import json
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.flax import load_file


class Cache(NamedTuple):
    """One layer's keys and values, each (batch, heads, positions, features)."""

    keys: jax.Array
    values: jax.Array


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache | None, start: Any
) -> tuple[jax.Array, Cache]:
    """Causal attention on (batch, tokens, heads, features), for tokens from position `start`."""
    new = Cache(k.swapaxes(1, 2), v.swapaxes(1, 2))
    if cache is not None:
        new = jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 2), cache, new)
    batch, tokens, _, features = q.shape
    q = q.reshape(batch, tokens, k.shape[2], -1, features) * features**-0.5
    scores = jnp.einsum("bthgf,bhsf->bhgts", q, new.keys)
    visible = jnp.arange(scores.shape[-1])[None] <= start + jnp.arange(tokens)[:, None]
    shares = jax.nn.softmax(jnp.where(visible, scores, -1e30))
    return jnp.einsum("bhgts,bhsf->bthgf", shares, new.values).reshape(batch, tokens, -1), new


class LanguageModel(nnx.Module):
    """Its head is the transposed embedding."""

    embed: nnx.Embed
    blocks: nnx.List
    norm: nnx.Module
    cache_shape: tuple[int, int]  # Heads, features.

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits (batch, tokens, vocabulary)."""
        return self.embed.attend(self._hidden(tokens, [None] * len(self.blocks), 0)[0])

    def decode(
        self, tokens: jax.Array, caches: list[Cache], start: jax.Array
    ) -> tuple[jax.Array, list[Cache]]:
        """The logits that follow `tokens`, which are written to the caches from `start` on."""
        x, caches = self._hidden(tokens, caches, start)
        return self.embed.attend(x[:, -1]), caches

    def empty_caches(self, batch: int, positions: int) -> list[Cache]:
        shape = (batch, self.cache_shape[0], positions, self.cache_shape[1])
        return [Cache(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.blocks]

    def embedded(self, tokens: jax.Array, start: Any) -> jax.Array:
        return self.embed(tokens)

    def _hidden(self, tokens: jax.Array, caches: list, start: Any) -> tuple[jax.Array, list[Cache]]:
        x, written = self.embedded(tokens, start), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block(x, cache, start)
            written.append(cache)
        return self.norm(x), written


class Gpt2Block(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.heads = config["n_head"]
        self.attention_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.out = nnx.Linear(width, width, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, cache: Cache | None, start: Any) -> tuple[jax.Array, Cache]:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        y, cache = attend(*jnp.split(qkv, 3, 2), cache, start)
        x += self.out(y)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)))), cache


class Gpt2(LanguageModel):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, heads = config["n_embd"], config["n_head"]
        self.cache_shape = (heads, width // heads)
        self.embed = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((config["n_positions"], width)))
        self.blocks = nnx.List([Gpt2Block(config, rngs) for _ in range(config["n_layer"])])
        self.norm = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def embedded(self, tokens: jax.Array, start: Any) -> jax.Array:
        positions = lax.dynamic_slice_in_dim(self.positions[...], start, tokens.shape[1])
        return self.embed(tokens) + positions[None]


class LlamaBlock(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        width, wide = config["hidden_size"], config["intermediate_size"]
        self.features, self.theta = width // config["num_attention_heads"], config["rope_theta"]
        shared = self.features * config["num_key_value_heads"]
        self.attention_norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.q, self.k, self.v = linear(width, width), linear(width, shared), linear(width, shared)
        self.out = linear(width, width)
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.gate, self.up = linear(width, wide), linear(width, wide)
        self.down = linear(wide, width)

    def __call__(self, x: jax.Array, cache: Cache | None, start: Any) -> tuple[jax.Array, Cache]:
        y = self.attention_norm(x)
        q, k, v = (f(y).reshape(*x.shape[:2], -1, self.features) for f in (self.q, self.k, self.v))
        y, cache = attend(self._rotated(q, start), self._rotated(k, start), v, cache, start)
        x += self.out(y)
        y = self.mlp_norm(x)
        return x + self.down(nnx.silu(self.gate(y)) * self.up(y)), cache

    def _rotated(self, x: jax.Array, start: Any) -> jax.Array:
        speeds = self.theta ** -(jnp.arange(0, self.features, 2) / self.features)
        angles = jnp.outer(start + jnp.arange(x.shape[1]), speeds)[None, :, None]
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Llama(LanguageModel):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        if config.get("rope_scaling") or not config["tie_word_embeddings"]:
            raise ValueError("This Llama has tied embeddings and plain rotary positions only.")
        width, depth = config["hidden_size"], config["num_hidden_layers"]
        self.cache_shape = (config["num_key_value_heads"], width // config["num_attention_heads"])
        self.embed = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.blocks = nnx.List([LlamaBlock(config, rngs) for _ in range(depth)])
        self.norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)


# By `model_type`: the class, and the checkpoint's names for its attributes.
ARCHITECTURES: dict[str, tuple[Callable[..., LanguageModel], dict[str, str]]] = {
    "gpt2": (
        Gpt2,
        {"embed": "wte", "positions": "wpe.weight", "blocks": "h", "norm": "ln_f"}
        | {"attention_norm": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj"}
        | {"mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
    ),
    "llama": (
        Llama,
        {"embed": "embed_tokens", "blocks": "layers", "out": "self_attn.o_proj"}
        | {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        | {name: f"self_attn.{name}_proj" for name in "qkv"}
        | {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    ),
}


def fetch(name: str, file: str) -> pathlib.Path:
    """From a folder, or else from the hub."""
    folder = pathlib.Path(name)
    return folder / file if folder.is_dir() else pathlib.Path(hf_hub_download(name, file))


def pretrained(name: str) -> LanguageModel:
    """In float32."""
    config = json.loads(fetch(name, "config.json").read_bytes())
    if (kind := config["model_type"]) not in ARCHITECTURES:
        raise ValueError(f"{name} is a {kind} model; use one of {', '.join(ARCHITECTURES)}.")
    build, names = ARCHITECTURES[kind]
    names = names | dict.fromkeys(("kernel", "scale", "embedding"), "weight")
    stored = {
        key.removeprefix("transformer.").removeprefix("model."): array
        for key, array in load_file(fetch(name, "model.safetensors")).items()
    }
    model = nnx.eval_shape(lambda: build(config, nnx.Rngs(0)))
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        array = stored[".".join(names.get(part, str(part)) for part in path)].astype(jnp.float32)
        # PyTorch stores a linear layer as (out, in). GPT-2's own layers are (in, out).
        variable.set_value(array.T if kind == "llama" and path[-1] == "kernel" else array)
    return model
