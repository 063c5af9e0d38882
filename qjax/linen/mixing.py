"""`mix_precision`, for Flax Linen."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flax import linen as nn

from qjax.linen.verbs import calibrate, prepare_as_example, wrap
from qjax.linen.wrapped import quantizer_state
from qjax.recipe import Recipe, mixing
from qjax.reporting import sensitivity
from qjax.wrapping.arguments import Arguments, each_batch


def mix_precision(
    model: nn.Module,
    variables: Mapping[str, Any],
    recipe: str | os.PathLike[str] | Recipe,
    batches: Iterable[Any],
    *,
    max_bytes: int,
    formats: Sequence[str] | None = None,
    **options: Any,
) -> Recipe:
    """As `qjax.mix_precision`, for a float Linen model in eval mode, with its `variables`."""
    given = list(each_batch(batches))

    def attempt(candidate: Recipe, by_layer: bool) -> mixing.Trial:
        wrapped = wrap(model, candidate, given[0], **options)
        ready = calibrate(wrapped, variables, given, progress=False, **options)
        prepared = [
            prepare_as_example(wrapped, ready, None, Arguments.of(x, **options)) for x in given
        ]
        return sensitivity.measure(prepared, quantizer_state(ready).ranges, by_layer)

    return mixing.mix(Recipe.load(recipe), max_bytes, formats, attempt)
