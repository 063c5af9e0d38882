"""The table of supported ops. `python -m qjax.files.support` prints docs/supported-ops.md."""

import itertools
from collections.abc import Iterable

from qjax.files import WRITABLE, format_module
from qjax.files.ethos_u.constraints import CONSTRAINTS, SUFFIXES, TARGETS
from qjax.integer import ops

_INTRODUCTION = """\
# Supported ops

<!-- Generated: python -m qjax.files.support > docs/supported-ops.md -->

The ops of an integer-only model, in each format and on each NPU. A number points to a constraint
below the table. An NPU also has the constraints of the format; see
[TOSA and Ethos-U](tosa-and-ethos-u.md).
"""


def constraints(op: type[ops.Op], suffix: str, target: str | None = None) -> list[str] | None:
    """What a format, or an NPU that is given that format, needs of an op. None if it lacks it."""
    needs = format_module(suffix).SUPPORT.get(op)
    if needs is None:
        return None
    if target is None:
        return [needs] if needs else []
    found = [c for c in CONSTRAINTS if c.applies(op, target, suffix)]
    return [c.needs for c in found] if all(c.holds for c in found) else None


def markdown() -> str:
    columns = [*((suffix, None) for suffix in WRITABLE), *itertools.product(SUFFIXES, TARGETS)]
    numbers: dict[str, int] = {}

    def cell(needs: list[str] | None) -> str:
        notes = sorted(numbers.setdefault(need, len(numbers) + 1) for need in needs or ())
        return "no" if needs is None else f"yes ({', '.join(map(str, notes))})" if notes else "yes"

    header = ["op", *(f"`{suffix}`" + (f" on {npu}" if npu else "") for suffix, npu in columns)]
    rows = [
        [f"`{name}`", *(cell(constraints(op, *column)) for column in columns)]
        for name, op in sorted(ops.BY_NAME.items())
    ]
    table = map(_row, [header, ["---"] * len(header), *rows])
    notes = (f"{number}. {need[0].upper()}{need[1:]}." for need, number in numbers.items())
    return "\n".join([_INTRODUCTION, *table, "", *notes, ""])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(markdown(), end="")
