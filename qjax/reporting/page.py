"""A report as HTML that needs no script, and nothing from elsewhere."""

import html
import importlib.resources
import itertools
import math
from collections.abc import Sequence

from qjax.reporting import wording
from qjax.reporting.records import BINS_INSIDE, BINS_OUTSIDE, Figures, Findings, Layer, Tensor
from qjax.reporting.wording import Row

_BAR, _HEIGHT = 5, 56  # Of a histogram, in pixels.
_HISTOGRAMS = (
    "Counts are on a log scale. The shaded band is the range, and red bars are clipped values; the"
    " outermost also hold all that lies beyond. Where channels, blocks or calls have ranges of"
    " their own, each value is placed within its own."
)


def fragment(findings: Findings, histograms: bool = False) -> str:
    style = importlib.resources.files(__package__).joinpath("page.css").read_text("utf-8")
    cards = "".join(
        f"<div><dt>{label}</dt><dd>{_escape(value)}</dd></div>"
        for label, value in wording.summary(findings)
    )
    parts = [f"<style>{style}</style>", f"<dl>{cards}</dl>"]
    if findings.layers:
        parts += ["<h2>Quantized ops</h2>", _layer_table(findings, histograms)]
        parts.append(f"<p>{_escape(wording.legend(findings))}</p>")
    for heading, rows in wording.lists(findings).items():
        parts += [f"<h2>{heading}</h2>", _pairs(rows)]
    if histograms and wording.is_measured(findings) and findings.layers:
        sections = "".join(map(_section, itertools.count(), findings.layers))
        parts += ["<h2>Values against their ranges</h2>", f"<p>{_HISTOGRAMS}</p>"]
        parts.append(f'<div class="layers">{sections}</div>')
    # The last two classes keep notebooks from typesetting a name with dollar signs in it.
    body = "\n".join(parts)
    return f'<div class="qjax-report tex2jax_ignore mathjax_ignore">{body}</div>'


def document(findings: Findings) -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Quantization report</title>
<style>body {{ font-family: system-ui, sans-serif; max-width: 1120px; margin: 2em auto;
padding: 0 1em }}</style>
</head>
<body>
<h1>Quantization report</h1>
{fragment(findings, histograms=True)}
</body>
</html>
"""


def _escape(text: str) -> str:
    return html.escape(wording.printable(text))


def _cells(row: Row, tag: str) -> str:
    return "".join(
        f'<{tag} class="{"text" if index < wording.TEXT_COLUMNS else "number"}">{cell}</{tag}>'
        for index, cell in enumerate(row)
    )


def _layer_table(findings: Findings, linked: bool) -> str:
    (header, *rows), worst = wording.layer_table(findings), wording.most_harmful(findings)
    lines = [_cells(header, "th") + '<th class="text">Noise alone</th>' * bool(worst)]
    for index, (layer, row) in enumerate(zip(findings.layers, rows, strict=True)):
        name, *others = map(_escape, row)
        if linked and layer.tensors[0].figures:
            name = f'<a href="#layer-{index}">{name}</a>'
        lines.append(_cells((name, *others), "td") + (_harm(layer, worst) if worst else ""))
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="wide"><table>{body}</table></div>'


def _harm(layer: Layer, worst: Layer) -> str:
    """A bar for the amplitude of the layer's noise in the output, against the largest."""
    own, least = layer.alone_snr_db, worst.alone_snr_db
    if own is None or least is None:
        return "<td></td>"
    length = 1 if own == least else 10 ** ((least - own) / 20)
    return f'<td class="harm"><div style="width:{length:.0%}"></div></td>'


def _pairs(rows: Sequence[Row]) -> str:
    lines = (f"<tr>{_cells(tuple(map(_escape, row)), 'td')}</tr>" for row in rows)
    return f'<table class="pairs">{"".join(lines)}</table>'


def _section(index: int, layer: Layer) -> str:
    plots = "".join(_figure(tensor, tensor.figures) for tensor in layer.tensors if tensor.figures)
    title = f"<h3>{_escape(layer.name)} <small>{layer.kind}</small></h3>"
    return f'<section id="layer-{index}">{title}<div>{plots}</div></section>\n' if plots else ""


def _figure(tensor: Tensor, figures: Figures) -> str:
    left, right = BINS_OUTSIDE * _BAR, (BINS_OUTSIDE + BINS_INSIDE) * _BAR
    top = math.log1p(max(*figures.histogram, 1))
    paths = {"kept": "", "clipped": ""}
    for index, count in enumerate(figures.histogram):
        if count:
            x, height = index * _BAR, (_HEIGHT - 4) * math.log1p(count) / top
            bar = f"M{x} {_HEIGHT}v-{height:.1f}h{_BAR - 0.6}V{_HEIGHT}z"
            paths["kept" if left <= x < right else "clipped"] += bar
    low, high = (f"{end:.3g}" for end in figures.range) if figures.range else ("low", "high")
    return (
        f"<figure><figcaption><b>{tensor.role}</b> {wording.formats([tensor])}<br>"
        f"SNR {wording.ratio(figures.snr_db)}, clipped {_escape(wording.share(figures.clipped))}"
        f'</figcaption><svg viewBox="0 0 {left + right} {_HEIGHT + 18}" role="img" '
        f'aria-label="Histogram of the {tensor.role}">'
        f'<rect x="{left}" width="{right - left}" height="{_HEIGHT}"/>'
        + "".join(f'<path class="{kind}" d="{bars}"/>' for kind, bars in paths.items() if bars)
        + f'<path class="axis" d="M0 {_HEIGHT}H{left + right}M{left} 0V{_HEIGHT + 3}'
        f'M{right} 0V{_HEIGHT + 3}"/><text x="{left}" y="{_HEIGHT + 14}">{low}</text>'
        f'<text x="{right}" y="{_HEIGHT + 14}">{high}</text></svg></figure>'
    )
