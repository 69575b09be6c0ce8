"""Putting a mark on a finished output, in a way that the page can take off again by itself."""

import re
from typing import Any

from mlx_notebook.formatting import inert
from mlx_notebook.notebook.cells.marks import Mark
from mlx_notebook.notebook.views import html

# js/extension/stale-cells.js shows the button, and works it.
_RUN_STALE = (
    f'<button type="button" class="mlxn-run-stale" style="{html.BUTTON};margin:2px 0 4px" hidden="hidden">'
    "Run stale cells</button>\n"
)


def markup_of(mark: Mark) -> dict[str, str]:
    """The mark, with what goes before and after an output's HTML, and after its text."""
    is_stale = mark.kind != "notice"
    classes, fade = ("mlxn-stale", ' style="opacity:.6"') if is_stale else ("mlxn-notice", "")
    note = html.note(mark.text, "stale" if is_stale else "notice")
    note = re.sub(r"`([^`<]+)`", r"<code>\1</code>", note)
    note += _RUN_STALE if mark.kind == "stale" else ""
    return {
        "kind": mark.kind,
        "text": mark.text,
        "before": f'<div class="{classes} {html.NOT_MATHS}">\n{note}<div{fade}>\n',
        "after": "</div></div>",
        "suffix": f"\n[{inert(mark.text)}]",
    }


def marked(bundle: html.Bundle, mark: Mark | None, place: dict[str, Any]) -> html.Bundle:
    """The bundle with its mark, and with `place` in its metadata for the page to report."""
    data, ours = bundle.data, dict(bundle.metadata.get("mlx_notebook", {}))
    if mark:
        markup = markup_of(mark)
        place = {**place, "mark": markup}
        data = {
            "text/plain": data["text/plain"] + markup["suffix"],
            "text/html": markup["before"] + data["text/html"] + markup["after"],
        }
    ours |= {"place": place} if place else {}
    return html.Bundle(data, {**bundle.metadata, "mlx_notebook": ours} if ours else bundle.metadata)
