"""A report as plain text."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from qjax.reporting import wording
from qjax.reporting.records import Findings
from qjax.reporting.wording import Row, printable

WIDTH, _GAP = 100, "  "


def render(findings: Findings) -> str:
    parts = [[*_pairs(wording.summary(findings))]]
    if findings.layers:
        # Reshapes, slices and the like can be half of an integer model's ops.
        shown = tuple(x for x in findings.layers if x.bytes_after or x.tensors[0].figures)
        shown = shown if wording.is_measured(findings) else findings.layers
        legend = wording.legend(findings)
        if moving := len(findings.layers) - len(shown):
            legend += f" Ops that only move codes are not listed: {moving}."
        rows = wording.layer_table(dataclasses.replace(findings, layers=shown))
        parts += [[*_table(rows)], textwrap.wrap(legend, WIDTH)]
    parts += [[heading, *_pairs(rows, _GAP)] for heading, rows in wording.lists(findings).items()]
    return "\n\n".join("\n".join(line.rstrip() for line in part) for part in parts)


def _table(rows: Sequence[Row]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    is_roomy = _widest_name(rows) + sum(width + len(_GAP) for width in widths[1:]) <= WIDTH
    lines = [
        (_GAP if is_roomy else " ").join(
            cell.ljust(width) if index < wording.TEXT_COLUMNS else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            if index
        )
        for row in rows
    ]
    room = min(_widest_name(rows), WIDTH - len(_GAP + lines[0]))
    for index, (row, line) in enumerate(zip(rows, lines, strict=True)):
        yield from _named(printable(row[0]), room, [line])
        if index == 0:
            yield "-" * (room + len(_GAP + line))


def _pairs(rows: Sequence[Row], indent: str = "") -> Iterator[str]:
    room = min(_widest_name(rows) + len(indent), WIDTH // 2)
    for name, text in rows:
        lines = textwrap.wrap(printable(text), WIDTH - room - len(_GAP))
        yield from _named(indent + printable(name), room, lines)


def _widest_name(rows: Sequence[Row]) -> int:
    return max(cell_len(printable(row[0])) for row in rows)


def _named(name: str, room: int, lines: Sequence[str]) -> Iterator[str]:
    """A name that is too long gets a line of its own, so that it can be copied into a rule."""
    if cell_len(name) > room:
        half = WIDTH // 2 - 2  # Converters join names into ones of hundreds of characters.
        yield name if len(name) <= WIDTH else f"{name[:half]}...{name[-half:]}"
        name = ""
    for line in lines:
        yield name + " " * (room - cell_len(name)) + _GAP + line
        name = ""
