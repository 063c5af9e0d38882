"""What quantization did to a model: coverage, size and error."""

import dataclasses
import math
import os
import pathlib
from typing import Any

from rich.text import Text

from qjax.files import write_atomically
from qjax.integer.model import IntegerModel
from qjax.numerics.checks import check_choice
from qjax.reporting import integer, page, text
from qjax.reporting.gating import Gated
from qjax.reporting.measuring import measure
from qjax.reporting.records import Figures, Findings, FloatOp, Layer, Tensor
from qjax.wrapping.engines import Ranges
from qjax.wrapping.subject import Call

__all__ = ["Figures", "FloatOp", "Layer", "Report", "Tensor"]

_ONE_BATCH = "report takes one batch, not a list of them as calibrate does: pass batches[0]."


class Report(Findings):
    """What `qjax.report` returns. Print it, show it in a notebook, save it, or read its fields."""

    def layer(self, name: str) -> Layer:
        layers = {layer.name: layer for layer in self.layers}
        check_choice("quantized layer", name, layers)
        return layers[name]

    def to_dict(self) -> dict[str, Any]:
        """The fields in the types of JSON, which has no infinities: those are "inf" and "-inf"."""
        fields = dataclasses.asdict(self)
        for own, layer in zip(fields["layers"], self.layers, strict=True):
            own |= {"clipped": layer.clipped, "non_finite": layer.non_finite}
        return _for_json(fields)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained HTML page, with histograms, whole or not at all."""
        path = pathlib.Path(path)
        if path.suffix.lower() not in (".html", ".htm"):
            raise ValueError(
                f"A report is saved as a .html page; got {path.name!r}. For data, use to_dict()."
            )
        write_atomically({path: page.document(self).encode()})

    def __repr__(self) -> str:
        return text.render(self)

    def __rich__(self) -> Text:
        return Text(repr(self))

    def _repr_html_(self) -> str:
        return page.fragment(self)


def of_call(call: Call, state: list[Any], inputs: list[Any], stored: Ranges) -> Report:
    """The report on one call of a wrapped model, whose static ranges are `stored`."""
    if inputs and not any(x.size for x in inputs):
        raise ValueError("report got an empty batch, on which nothing can be measured.")
    may_be_batches, example = call.signature.starts_with_list(), call.example
    if may_be_batches and example and example.method == call.method:
        if not example.signature.starts_with_list():
            raise TypeError(_ONE_BATCH)
        may_be_batches = False
    try:
        model = Gated(call, state, inputs, stored)
    except Exception as error:
        if may_be_batches:  # With no example to go by, the model may well take a list.
            error.add_note(_ONE_BATCH)
        raise
    return Report(**vars(measure(model, state, inputs)))


def of_integer_model(model: IntegerModel) -> Report:
    return Report(**vars(integer.describe(model)))


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return [*map(_for_json, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
