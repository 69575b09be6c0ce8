"""Growing text as HTML deltas, each costing about its own size."""

import os
from collections.abc import Callable
from typing import Any

from mlx_notebook.notebook.views.markdown import render_markdown, settled_length

# A long unfinished block is rendered again only when it has grown by this share, which keeps the
# total linear. Between renders its new text is appended plain.
SHORT_BLOCK = 1000
REGROWTH = 1 / 8


class HtmlStream:
    """js/src/streamed-html.js applies what this makes."""

    def __init__(self, render: Callable[[str], str]) -> None:
        self._render = render
        self._settled: list[str] = []
        self._tail = ""  # the source of the unfinished block
        self._tail_html = ""
        self._rendered = 0  # how much of the tail is in its HTML

    def append(self, text: str, last: bool = False) -> dict[str, Any]:
        self._tail += text
        if not last and self._rendered > SHORT_BLOCK and len(self._tail) < self._rendered * (1 + REGROWTH):
            return {"plain": text}
        delta: dict[str, Any] = {}
        if self._render is render_markdown and (cut := settled_length(self._tail)):
            delta["settled"] = self._render(self._tail[:cut])
            self._settled.append(delta["settled"])
            self._tail = self._tail[cut:]
        html = self._render(self._tail)
        same = os.path.commonprefix([html, self._tail_html])
        self._tail_html, self._rendered = html, len(self._tail)
        # JavaScript counts UTF-16 units.
        return delta | {"keep": len(same.encode("utf-16-le")) // 2, "tail": html[len(same) :]}

    def whole(self) -> dict[str, Any]:
        """Everything so far, for a view that starts empty."""
        unrendered = self._tail[self._rendered :]
        return {"settled": "".join(self._settled), "keep": 0, "tail": self._tail_html, "plain": unrendered}
