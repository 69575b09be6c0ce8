"""Keeping text as written where CommonMark would take it for markup, and so drop some of its characters."""

import itertools
import re

from markdown_it import rules_block, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

MAX_DEPTH = 16
# These stay as they are: a dunder name, a blank to fill in, a backslash before anything that is not markup, and
# the rest of a Windows path.
_LITERAL = re.compile(
    r"__[A-Za-z0-9]+(?:_[A-Za-z0-9]+)*__(?!_)|_{3,}|\\\\|\\(?![*_`$#|\[\]<>~&%+!\n.)-])|(?<!\d)\\[.)]"
    r"|(?<=\b[A-Za-z]):(?:\\(?:\*(?!\*))?[\w.$-]*)+"
)
_LINK = re.compile(r"!?\[(?:[^\[\]]|\[[^\[\]]*+\])*+\]\(\s*<?(?:https?|mailto):", re.IGNORECASE)
# Each is matched at a run of `*` or `_`. After a word or a path, the run is a product, a power or a glob.
_CANNOT_OPEN = re.compile(r"(?<=[A-Za-z0-9)\]])|(?<=[./\\_=])[*_](?![*_])|\*[./_]|\*\*/\*")
_CANNOT_CLOSE = re.compile(r"(?<=/)|\*[A-Za-z0-9(]|\*\*[0-9]")
_EAST_ASIAN = re.compile("[\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]")


def literal(state: StateInline, silent: bool) -> bool:
    """The inline rule for names, paths and regular expressions. It must come before `escape` and `emphasis`."""
    if not (found := _LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def emphasis(state: StateInline, silent: bool) -> bool:
    """CommonMark's rule, except that `2*3*4` and `*.py` are not emphasis, and `**注意：**这` is."""
    text, start = state.src, state.pos
    if not rules_inline.emphasis.tokenize(state, silent):
        return False
    run = state.delimiters[start - state.pos :]
    before, after = text[start - 1 : start], text[state.pos : state.pos + 1]
    if text[start] == "*" and _EAST_ASIAN.search(before + after):
        # These scripts put no space between words, so there is no edge of a word to look for.
        opens, closes = bool(after.strip()) and after not in "./", bool(before.strip())
    else:
        opens = run[0].open and not _CANNOT_OPEN.match(text, start)
        closes = run[0].close and not _CANNOT_CLOSE.match(text, start)
    for delimiter in run:
        delimiter.open, delimiter.close = opens, closes
    return True


def link(state: StateInline, silent: bool) -> bool:
    """CommonMark's links and images, tried only where a web address follows: a line of brackets is slow otherwise."""
    if not _LINK.match(state.src, state.pos, state.posMax):
        return False
    return rules_inline.link(state, silent) or rules_inline.image(state, silent)


def newline(state: StateInline, silent: bool) -> bool:
    """CommonMark's rule, except that the next line keeps its indentation, since it may be code with no fence."""
    start = state.pos
    if not rules_inline.newline(state, silent):
        return False
    if not silent and state.pos > start + 1:
        state.push("indent", "", 0).content = state.src[start + 1 : state.pos]
    return True


def keep_numbers_and_indents(state: StateCore) -> None:
    """Give each item of a list the number that was written, and each paragraph the indentation of its first line."""
    lines = state.src.split("\n")
    expected: dict[int, int] = {}  # the number that a browser would give the next item, by depth
    for token, following in itertools.pairwise(state.tokens):
        if token.type == "ordered_list_open":
            expected[token.level + 1] = int(following.info)
        elif token.type == "list_item_open" and token.info:
            if int(token.info) != expected[token.level]:
                token.attrSet("value", int(token.info))
            expected[token.level] = int(token.info) + 1
        elif token.type == "paragraph_open" and token.level == 0 and token.map:
            indent = re.match(" {2,}", lines[token.map[0]])
            following.children = [Token("indent", "", 0, content=indent[0])] if indent else []


def blockquote(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """CommonMark's rule, except that Python's prompt is not three quotes."""
    is_prompt = state.src.startswith(">>> ", state.bMarks[first] + state.tShift[first])
    return not is_prompt and rules_block.blockquote(state, first, end, silent)


def too_deep(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """The block rule that ends nesting with a paragraph. At its own limit, markdown-it drops the rest of the text."""
    return state.level >= MAX_DEPTH and rules_block.paragraph(state, first, end, silent)
