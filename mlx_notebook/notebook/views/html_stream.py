"""Growing text as HTML deltas, each costing about its own size."""

import os
from collections.abc import Callable
from typing import Any

from mlx_notebook.notebook.views.markdown import render_markdown, settled_length

# An unfinished block of up to this many characters is rendered again for every delta.
SHORT_BLOCK = 1000
# A longer one waits until its deltas have paid for as many characters as it has, which keeps the total linear.
# Until then its new text is appended plain.
CREDIT_PER_DELTA = 200
CREDIT_PER_CHARACTER = 6


class HtmlStream:
    """Renders text as it arrives. js/src/streamed-html.js applies the deltas to the page."""

    def __init__(self, render: Callable[[str], str]) -> None:
        self._render = render
        self._settled: list[str] = []
        self._tail = ""  # the source of the unfinished block
        self._tail_html = ""
        self._rendered = 0  # how much of the tail is in its HTML
        self._credit = 0

    def append(self, text: str, last: bool = False) -> dict[str, Any]:
        self._tail += text
        self._credit += CREDIT_PER_DELTA + CREDIT_PER_CHARACTER * len(text)
        if not last and self._rendered > SHORT_BLOCK and self._credit < len(self._tail):
            return {"plain": text}
        self._credit = 0
        delta: dict[str, Any] = {}
        if self._render is render_markdown and (cut := settled_length(self._tail)):
            delta["settled"] = self._render(self._tail[:cut])
            self._settled.append(delta["settled"])
            self._tail = self._tail[cut:]
        # Rendering drops white space at the end, which the plain text that may come next must still follow.
        source = self._tail if last or len(self._tail) <= SHORT_BLOCK else self._tail.rstrip()
        delta |= {"plain": space} if (space := self._tail[len(source) :]) else {}
        html = self._render(source)
        same = os.path.commonprefix([html, self._tail_html])
        self._tail_html, self._rendered = html, len(source)
        # JavaScript counts UTF-16 units.
        return delta | {"keep": len(same.encode("utf-16-le", "surrogatepass")) // 2, "tail": html[len(same) :]}

    def whole(self) -> dict[str, Any]:
        """Everything so far, for a view that starts empty."""
        unrendered = self._tail[self._rendered :]
        return {"settled": "".join(self._settled), "keep": 0, "tail": self._tail_html, "plain": unrendered}
