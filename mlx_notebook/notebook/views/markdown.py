"""A model's Markdown as HTML that runs nothing and fetches nothing."""

import re
import textwrap
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from mlx_notebook.notebook.views.code import render_code
from mlx_notebook.notebook.views.direction import set_directions
from mlx_notebook.notebook.views.html import plain
from mlx_notebook.notebook.views.maths import render_maths, render_source
from mlx_notebook.notebook.views.syntax import formulas, literals, tables


def _anchor(token: Token, address: str) -> str:
    title = f' title="{escape(str(token.attrGet("title")))}"' if token.attrGet("title") else ""
    return f'<a href="{escape(str(token.attrGet(address)))}"{title} target="_blank" rel="noopener">'


def _image_as_link(token: Token) -> str:
    return f"{_anchor(token, 'src')}{escape(token.content or str(token.attrGet('src')))}</a>"


def _fenced(token: Token) -> str:
    """Whatever follows the fence is shown above the code, unless it is only the name of a language."""
    words = token.info.split()
    caption = "" if re.fullmatch(r"\s*([A-Za-z][\w+#-]*)?\s*", token.info) else plain(token.info.strip())
    return caption + render_code(token.content.removesuffix("\n"), "".join(words[:1]))


def _formula(token: Token) -> str:
    span = token.meta["span"]
    return (render_maths if span.closed else render_source)(span.latex, span.display)


def _drop_breaks_beside_formulas(state: StateCore) -> None:
    """A display formula has a line to itself already, so a break beside it would leave an empty one."""
    for children in filter(None, (token.children for token in state.tokens)):
        displays = {at for at, child in enumerate(children) if child.type == "formula" and child.meta["span"].display}
        children[:] = [
            child
            for at, child in enumerate(children)
            if not (child.type in ("softbreak", "hardbreak") and displays & {at - 1, at + 1})
        ]


def _build() -> MarkdownIt:
    parser: Any = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
    # A reference would let a late block change an early one, which is already on screen.
    parser.disable("reference")
    parser.disable("entity")  # A model that writes `&lt;` is talking about that entity.
    parser.validateLink = lambda address: bool(re.match(r"(https?|mailto):", address, re.IGNORECASE))
    parser.block.ruler.at("table", tables.table, {"alt": ["paragraph"]})
    parser.block.ruler.at("blockquote", literals.blockquote, {"alt": ["paragraph", "blockquote", "list"]})
    parser.block.ruler.before("blockquote", "too_deep", literals.too_deep)
    parser.block.ruler.before("lheading", "paragraph_with_formula", formulas.paragraph_with_formula)
    parser.inline.ruler.before("escape", "formula", formulas.formula)
    parser.inline.ruler.before("escape", "literal", literals.literal)
    parser.inline.ruler.at("emphasis", literals.emphasis)
    parser.inline.ruler.at("link", literals.link)
    parser.disable("image")  # The rule for links reads images too.
    parser.inline.ruler.at("newline", literals.newline)
    parser.core.ruler.before("inline", "numbers_and_indents", literals.keep_numbers_and_indents)
    parser.core.ruler.push("breaks_beside_formulas", _drop_breaks_beside_formulas)
    parser.core.ruler.push("directions", lambda state: set_directions(state.tokens))
    rules = {
        "fence": _fenced,
        # This is often the rest of some code that had no fence, so it keeps the indentation that made it a block.
        "code_block": lambda token: render_code(textwrap.indent(token.content.removesuffix("\n"), " " * 4), ""),
        "indent": lambda token: f'<span style="white-space:pre">{token.content}</span>',
        "code_inline": lambda token: f'<code dir="ltr">{escape(token.content, quote=False)}</code>',
        "formula": _formula,
        "image": _image_as_link,
        "link_open": lambda token: _anchor(token, "href"),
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
    lines = [line for line in re.split(r"(?<=\n)|(?<=\r)(?!\n)", text) if line.endswith(("\n", "\r"))]
    tokens: list[Token] = []
    notes: dict[str, int] = {}
    _parser.block.parse(re.sub(r"\r\n?", "\n", "".join(lines)), _parser, notes, tokens)
    limit = notes.get("open_formula", len(lines))
    starts = (token.map[0] for token in reversed(tokens) if token.level == 0 and token.map)
    start = next((line for line in starts if 0 < line <= limit and not lines[line - 1].strip(" \t\r\n")), 0)
    return sum(map(len, lines[:start]))
