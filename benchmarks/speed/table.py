"""Results as rows of a Markdown table. A figure in which a peer beats qjax is bold."""

from collections.abc import Callable, Mapping

from benchmarks.speed.measuring import Result

_NOISE = 1.05
COLUMNS = ("Feature", "Input", "Jitted", "Eager", "Memory", "Compiling")


def header(*columns: str) -> str:
    return f"\n{row(*columns)}\n|{'---|' * len(columns)}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def seconds(value: float) -> str:
    return _in_units(value, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def size(value: float) -> str:
    return _in_units(value, {"GB": 1e9, "MB": 1e6, "kB": 1e3})


def cell(results: Mapping[str, Result], field: str, show: Callable[[float], str]) -> str:
    """Float's figure, then qjax's and each peer's as multiples of it."""
    values = {name: value for name, r in results.items() if (value := getattr(r, field))}
    base, ours = values.pop("float", None), values.pop("qjax", None)
    if ours is None:
        return ""

    def text(value: float) -> str:
        return show(value) if base is None else _rounded(value / base)

    loses = any(ours > _NOISE * theirs for theirs in values.values())
    parts = [f"**{text(ours)}**" if loses else text(ours)]
    parts += [f"{name} {text(value)}" for name, value in values.items()]
    return ("" if base is None else f"{show(base)}: ") + ", ".join(parts)


def _in_units(value: float, units: Mapping[str, float]) -> str:
    name = next((name for name, unit in units.items() if value >= unit), [*units][-1])
    return f"{_rounded(value / units[name], 1)} {name}"


def _rounded(value: float, decimals: int = 2) -> str:
    return f"{value:.{0 if value >= 10 else 1 if value >= 2 else decimals}f}"
