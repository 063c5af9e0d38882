"""A report's figures in words, for the table and the page alike."""

import math
from collections.abc import Iterable

from qjax.reporting.records import Findings, Layer, Tensor

Row = tuple[str, ...]
TEXT_COLUMNS = 4  # The others hold numbers.
_COLUMNS = ("Layer", "Op", "Weights", "Activ.", "Before", "After", "SNR", "Clipped", "Alone")
_WITHOUT_BATCH = (0, 1, 2, 3, 5)


def printable(text: str) -> str:
    """Names come from users and from files, and may hold a terminal's control codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: int | None) -> str:
    if not count:
        return "-"
    power = min((len(str(round(count, 3 - len(str(count))))) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def ratio(decibels: float | None) -> str:
    return "-" if decibels is None else "exact" if decibels == math.inf else f"{decibels:.1f}"


def share(part: float | None) -> str:
    if not part:
        return "-" if part is None else "0"
    return "<0.01%" if part < 1e-4 else f"{part:.2%}"


def formats(tensors: Iterable[Tensor]) -> str:
    def one(tensor: Tensor) -> str:
        by = {"tensor": "", "channel": "/ch", "block": f"/{tensor.block_size}"}
        return tensor.format + by[tensor.granularity] + "*" * tensor.static

    return ", ".join(dict.fromkeys(map(one, tensors)))


def is_measured(findings: Findings) -> bool:
    return findings.non_finite_outputs is not None


def most_harmful(findings: Findings) -> Layer | None:
    effects = [(x.alone_snr_db, x) for x in findings.layers if x.alone_snr_db is not None]
    decibels, layer = min(effects, key=lambda effect: effect[0], default=(math.inf, None))
    return layer if decibels < math.inf else None


def summary(findings: Findings) -> list[Row]:
    """Pairs of a label and its value."""
    before, after = findings.bytes_before, findings.bytes_after
    rows: list[Row] = [
        ("Ops", f"{len(findings.layers)} quantized, {len(findings.float_ops)} left in float")
    ]
    if before and after:
        rows.append(("Size", f"{size(before)} to {size(after)} ({after / before:.1%})"))
    else:
        rows.append(("Size", size(after)))
    if gradients := [layer.gradients for layer in findings.layers if layer.gradients]:
        rows.append(("Gradients", f"{formats(gradients)} in {len(gradients)} of the ops"))
    if is_measured(findings):
        rows.append(("Output SNR", with_unit(findings.output_snr_db)))
    if worst := most_harmful(findings):
        rows.append(("Most harmful", f"{worst.name} ({with_unit(worst.alone_snr_db)} alone)"))
    return rows


def with_unit(decibels: float | None) -> str:
    if decibels is None:
        return "not measured: no finite, non-zero floats"
    return ratio(decibels) + " dB" * (decibels < math.inf)


def layer_table(findings: Findings) -> list[Row]:
    """The header, then a row for each layer."""

    def row(layer: Layer) -> Row:
        weights = formats(tensor for tensor in layer.tensors if tensor.role == "weights")
        activations = formats(tensor for tensor in layer.tensors if tensor.role != "weights")
        return (
            layer.name,
            layer.kind,
            weights or "-",
            activations or "-",
            size(layer.bytes_before),
            size(layer.bytes_after),
            ratio(layer.snr_db),
            share(layer.clipped),
            ratio(layer.alone_snr_db),
        )

    rows = [_COLUMNS, *map(row, findings.layers)]
    return rows if is_measured(findings) else [tuple(r[i] for i in _WITHOUT_BATCH) for r in rows]


def legend(findings: Findings) -> str:
    text = "/ch: a scale for each channel or row. /32: for each block of 32. *: a static range."
    if is_measured(findings):
        text += (
            " SNR: of the layer's result, in dB. Alone: of the model's output, when only this"
            " layer is quantized. Lower is worse."
        )
    return text


def lists(findings: Findings) -> dict[str, list[Row]]:
    """By heading, pairs of a name and what there is to say of it. No list is empty."""
    non_finite: list[Row] = [
        (layer.name, f"{tensor.figures.non_finite:,} in its {tensor.role}")
        for layer in findings.layers
        for tensor in layer.tensors
        if tensor.figures and tensor.figures.non_finite
    ]
    if findings.non_finite_outputs:
        non_finite.append(("the model", f"{findings.non_finite_outputs:,} in its output"))
    found: dict[str, list[Row]] = {
        "NaN and infinite values": non_finite,
        "Left in float": [(op.name, f"{op.kind}: {op.reason}") for op in findings.float_ops],
        "The same bits on every runtime": [
            (suffix, "all ops") for suffix, nodes in findings.inexact.items() if not nodes
        ],
    }
    for suffix, nodes in findings.inexact.items():
        found[f"Not guaranteed in {suffix}"] = [*nodes.items()]
    return {heading: rows for heading, rows in found.items() if rows}
