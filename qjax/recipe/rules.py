"""A recipe's rules, and the formats that they give."""

import dataclasses
import fnmatch
from typing import Annotated, Literal, NamedTuple, Self

import pydantic

from qjax.kernels.encoding import can_encode
from qjax.numerics import Spec
from qjax.numerics.formats import BLOCK_FORMATS, FORMATS
from qjax.numerics.spec import RANGE_METHODS, ROUNDINGS
from qjax.recipe.fields import Number, Section, Whole, one_of


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


PRODUCTS = ("dense", "matmul", "conv", "experts", "embedding")
# What else reads activations in an integer model.
OTHER_READERS = ("add", "mul", "pool", "table", "norm", "softmax", "output")
TIED = "tied"  # Lookups in a table that one of the rule's dense layers quantizes.
Kind = Annotated[str, one_of((*PRODUCTS, TIED, *OTHER_READERS))]
_OF_SPEC = {field.name for field in dataclasses.fields(Spec)} - {"block_size"}
_INTEGER_FORMATS = [f"int{bits}" for bits in range(2, 9)]


class Width(NamedTuple):
    """A format of an integer model."""

    bits: int = 8
    learned: bool = False
    narrow: bool = True  # Whether weights leave out the lowest code.
    gptq: bool = False  # Whether weights make up for each other's rounding.


class Format(Section, frozen=True):
    """How a tensor is quantized. The fields past `learned` are those of `qjax.Spec`."""

    format: Annotated[str, one_of([*FORMATS, *BLOCK_FORMATS])] = "int8"
    granularity: Annotated[str, one_of(Literal["tensor", "channel", "block"])] | None = None
    block_size: Whole | None = pydantic.Field(default=None, ge=1)
    learned: bool = False  # Whether step sizes are trained parameters.
    symmetric: bool | None = None
    narrow: bool | None = None
    power_of_two: bool = False
    rounding: Annotated[str, one_of(ROUNDINGS)] = "even"
    range_method: Annotated[str, one_of(RANGE_METHODS)] = "minmax"
    percentile: Number = 99.99

    @property
    def by(self) -> str:
        """The granularity, or the one that the other fields imply."""
        if self.block_size or self.format in BLOCK_FORMATS:
            return "block"
        is_stored = getattr(self, "static", False) or getattr(self, "history", None)
        return self.granularity or ("tensor" if is_stored else "channel")

    @property
    def width(self) -> Width:
        return Width(self.spec().element.bits, self.learned, self.narrow is not False)

    def spec(
        self, axis: int | tuple[int, ...] | None = None, block_size: int | None = None
    ) -> Spec:
        return Spec(axis=axis, block_size=block_size, **self.model_dump(include=_OF_SPEC))

    @pydantic.model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        if self.granularity not in (None, self.by):
            raise ValueError(f"Blocks contradict granularity: {self.granularity}.")
        if self.by == "block" and not self.block_size and self.format not in BLOCK_FORMATS:
            raise ValueError("granularity: block needs a block_size.")
        self.spec(-1, self.block_size)
        return self


class WeightFormat(Format, frozen=True):
    """With the `method` "gptq", the weights make up for each other's rounding errors.

    For XLA, calibration rounds them so once. An integer model does it in every call.
    """

    method: Annotated[str, one_of(("nearest", "gptq"))] = "nearest"

    @property
    def width(self) -> Width:
        return super().width._replace(gptq=self.method == "gptq")

    @pydantic.model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method == "gptq" and self.format in BLOCK_FORMATS:
            raise ValueError(f"{self.format} takes its scales from the data, and cannot be fitted.")
        if self.method == "gptq" and self.range_method != "minmax":
            raise ValueError("gptq searches for its own ranges; drop range_method.")
        return self


class GradientFormat(Format, frozen=True):
    """How the gradient of a layer's output is rounded, for both products of the backward pass."""

    stochastic: bool = False

    @pydantic.model_validator(mode="after")
    def _check_scales(self) -> Self:
        if not can_encode(self.spec()) or self.learned:
            raise ValueError(
                "A gradient is scaled by its largest magnitude alone, so its format must be "
                "signed, symmetric and narrow, with no other range_method, and not nvfp4."
            )
        return self


