"""Draws runs as one plain SVG: each one's latencies by percentile, and its throughput."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import cycle

from pd_operator.bench.summary import Latencies, Summary

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's palette, which people with colour blindness can tell apart."""
_WIDTH, _HEIGHT, _GAP, _TOP = 260, 200, 70, 70
_LEGEND_ROW = 18


def plot(title: str, runs: Mapping[str, Summary]) -> str:
    colours = dict(zip(runs, cycle(_COLOURS)))
    first = [(colours[label], run.first_token) for label, run in runs.items()]
    inter = [(colours[label], run.inter_token) for label, run in runs.items()]
    panels = [
        _curves("Time to first token, ms", first),
        _curves("Inter-token latency, ms", inter),
        _bars("Output tokens a second", [(colours[k], run.token_rate) for k, run in runs.items()]),
    ]
    legend_top = _TOP + _HEIGHT + 50
    width, height = 3 * (_WIDTH + _GAP) + 30, legend_top + _LEGEND_ROW * len(runs) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_GAP}" y="26" font-size="15" font-weight="bold">{escape(title)}</text>',
    ]
    for index, panel in enumerate(panels):
        left = _GAP + index * (_WIDTH + _GAP)
        parts += [f'<g transform="translate({left} {_TOP})">', *panel, "</g>"]
    for index, (label, colour) in enumerate(colours.items()):
        y = legend_top + index * _LEGEND_ROW
        parts.append(f'<rect x="{_GAP}" y="{y}" width="12" height="12" fill="{colour}"/>')
        parts.append(_text(_GAP + 18, y + 10, label, "start"))
    return "\n".join([*parts, "</svg>\n"])


def _curves(title: str, series: Sequence[tuple[str, Latencies]]) -> Iterator[str]:
    drawn = [(colour, latencies) for colour, latencies in series if latencies]
    top = _round_up(max((1000 * latencies.percentile(99) for _, latencies in drawn), default=0))
    yield from _axes(title, top)
    for percent in 0, 25, 50, 75, 99:
        yield _text(_WIDTH * percent / 99, _HEIGHT + 18, f"p{percent}", "middle")
    for colour, latencies in drawn:
        points = " ".join(
            f"{_WIDTH * percent / 99:.1f},{_y(1000 * latencies.percentile(percent), top):.1f}"
            for percent in range(100)
        )
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'


def _bars(title: str, series: Sequence[tuple[str, float]]) -> Iterator[str]:
    top = _round_up(max(value for _, value in series))
    yield from _axes(title, top)
    pitch = _WIDTH / len(series)
    for index, (colour, value) in enumerate(series):
        y = _y(value, top)
        yield (
            f'<rect x="{(index + 0.2) * pitch:.1f}" y="{y:.1f}" width="{0.6 * pitch:.1f}" '
            f'height="{_HEIGHT - y:.1f}" fill="{colour}"/>'
        )
        yield _text((index + 0.5) * pitch, _HEIGHT + 18, f"{value:,.0f}", "middle")


def _axes(title: str, top: float) -> Iterator[str]:
    yield f'<text y="-14" font-weight="bold">{title}</text>'
    for step in range(6):
        value = top * step / 5
        yield f'<path d="M0 {_y(value, top):.1f}h{_WIDTH}" stroke="#ddd"/>'
        yield _text(-6, _y(value, top) + 4, f"{value:,g}", "end")


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _y(value: float, top: float) -> float:
    return _HEIGHT * (1 - value / top)


def _round_up(value: float) -> float:
    """Rounds up to a number that divides into five round steps of an axis."""
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 1.5, 2, 2.5, 5, 7.5, 10) if step * unit >= value)
