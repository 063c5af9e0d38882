"""Quantizing a float checkpoint tensor by tensor, with no model."""

import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from qjax.files import packed
from qjax.files.checkpoints import compressed_tensors
from qjax.files.checkpoints.choice import Choice, check_needs_no_data, choose
from qjax.files.checkpoints.source import Checkpoint
from qjax.kernels.weights import layouts
from qjax.numerics import quantize
from qjax.recipe import Recipe
from qjax.serving import views
from qjax.serving.weight import PackedWeight, form_of

Track = Callable[[Sequence[Choice]], Iterable[Choice]]


def quantize_checkpoint(
    source: str, destination: pathlib.Path, recipe: Recipe, for_pytorch: bool, track: Track
) -> list[Choice]:
    """Writes qjax's own file, or a folder in the compressed-tensors layout. Says what it chose."""
    if for_pytorch == (destination.suffix.lower() == ".safetensors"):
        raise ValueError(
            f"Cannot write {destination}: the layout qjax is a .safetensors file, and the layout "
            "compressed-tensors is a folder."
        )
    check_needs_no_data(recipe)  # Before a download.
    checkpoint = Checkpoint(source)
    if destination.exists() and any(map(destination.samefile, checkpoint.paths)):
        raise ValueError(f"{destination} is the source itself. Choose another name.")
    if destination.is_file() and not packed.holds_packed_weights(destination):
        raise FileExistsError(f"{destination} exists and holds other weights. Choose another name.")
    choices = choose(checkpoint, recipe)
    if for_pytorch:
        choices = compressed_tensors.fitted(checkpoint, choices)
    if not any(choice.weights for choice in choices):
        raise ValueError(f"The recipe quantizes nothing in {source}.")
    if for_pytorch:
        compressed_tensors.write(checkpoint, choices, destination, track(choices))
    else:
        packed.write(destination, recipe, _values(checkpoint, track(choices)), {})
    return choices


def _values(checkpoint: Checkpoint, choices: Iterable[Choice]) -> Iterator[tuple[str, Any]]:
    for choice in choices:
        if not choice.weights:
            yield choice.name, checkpoint.read(choice.name)
            continue
        x, summed = checkpoint.read_finite(choice.name), choice.summed
        m = layouts.compact(quantize(x, choice.spec()), (), summed)
        walks = views.whole(x.shape)
        axes = (views.joined(walks[axis] for axis in summed), walks[choice.outputs])
        form = form_of(axes, choice.weights, x.shape[summed[-1]], (), choice.activations)
        yield choice.name, PackedWeight((m,), None, (form,), choice.path, x.shape, x.dtype)
