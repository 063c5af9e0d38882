"""`mix_precision`, for Flax NNX."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from flax import nnx

from qjax.nnx.verbs import calibrate, eval_twin, prepare_as_example, wrap
from qjax.nnx.wrapped import quantizer_of
from qjax.recipe import Recipe, mixing
from qjax.reporting import sensitivity
from qjax.wrapping.arguments import Arguments, each_batch


def mix_precision(
    model: nnx.Module,
    recipe: str | os.PathLike[str] | Recipe,
    batches: Iterable[Any],
    *,
    max_bytes: int,
    formats: Sequence[str] | None = None,
    **options: Any,
) -> Recipe:
    """`recipe`, with each layer's weights in the format that suits the whole model best.

    Best is the least squared error of the output on `batches`. The model is untouched.

    Args:
      model: the float model.
      recipe: it keeps all but its weights' formats. What it leaves in float stays so.
      batches: as for `calibrate`. They are held in memory.
      max_bytes: the most that `report` may give as the `bytes_after` of the result.
      formats: the choices, each of which takes a compilation. By default int2 to int6 and int8,
        or for XLA int2, int4 and int8.
      options: keyword arguments for the model, with the values that they have in eval mode.
    """
    given = list(each_batch(batches))

    def attempt(candidate: Recipe, by_layer: bool) -> mixing.Trial:
        wrapped = wrap(model, candidate, given[0], **options)
        if quantizer_of(wrapped).read().ranges:
            calibrate(wrapped, given, progress=False, **options)
        twin = eval_twin(wrapped)
        prepared = [prepare_as_example(twin, None, Arguments.of(x, **options)) for x in given]
        return sensitivity.measure(prepared, quantizer_of(wrapped).read().ranges, by_layer)

    return mixing.mix(Recipe.load(recipe), max_bytes, formats, attempt)
