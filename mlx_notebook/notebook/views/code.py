"""Code blocks, highlighted in the notebook's own colours."""

import functools
import itertools
from collections.abc import Iterable
from html import escape
from typing import Any

from pygments.token import Token

from mlx_notebook.notebook.views.html import BUTTON, static
from mlx_notebook.notebook.views.lexing import Lexeme, lex

# A long block is cut into boxes, which a browser need not lay out or paint again as the block grows.
BOX_LINES = 50
COLOURS = (
    (Token.Comment, "comment", "#408080"),
    (Token.Keyword, "keyword", "#008000"),
    (Token.Operator.Word, "keyword", "#008000"),
    (Token.Literal.String, "string", "#ba2121"),
    (Token.Literal.Number, "number", "#080"),
    (Token.Name.Function, "def", "#00f"),
    (Token.Name.Class, "def", "#00f"),
    (Token.Name.Builtin, "builtin", "#008000"),
    (Token.Name.Tag, "property", "#05a"),
)


def render_code(code: str, language: str) -> str:
    """Both buttons start hidden, and whatever can make one work shows it.

    For Copy that is output.css, if the inline handler survived. For both it is js/extension/code-buttons.js.
    """
    *full, last = map(_highlight, _boxes(lex(code, language)))
    inside = "".join(f'<span class="mlxn-code-box">{box}</span>' for box in full) + last
    return (
        '<div class="mlxn-code" dir="ltr" style="margin-bottom:1em;padding:4px;border-radius:4px;text-align:left;'
        'background:rgba(128,128,128,0.1)"><div style="float:right;line-height:1">'
        f'<button type="button" class="mlxn-insert" aria-label="Insert code as a cell below" style="{BUTTON}" '
        'hidden="hidden">Insert below</button>'
        f'<button type="button" class="mlxn-copy" aria-label="Copy code" style="{BUTTON}" hidden="hidden" '
        f'onclick="{escape(static("copy-handler.js"))}">Copy</button></div>'
        '<pre style="margin:0;padding:4px 6px;word-break:normal;background:transparent">'
        f'<code style="background:transparent;padding:0">{inside}</code></pre></div>\n'
    )


def _boxes(tokens: Iterable[Lexeme]) -> list[list[Lexeme]]:
    boxes: list[list[Lexeme]] = [[]]
    lines = 0
    for kind, text in tokens:
        for piece in text.splitlines(keepends=True):
            if lines == BOX_LINES * len(boxes):
                boxes.append([])
            boxes[-1].append((kind, piece))
            lines += piece.endswith("\n")
    return boxes


def _highlight(tokens: list[Lexeme]) -> str:
    runs = itertools.groupby(tokens, key=lambda token: _style(token[0]))
    return "".join(_span(style, "".join(text for _, text in run)) for style, run in runs)


def _span(style: str, text: str) -> str:
    text = escape(text, quote=False)
    return f'<span style="{style}">{text}</span>' if style else text


@functools.cache
def _style(kind: Any) -> str:
    styles = (
        f"color:var(--jp-mirror-editor-{name}-color,{plain})" for parent, name, plain in COLOURS if kind in parent
    )
    return next(styles, "")
