"""`report`, for Flax NNX, for plain functions and for converted models."""

from typing import Any

from flax import nnx

from qjax import reporting
from qjax.integer.model import IntegerModel
from qjax.nnx.verbs import eval_twin, prepare_as_example
from qjax.nnx.wrapped import quantizer_of
from qjax.wrapping.arguments import Arguments
from qjax.wrapping.functions import Transformed


def report(
    model: nnx.Module | Transformed | IntegerModel,
    batch: Any = None,
    *,
    method: str | None = None,
    **options: Any,
) -> reporting.Report:
    """What is quantized, what is not and why, the size, and the error by layer on one batch.

    The model runs in eval mode, and none of its state changes.

    Args:
      model: from `wrap`; from `transform`, with `params=` and any `state=`; or from `convert` or
        `load`, with no batch, for its ops, its size and what each format does not guarantee.
      batch: an input, a tuple of inputs, or `qjax.Arguments`.
      method: the one to call, by default that of the example.
      options: keyword arguments for the call. By default, the example's plain ones.
    """
    if isinstance(model, IntegerModel):
        if batch is not None or method or options:
            raise TypeError(
                "An integer model has no float twin to compare with, so its report takes no batch "
                "or options. For the error by layer, pass the wrapped model."
            )
        return reporting.of_integer_model(model)
    if isinstance(model, Transformed):
        return _of_function(model, batch, method, **options)
    if not isinstance(model, nnx.Module):
        raise TypeError(
            "report takes what qjax.wrap, transform, convert or load returned; got "
            f"{type(model).__name__}. For Linen use qjax.linen.report."
        )
    ranges = quantizer_of(model).read().ranges
    call = prepare_as_example(eval_twin(model), method, _arguments(batch, options))
    return reporting.of_call(*call, ranges)


def _of_function(
    model: Transformed, batch: Any, method: str | None, /, **options: Any
) -> reporting.Report:
    if "params" not in options or method:
        raise TypeError("The report on a transformed function takes params=, and no method.")
    params, state = options.pop("params"), options.pop("state", None)
    arguments = _arguments(batch, options)
    if model.example:
        arguments = model.example.signature.completing(arguments)
    return reporting.of_call(*model.prepare(params, arguments), state.ranges if state else {})


def _arguments(batch: Any, options: dict[str, Any]) -> Arguments:
    if batch is None:
        raise TypeError("report needs a batch to measure a wrapped model on: report(model, batch).")
    return Arguments.of(batch, **options)
