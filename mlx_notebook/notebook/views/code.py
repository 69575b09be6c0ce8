"""Code blocks, highlighted in the notebook's own colours."""

import functools
import itertools
from collections.abc import Iterable
from html import escape
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

from mlx_notebook.notebook.views.html import BORDER

Lexeme = tuple[Any, str]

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
# Inline, as a saved output has no script of its own.
COPY = (
    "navigator.clipboard.writeText(this.nextElementSibling.textContent)"
    ".then(()=>{this.textContent='Copied';setTimeout(()=>this.textContent='Copy',1500)})"
)


def render_code(code: str, language: str) -> str:
    lexer = _lexer(language.lower())
    *full, last = map(_highlight, _boxes(lexer.get_tokens(code) if lexer else [(Token.Text, code)]))
    inside = "".join(f'<span class="mlxn-code-box">{box}</span>' for box in full) + last
    return (
        '<div class="mlxn-code" style="position:relative;margin-bottom:1em">'
        f'<button type="button" aria-label="Copy code" onclick="{escape(COPY, quote=False)}" '
        f'style="position:absolute;top:4px;right:4px;font-size:11px;cursor:pointer;color:inherit;'
        f'background:var(--jp-layout-color1,#fff);border:1px solid {BORDER};border-radius:3px">Copy</button>'
        '<pre style="margin:0;padding:8px 52px 8px 10px;border-radius:4px;'
        f'background:var(--jp-cell-editor-background,#f5f5f5)"><code style="background:none;padding:0">{inside}'
        "</code></pre></div>\n"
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


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Any:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False) if language else None
    except ClassNotFound:
        return None
