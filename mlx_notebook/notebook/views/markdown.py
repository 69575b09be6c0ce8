"""A model's Markdown as HTML that runs nothing and fetches nothing."""

import re
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin

from mlx_notebook.notebook.views.code import render_code
from mlx_notebook.notebook.views.maths import render_maths

_BRACKETED_MATHS = re.compile(r"\\\((.{1,2000}?)\\\)|\\\[(.{1,2000}?)\\\]", re.DOTALL)


def _bracketed_maths(state: Any, silent: bool) -> bool:
    if not (found := _BRACKETED_MATHS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("math_inline" if found[1] else "math_inline_double", "math", 0).content = found[1] or found[2]
    state.pos = found.end()
    return True


def _image_as_link(token: Any) -> str:
    address = escape(token.attrGet("src"))
    return f'<a href="{address}" target="_blank" rel="noopener">{escape(token.content) or address}</a>'


def _build() -> MarkdownIt:
    parser: Any = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    # A reference would let a late block change an early one, which is already on screen.
    parser.disable("reference")
    parser.validateLink = lambda address: bool(re.match(r"(https?|mailto):", address, re.IGNORECASE))
    # As in Pandoc, a dollar next to a space or a digit is a price.
    parser.use(
        dollarmath_plugin,
        allow_labels=False,
        allow_space=False,
        allow_digits=False,
        allow_blank_lines=False,
        double_inline=True,
    )
    parser.inline.ruler.before("escape", "bracketed_maths", _bracketed_maths)
    rules = {
        "fence": lambda token: render_code(token.content.removesuffix("\n"), "".join(token.info.split()[:1])),
        "code_block": lambda token: render_code(token.content.removesuffix("\n"), ""),
        "math_inline": lambda token: render_maths(token.content, block=False),
        "math_inline_double": lambda token: render_maths(token.content, block=True),
        "math_block": lambda token: f"<p>{render_maths(token.content, block=True)}</p>\n",
        "image": _image_as_link,
        "link_open": lambda token: f'<a href="{escape(token.attrGet("href"))}" target="_blank" rel="noopener">',
        "table_open": lambda token: '<table style="margin-left:0">\n',
    }
    for name, rule in rules.items():
        parser.add_render_rule(name, lambda _, tokens, index, *__, rule=rule: rule(tokens[index]))
    return parser


_parser = _build()


def render_markdown(text: str) -> str:
    return _parser.render(text)


def settled_length(text: str) -> int:
    """How much of a growing text is whole blocks, which nothing that follows can change."""
    if "\n\n" not in text:
        return 0
    lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)", text)
    tokens: list[Any] = []
    _parser.block.parse(re.sub(r"\r\n?", "\n", "".join(lines)), _parser, {}, tokens)
    starts = (token.map[0] for token in reversed(tokens) if token.level == 0 and token.map)
    start = next((line for line in starts if line and not lines[line - 1].strip()), 0)
    return sum(map(len, lines[:start]))
