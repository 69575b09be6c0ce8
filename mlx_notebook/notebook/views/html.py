"""The pieces that every output is made of.

Most styles are inline, because an untrusted notebook loses <style>. Their colours are JupyterLab's theme
variables, each with a fallback for other viewers.
"""

import functools
import itertools
import re
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files
from typing import Any

from mlx_notebook.formatting import encodable, inert
from mlx_notebook.notebook.views.direction import lean

MUTED = "color:var(--jp-ui-font-color2,#616161);font-size:12px"
BORDER = "var(--jp-border-color2,#e0e0e0)"
TONES = {
    "plain": "var(--jp-brand-color1,#1976d2)",
    "good": "var(--jp-success-color1,#388e3c)",
    "cut": "var(--jp-warn-color1,#f57c00)",
    "stopped": "var(--jp-ui-font-color2,#616161)",
    "failed": "var(--jp-error-color1,#d32f2f)",
    "stale": "var(--jp-warn-color1,#f57c00)",
    "notice": "var(--jp-warn-color1,#f57c00)",
}
NOT_MATHS = "mathjax_ignore tex2jax_ignore"  # These classes keep MathJax 3 and 2 from reading prices as maths.
RIGHT_TO_LEFT = ' dir="rtl" style="text-align:right"'
# An untrusted notebook loses any style that names a theme variable, so these colours suit both themes as they are.
BUTTON = (
    "margin-left:4px;font-size:11px;cursor:pointer;color:inherit;background:transparent;"
    "border:1px solid rgba(128,128,128,0.5);border-radius:3px"
)
ICONS = {"cut": "✂", "stopped": "■", "failed": "✖", "stale": "↻", "notice": "⚠"}


@dataclass(frozen=True)
class Bundle:
    """A saved output. nbval compares its text/plain, so that depends on nothing but the request and the reply."""

    data: dict[str, str]
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.data.update(encodable(self.data))
        self.metadata.update(encodable(self.metadata))


def bundle(text: str, html: str, **metadata: Any) -> Bundle:
    """Make an output whose `text` holds all of its content, because nbval compares nothing else.

    `output_comparison` describes the metadata.
    """
    return Bundle({"text/plain": inert(text), "text/html": html}, {"mlx_notebook": metadata})


@functools.cache
def static(name: str) -> str:
    """A script or a style sheet that was built from js/src."""
    return (files("mlx_notebook") / "static" / name).read_text(encoding="utf-8").strip()


def frame(heading: str, body: str, tone: str = "plain") -> str:
    line = "dashed" if tone == "stopped" else "solid"
    return (
        f'<div class="mlxn mlxn-{tone} {NOT_MATHS}" '
        f'style="border-left:3px {line} gray;border-left-color:{TONES[tone]};padding:2px 0 2px 12px;'
        'overflow-wrap:anywhere">\n'
        f"<style>{static('output.css')}</style>"
        f'<div class="mlxn-heading" style="{MUTED};margin-bottom:4px">{escape(heading)}</div>\n{body}</div>'
    )


def note(text: str, tone: str) -> str:
    if not text:
        return ""
    icon = f'<span aria-hidden="true" style="color:{TONES[tone]}">{ICONS[tone]}</span> ' if tone in ICONS else ""
    return f'<div class="mlxn-note" style="font-size:13px;white-space:pre-wrap">{icon}{escape(text)}</div>\n'


def plain(text: str) -> str:
    """Text as it is, with each line running in its own direction."""
    runs = itertools.groupby(re.findall(r".*\n|.+", text), key=lambda line: lean(line) > 0)
    blocks = (f"<div{RIGHT_TO_LEFT if rtl else ''}>{escape(''.join(lines), quote=False)}</div>" for rtl, lines in runs)
    return f'<div style="white-space:pre-wrap;margin-bottom:.5em">{"".join(blocks)}</div>\n'


def panel(summary: str, body: str, name: str) -> str:
    return (
        f'<details class="mlxn-{name}" style="margin-bottom:6px">'
        f'<summary style="{MUTED};cursor:pointer">{escape(summary)}</summary>{body}</details>\n'
    )