class ActivationFormat(Format, frozen=True):
    """A `static` range is calibrated and stored. With a `history`, the scale follows the largest
    value of that many earlier calls. Otherwise each call finds its own."""

    static: bool = False
    history: Whole | None = pydantic.Field(default=None, ge=1, le=2**16)

    @pydantic.model_validator(mode="after")
    def _check_static(self) -> Self:
        if self.static and self.format in BLOCK_FORMATS:
            raise ValueError(f"{self.format} takes its scales from the data, and cannot be static.")
        if self.static and self.range_method != "minmax":
            raise ValueError("A static range follows the extremes; drop range_method.")
        plain = self.by == "tensor" and self.range_method == "minmax" and not self.static
        if self.history and not (plain and self.format in ("e4m3", "e5m2")):
            raise ValueError(
                "A history is for e4m3 or e5m2 by tensor, without static or range_method."
            )
        return self


class Rule(Section, frozen=True):
    """Formats for the layers whose path matches a shell-style pattern, or lies under one."""

    match: str = "*"
    ops: Annotated[tuple[Kind, ...], pydantic.BeforeValidator(_listed)] | None = None
    weights: WeightFormat | None = None
    activations: ActivationFormat | None = None
    gradients: GradientFormat | None = None

    @property
    def takes_tied(self) -> bool:
        return TIED in (self.ops or ())

    def matches(self, layer: str, kind: str) -> bool:
        path = layer.partition("#")[0]
        # Below 8 bits only products gain anything, so the other ops must be asked for.
        takes_all = self.activations is not None and self.activations.width.bits >= 8
        takes_kind = (
            (takes_all or kind not in OTHER_READERS) if self.ops is None else kind in self.ops
        )
        return takes_kind and any(
            fnmatch.fnmatchcase(path, self.match + tail) for tail in ("", "/*")
        )

    def beyond_integer_models(self) -> str | None:
        """What an integer-only model cannot do of this rule."""
        if self.takes_tied:
            return "an integer model quantizes every lookup, so it has no op 'tied'"
        if self.gradients:
            return "an integer model trains with float gradients"
        for key in sorted({"weights", "activations"} & self.model_fields_set):
            if (format := getattr(self, key)) is None:
                return f"an integer model cannot leave {key} in float"
            choices = {"format", "learned", *["narrow", "method"] * (key == "weights")}
            if others := format.model_fields_set - choices:
                return f"an integer model has no choice of {key}.{min(others)}"
            wide = ["int16"] * (key == "activations")
            if format.format not in _INTEGER_FORMATS + wide:
                widths = " or ".join(["int2 to int8", *wide])
                return f"an integer model's {key} are {widths}, not {format.format}"
            if format.narrow is False and format.format == "int8":
                return "an integer model's int8 weights are narrow, since LiteRT forbids -128"
            if format.width.gptq and not format.learned:
                return "in an integer model, gptq needs `learned: true`"
            if format.learned and format.format in wide:
                return "an integer model does not learn the step size of int16 activations"
        return None

    def beyond_xla(self) -> str | None:
        """What only an integer model can do of this rule."""
        if any(format and format.learned for format in (self.weights, self.activations)):
            return "only an integer model learns its step sizes"
        if self.gradients and not (self.weights or self.activations):
            return "gradients are rounded only where weights or activations are"
        if self.takes_tied and not ("dense" in (self.ops or ()) and self.weights):
            return "'tied' follows the weights of a dense layer, so it needs both in its rule"
        if self.takes_tied and self.weights and self.weights.method == "gptq":
            return "gptq puts a tied table on its grid anyway; drop 'tied'"
        if others := set(self.ops or ()) - {*PRODUCTS, TIED}:
            return f"only an integer model quantizes the op {min(others)!r}"
        return None
