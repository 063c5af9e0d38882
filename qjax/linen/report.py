"""`report`, for Flax Linen."""

from collections.abc import Mapping
from typing import Any

from flax import linen as nn

from qjax import reporting
from qjax.linen.verbs import prepare_as_example
from qjax.linen.wrapped import quantizer_state
from qjax.wrapping.arguments import Arguments


def report(
    model: nn.Module,
    variables: Mapping[str, Any],
    batch: Any,
    *,
    method: str | None = None,
    **options: Any,
) -> reporting.Report:
    """As `qjax.report`, for a wrapped Linen model with its `variables`."""
    call = prepare_as_example(model, variables, method, Arguments.of(batch, **options))
    return reporting.of_call(*call, quantizer_state(variables).ranges)
