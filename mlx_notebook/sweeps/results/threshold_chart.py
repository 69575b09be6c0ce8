"""A small chart of the pass rate against the share of rows that are accepted."""

import base64
from html import escape
from typing import NamedTuple

from mlx_notebook.formatting import inert
from mlx_notebook.sweeps.results import figures

MAX_CHARTS = 6
WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 440, 240, 56, 44, 400, 200


class Point(NamedTuple):
    threshold: float
    coverage: float
    pass_rate: float
    pass_rate_low: float
    pass_rate_high: float
    rows: int


def chart_html(name: str, curve: list[Point]) -> str:
    """It is an image, since an untrusted notebook drops inline SVG. Its grey reads on light and dark themes."""
    if not curve:
        return ""
    line = _line([(point.coverage, point.pass_rate) for point in curve])
    band = [(point.coverage, point.pass_rate_low) for point in curve]
    band += [(point.coverage, point.pass_rate_high) for point in reversed(curve)]
    parts = [_text(LEFT, 12, name, "start"), _text((LEFT + RIGHT) / 2, HEIGHT - 8, "rows accepted, surest first")]
    parts += [f'<g transform="translate(12 {(TOP + BOTTOM) / 2}) rotate(-90)">{_text(0, 0, "passed")}</g>']
    parts += [_text(0, TOP - 8, "confidence", "start")]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts += [f'<polyline points="{_line([(0, share), (1, share)])}" stroke="#888" stroke-opacity=".25"/>']
        parts += [_text(LEFT - 5, _y(share) + 4, f"{share:.0%}", "end"), _text(_x(share), BOTTOM + 15, f"{share:.0%}")]
    for point in {min(curve, key=lambda point: abs(point.coverage - share)) for share in (0.25, 0.5, 0.75, 1)}:
        parts += [_text(_x(point.coverage), TOP - 8, f"≥{figures.confidence(point.threshold)}")]
        parts += [f'<circle cx="{_x(point.coverage):.1f}" cy="{_y(point.pass_rate):.1f}" r="3" fill="#2196f3"/>']
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
        f'font-size="11" fill="#808080">{"".join(sorted(parts))}'
        f'<polygon points="{_line(band)}" fill="#2196f3" fill-opacity=".18"/>'
        f'<polyline points="{line}" fill="none" stroke="#2196f3" stroke-width="2"/></svg>'
    )
    words = escape(f"{inert(name)}: the pass rate and its 95% interval, against the share of rows accepted")
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img src="{source}" alt="{words}" title="{words}" style="max-width:100%">'


def _x(share: float) -> float:
    return LEFT + share * (RIGHT - LEFT)


def _y(share: float) -> float:
    return BOTTOM - share * (BOTTOM - TOP)


def _line(points: list[tuple[float, float]]) -> str:
    return " ".join(f"{_x(x):.1f},{_y(y):.1f}" for x, y in points)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(inert(text))}</text>'
