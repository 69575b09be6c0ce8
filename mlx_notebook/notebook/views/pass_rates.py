"""A sweep's pass rate for each variant, with how far chance alone could move it."""

import math
from html import escape
from typing import Any

from mlx_notebook.chat.sweeps.run import SweepRow
from mlx_notebook.formatting import clip
from mlx_notebook.notebook.views import html

Z_95 = 1.96
MAX_VARIANTS = 24


def wilson_interval(passed: int, total: int) -> tuple[float, float]:
    """95%. Unlike the normal approximation, it stays honest for few rows and near 0 or 1."""
    rate, weight = passed / total, Z_95**2 / total
    middle = (rate + weight / 2) / (1 + weight)
    spread = Z_95 * math.sqrt(rate * (1 - rate) / total + weight / (4 * total)) / (1 + weight)
    return max(middle - spread, 0.0), min(middle + spread, 1.0)


def show_value(value: Any, limit: int) -> str:
    """Never an object's address, which would differ on the next run."""
    if value is None:
        return ""
    text = value.__name__ if hasattr(value, "__qualname__") else str(value)
    return clip(f"<{type(value).__name__}>" if " at 0x" in text and not isinstance(value, str) else text, limit)


def label_of(cells: dict[Any, Any]) -> str:
    return ", ".join(f"{name}={show_value(value, 40)}" for name, value in cells.items())


class PassRates:
    def __init__(self, rows: list[SweepRow]) -> None:
        # By position, as two long prompts may begin alike and so share a label.
        self._labels = {row.inputs.variant_key: label_of(row.inputs.variant) or "all rows" for row in rows}
        self._counts = {key: [0, 0] for key in self._labels}

    def count(self, row: SweepRow) -> None:
        if row.passed is not None:
            counts = self._counts[row.inputs.variant_key]
            counts[0] += row.passed
            counts[1] += 1

    def as_text(self) -> list[str]:
        return [f"{label}: {_figures(passed, total)}" for label, passed, total in self._shown()] + self._remarks()

    def as_html(self) -> str:
        bars = "".join(
            f"<div>{escape(label)}</div>{_bar(passed, total)}<div>{_figures(passed, total)}</div>\n"
            for label, passed, total in self._shown()
        )
        grid = "display:grid;grid-template-columns:auto minmax(80px,260px) auto;justify-content:start"
        remarks = "".join(f'<div style="{html.MUTED};margin-bottom:6px">{text}</div>\n' for text in self._remarks())
        return bars and f'<div style="{grid};gap:4px 12px;align-items:center;margin:6px 0">\n{bars}</div>\n{remarks}'

    def _scored(self) -> list[tuple[str, int, int]]:
        return [(self._labels[key], passed, total) for key, (passed, total) in self._counts.items() if total]

    def _shown(self) -> list[tuple[str, int, int]]:
        return self._scored()[:MAX_VARIANTS]

    def _remarks(self) -> list[str]:
        ranked = sorted(((passed, total) for _, passed, total in self._scored()), key=lambda c: -c[0] / c[1])
        remarks = [f"{len(ranked) - MAX_VARIANTS} more variants are not shown."] if len(ranked) > MAX_VARIANTS else []
        if len(ranked) > 1 and wilson_interval(*ranked[0])[0] <= wilson_interval(*ranked[1])[1]:
            remarks.append("The best two intervals overlap, so the difference may be chance.")
        return remarks


def _figures(passed: int, total: int) -> str:
    low, high = wilson_interval(passed, total)
    return f"{passed / total:.0%} passed ({passed} of {total}; 95% interval {low:.0%} to {high:.0%})"


def _bar(passed: int, total: int) -> str:
    low, high = wilson_interval(passed, total)
    ink = "var(--jp-ui-font-color0,#000)"
    return (
        '<div class="mlxn-bar" aria-hidden="true" style="position:relative;height:14px;'
        'background:var(--jp-layout-color2,#eee)">'
        f'<div style="width:{passed / total:.1%};height:100%;background:{html.TONES["plain"]};opacity:.65"></div>'
        f'<div style="position:absolute;top:3px;bottom:3px;left:{low:.1%};right:{1 - high:.1%};'
        f"border:solid {ink};border-width:0 2px;"
        f'background:linear-gradient({ink},{ink}) center/100% 2px no-repeat"></div></div>'
    )
