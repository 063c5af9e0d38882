"""What each tensor of a checkpoint is, by its name and rank, and what a recipe makes of it."""

import math
import re
from typing import Any, NamedTuple

import jax.numpy as jnp

from qjax.errors import RecipeError
from qjax.files.checkpoints.source import Checkpoint
from qjax.numerics import Spec
from qjax.recipe import Format, Recipe, Rule
from qjax.tracing.naming import layer_name

_TABLE = re.compile(
    r"(.*_)?emb.*|.*embed(ding)?s?|wte|wpe|shared|relative_attention_bias", re.IGNORECASE
)
# Transformers' Conv1D is a dense layer that keeps its weight as Flax does.
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


class Choice(NamedTuple):
    """Attributes:
    outputs: the axis that a scale by channel runs along.
    summed: the others. Blocks run along the last of them.
    reason: why a matrix stays float.
    """

    name: str
    shape: tuple[int, ...]
    kind: str = ""
    outputs: int = 0
    summed: tuple[int, ...] = ()
    weights: Format | None = None
    activations: Format | None = None
    reason: str = ""

    @property
    def path(self) -> str:
        return self.name.replace(".", "/").removeprefix("params/")

    @property
    def layer(self) -> str:
        return layer_name([self.path]) or self.path

    def spec(self) -> Spec:
        format: Any = self.weights
        axis = {"tensor": None, "channel": self.outputs, "block": self.summed[-1]}[format.by]
        return format.spec(axis, format.block_size)

    def outcome(self) -> str:
        if not self.weights:
            return f"as it was: {self.reason or 'no matrix'}"
        size = self.spec().block_size
        return self.weights.format + (f" in blocks of {size}" if size else f" by {self.weights.by}")

    def in_float(self, reason: str) -> "Choice":
        return self._replace(weights=None, activations=None, reason=reason)


def check_needs_no_data(recipe: Recipe) -> None:
    if recipe.target != "xla" or recipe.fits_weights or any(map(_has_ranges, recipe.rules)):
        raise RecipeError(
            "This recipe needs calibration, and so the model: use qjax.wrap. A checkpoint alone "
            "takes recipes such as w8, w4, nf4, mxfp4 and int8-dynamic."
        )


def choose(checkpoint: Checkpoint, recipe: Recipe) -> list[Choice]:
    found = [_recognized(checkpoint, name) for name in sorted(checkpoint.shapes)]
    recipe.check_all_rules_apply({choice.layer: choice.kind for choice in found if choice.kind})

    def ruled(choice: Choice) -> Choice:
        rule = recipe.rule_for(choice.layer, choice.kind)
        if rule and rule.weights:
            return choice._replace(weights=rule.weights, activations=rule.activations)
        return choice.in_float(f"no rule quantizes this {choice.kind} layer")

    return [ruled(choice) if choice.kind else choice for choice in found]


def _has_ranges(rule: Rule) -> bool:
    return bool(rule.activations and (rule.activations.static or rule.activations.history))


def _recognized(checkpoint: Checkpoint, name: str) -> Choice:
    shape, dtype = checkpoint.shapes[name], checkpoint.dtypes[name]
    choice, rank = Choice(name, shape), len(shape)
    if rank < 2 or not math.prod(shape) or not jnp.issubdtype(dtype, jnp.floating):
        return choice
    if dtype.itemsize == 1:
        raise ValueError(f"{name!r} is {dtype}: the checkpoint is quantized already.")
    *_, module, leaf = ["", *choice.path.split("/")]
    summed: tuple[int, ...]
    model_type = checkpoint.config.get("model_type")
    if rank == 2 and (leaf == "embedding" or (leaf == "weight" and _TABLE.fullmatch(module))):
        kind, outputs, summed = "embedding", 0, (1,)
    elif leaf == "kernel" and (rank == 2 or _is_flax_conv(checkpoint, name, module)):
        kind, outputs, summed = "dense" if rank == 2 else "conv", rank - 1, tuple(range(rank - 1))
    elif leaf == "weight" and rank == 2 and module in _CONV1D and model_type in _CONV1D_MODELS:
        kind, outputs, summed = "dense", 1, (0,)
    elif leaf == "weight" and rank == 2 and module in _CONV1D and model_type is None:
        raise ValueError(
            f"Whether {name!r} is [inputs, outputs], as in GPT-2, or the reverse depends on the "
            "model. Put its config.json beside the checkpoint."
        )
    elif leaf == "weight" and rank in (2, 4):
        kind, outputs, summed = "dense" if rank == 2 else "conv", 0, (*range(2, rank), 1)
    else:
        return choice.in_float("only the model can tell how its axes are used")
    return choice._replace(kind=kind, outputs=outputs, summed=summed)


def _is_flax_conv(checkpoint: Checkpoint, name: str, module: str) -> bool:
    """A stack of attention projections, as a scan over layers makes, has four axes too."""
    shape, bias = checkpoint.shapes[name], name.removesuffix("kernel") + "bias"
    return (
        len(shape) == 4
        and (shape[0] == shape[1] or 1 in shape[:2])
        and len(checkpoint.shapes.get(bias, ())) <= 1
        and module not in ("query", "key", "value", "out")
    )
