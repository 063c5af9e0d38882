"""The layout of the compressed-tensors library, which Transformers and vLLM read."""

import collections
import json
import math
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.files import streaming, write_atomically
from qjax.files.checkpoints.choice import Choice
from qjax.files.checkpoints.source import COMPANIONS, CONFIG, WEIGHTS, Checkpoint
from qjax.numerics import Spec, pack, pack_codes, quantize
from qjax.recipe import Format

_ROUTERS = ("gate", "router", "shared_expert_gate")
_SMALLEST_GROUP = 16


def fitted(checkpoint: Checkpoint, choices: Sequence[Choice]) -> list[Choice]:
    """The choices, within what the layout can say."""
    if not checkpoint.config:
        raise ValueError(f"The layout compressed-tensors needs a {CONFIG} in {checkpoint.folder}.")
    choices = [_as_linear(choice, checkpoint) if choice.weights else choice for choice in choices]
    # Its groups must be whole. Readers fuse layers, so all of a format get the same size.
    sizes: dict[Format, int] = {}
    for choice in choices:
        if (format := choice.weights) and (wanted := choice.spec().block_size):
            size = sizes[format] = math.gcd(sizes.get(format, wanted), choice.shape[1])  # type: ignore[arg-type]
            if size != wanted and (size < _SMALLEST_GROUP or format.format == "mxfp4"):
                raise ValueError(
                    f"The layout compressed-tensors has no short blocks, and {choice.name!r} has "
                    f"{choice.shape[1]} inputs. Give {choice.layer!r} a rule of its own."
                )
    resized = {format: format.model_copy(update={"block_size": n}) for format, n in sizes.items()}
    return [c._replace(weights=resized[c.weights]) if c.weights in resized else c for c in choices]


def write(
    checkpoint: Checkpoint, choices: Sequence[Choice], folder: pathlib.Path, steps: Iterable[Choice]
) -> None:
    """The folder appears whole or not at all. `steps` goes through the choices."""
    config = checkpoint.config | {"quantization_config": _configuration(choices)}
    if any(choice.weights and choice.weights.format == "mxfp4" for choice in choices):
        # That library unpacks FP4 to bfloat16, whatever the rest of the model is.
        config |= dict.fromkeys(("dtype", *({"torch_dtype"} & config.keys())), "bfloat16")
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is no empty folder. Choose another name.")
    partial = folder.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with streaming.writer(folder.parent) as file:
            for choice in steps:
                for name, x in _tensors(checkpoint, choice).items():
                    file.add(name, np.asarray(x))
            partial.mkdir()
            for path in (p for pattern in COMPANIONS for p in checkpoint.folder.glob(pattern)):
                if path.is_file() and not path.name.lower().endswith(".index.json"):
                    shutil.copyfile(path, partial / path.name)
            contents: dict[str, Any] = {
                WEIGHTS: file.chunks({"format": "pt"}),
                CONFIG: json.dumps(config, indent=2).encode(),
            }
            write_atomically({partial / name: content for name, content in contents.items()})
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _as_linear(choice: Choice, checkpoint: Checkpoint) -> Choice:
    if choice.kind != "dense":
        return choice.in_float("this layout takes linear layers only")
    if choice.outputs:
        raise ValueError(
            f"The layout compressed-tensors takes PyTorch's linear layers, and {choice.name!r} is "
            "stored the other way round, as in Flax and GPT-2. Use the layout qjax."
        )
    module = choice.layer.rpartition("/")[2]
    if module == "lm_head" or choice.shape[0] == checkpoint.config.get("vocab_size"):
        return choice.in_float("readers of this layout may tie the head to the embedding")
    if module in _ROUTERS:
        return choice.in_float("readers of this layout expect a router in float")
    return choice


