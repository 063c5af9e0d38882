"""The command that quantizes a checkpoint."""

import collections
import enum
import math
import pathlib
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from rich import filesize
from rich.console import Console
from rich.progress import track

from qjax.cli.printing import print_table
from qjax.files.checkpoints import quantize_checkpoint
from qjax.files.checkpoints.choice import Choice
from qjax.files.checkpoints.source import WEIGHTS
from qjax.recipe import Recipe


class Layout(enum.StrEnum):
    QJAX = "qjax"
    COMPRESSED_TENSORS = "compressed-tensors"


def quantize(
    source: Annotated[str, typer.Argument(help="A .safetensors file, a folder or a Hub name.")],
    destination: Annotated[pathlib.Path, typer.Argument(help="A file or folder: see --layout.")],
    recipe: Annotated[str, typer.Option(help="A preset or a YAML file.")] = "w4",
    layout: Annotated[
        Layout,
        typer.Option(
            case_sensitive=False,
            help="A .safetensors file for qjax.load, or a folder for Transformers and vLLM.",
        ),
    ] = Layout.QJAX,
) -> None:
    """Quantize the weights of a float checkpoint, one tensor at a time."""
    for_pytorch = layout is Layout.COMPRESSED_TENSORS
    choices = quantize_checkpoint(source, destination, Recipe.load(recipe), for_pytorch, _shown)
    groups = collections.defaultdict(list)
    for choice in choices:
        groups[choice.outcome()].append(choice)
    rows = [
        (how, len(own), f"{sum(math.prod(c.shape) for c in own):,}", own[0].name)
        for how, own in groups.items()
    ]
    print_table(("Stored", "Tensors", "Elements", "Such as"), rows)
    written = destination / WEIGHTS if for_pytorch else destination
    print(f"Wrote {destination}: {filesize.decimal(written.stat().st_size)}.")


def _shown(choices: Sequence[Choice]) -> Iterator[Choice]:
    if (console := Console(stderr=True)).is_terminal:
        yield from track(choices, "Quantizing", console=console, transient=True)
        return
    for done, choice in enumerate(choices, 1):  # In a log, a line for each tenth.
        yield choice
        if done * 10 // len(choices) > (done - 1) * 10 // len(choices):
            print(f"Quantizing: {done} of {len(choices)} tensors", file=sys.stderr)
