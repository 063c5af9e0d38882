"""Tables and messages, in which names from a file stay text."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from qjax import files
from qjax.integer.model import IntegerModel
from qjax.reporting.wording import printable


def print_inexact(model: IntegerModel, suffix: str) -> None:
    if bounds := files.inexact(model, suffix):
        print(f"In {suffix}, the bits of these ops are not guaranteed:")
        print_table(("Op", "Can differ by"), bounds.items())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(as_text(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def as_text(value: object) -> str:
    return "\n".join(map(printable, str(value).split("\n")))