def _tensors(checkpoint: Checkpoint, choice: Choice) -> dict[str, Any]:
    if not choice.weights:
        return {choice.name: checkpoint.read(choice.name)}
    x, spec, name = checkpoint.read_finite(choice.name), choice.spec(), choice.name
    q = quantize(x, spec)
    if spec.format == "mxfp4":
        return {f"{name}_packed": (stored := pack(q)).data, f"{name}_scale": stored.scale}
    # Readers hold scales in the model's dtype, so the codes are chosen for the rounded ones.
    scale = np.maximum(np.asarray(q.scale).astype(x.dtype), jnp.finfo(x.dtype).smallest_subnormal)
    zero_point = None if spec.symmetric else q.zero_point
    q = quantize(x, spec, scale=scale.astype(np.float32), zero_point=zero_point)
    tensors = {f"{name}_scale": scale}
    if _scheme(choice)["format"] != "pack-quantized":
        return tensors | {name: q.codes}
    tensors |= {
        f"{name}_packed": _words(q.codes, spec),
        f"{name}_shape": np.array(x.shape, np.int64),
    }
    if zero_point is not None:
        tensors[f"{name}_zero_point"] = _words(zero_point.T, spec).T
    return tensors


def _words(codes: jax.Array, spec: Spec) -> np.ndarray:
    """Counted from the lowest code, in int32 along the last axis."""
    fields = codes.astype(jnp.uint8) + np.uint8(-spec.element.min)
    stream = np.asarray(pack_codes(fields, spec))
    return np.pad(stream, [(0, 0), (0, -stream.shape[1] % 4)]).view("<i4")


def _scheme(choice: Choice) -> dict[str, Any]:
    spec, inputs = choice.spec(), choice.activations
    weights = _arguments(spec, "group" if spec.block_size else "channel")
    if spec.format == "mxfp4" and not inputs:
        return {
            "format": "mxfp4-pack-quantized",
            "weights": weights | {"scale_dtype": "torch.uint8"},
        }
    if spec.format in ("int4", "int8") and spec.axis is not None and not inputs:
        return {"format": "pack-quantized", "weights": weights}
    both = (choice.weights, inputs)
    if spec.format in ("int8", "e4m3") and all(
        f and (f.format, f.by, f.spec().symmetric) == (spec.format, "channel", True) for f in both
    ):
        activations = _arguments(spec, "token") | {"dynamic": True}
        format = f"{weights['type']}-quantized"
        return {"format": format, "weights": weights, "input_activations": activations}
    raise ValueError(
        f"The layout compressed-tensors cannot hold {choice.layer!r} as {spec}"
        f"{f' with {inputs.format} activations' if inputs else ''}. It takes weights in int4 or "
        "int8 by channel or block, or in mxfp4; and weights and activations both in int8 or both "
        "in e4m3, by channel."
    )


def _arguments(spec: Spec, strategy: str) -> dict[str, Any]:
    return {
        "num_bits": spec.element.bits,
        "type": "int" if spec.element.is_integer else "float",
        "symmetric": spec.symmetric,
        "strategy": strategy,
        "group_size": spec.block_size,
        "dynamic": False,
    }


def _configuration(choices: Sequence[Choice]) -> dict[str, Any]:
    """It names its targets, since a model may have linear layers that its checkpoint does not."""
    modules = {
        choice.name.removesuffix(".weight"): json.dumps(_scheme(choice)) if choice.weights else ""
        for choice in choices
        if choice.kind
    }
    alike = collections.defaultdict(set)
    for module, scheme in modules.items():
        parts = module.split(".")
        for tail in (".".join(parts[start:]) for start in range(len(parts))):
            for pattern in _patterns(tail):
                alike[pattern].add(scheme)
    targets = collections.defaultdict(set)
    for module, scheme in modules.items():
        targets[scheme].add(next((p for p in _patterns(module) if len(alike[p]) == 1), module))
    ignored = targets.pop("", set()) | {"lm_head"}
    groups = [json.loads(scheme) | {"targets": sorted(own)} for scheme, own in targets.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(ignored),
    }


def _patterns(module: str) -> list[str]:
    """For any layer number, then for this one. Transformers may add a prefix to the name."""
    exact = [*map(re.escape, module.split("."))]
    numbered = [r"\d+" if part.isdigit() else part for part in exact]
    return [r"re:(.*\.)?" + r"\.".join(parts) + "$" for parts in (numbered, exact)]
