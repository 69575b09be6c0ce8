"""Finding the formulas in Markdown, and telling them from prices and shell variables.

Each pattern stops at the next delimiter of its own kind and never backtracks, so a text full of
delimiters is still read in linear time.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

MAX_LENGTH = 4000


class Delimited(NamedTuple):
    """A formula or a code span. `end` is just after its closing delimiter."""

    start: int
    end: int
    latex: str | None = None  # None for code
    display: bool = False
    closed: bool = True


def _body(character: str) -> str:
    return rf"(?P<latex>(?:{character}){{0,{MAX_LENGTH}}}+)"


_ENVIRONMENT = r"(?:align(?:ed|at)?|equation|gather(?:ed)?|multline|eqnarray|cases|array|[pbBvV]?matrix)\*?"
_GROUP = r"(?:[^{}\\`]|\\.)*+"
for _ in range(6):  # This many levels of braces are followed inside \boxed.
    _GROUP = rf"(?:[^{{}}\\`]|\\.|\{{{_GROUP}\}})*+"

# A dollar that touches a word is part of it (US$5, $HOME:$PATH), unless the word is a suffix ($n$th).
_DOLLAR = re.compile(
    r"(?<![A-Za-z0-9$])\$(?![$?@#!),])" + _body(r"[^$\\`]|\\.") + r"\$(?:(?![A-Za-z0-9_{($])|(?=(?:st|nd|rd|th|s)\b))",
    re.DOTALL,
)
_INLINE = (re.compile(r"\\\(" + _body(r"[^\\`]|\\[^()]") + r"\\\)"), re.compile(rf"(?P<latex>\\boxed\{{{_GROUP}\}})"))
# These also match a formula that runs to the end of the text, in which case `close` is None.
# Escaped brackets after a word or around a number are an index or a citation.
_DISPLAY = (
    re.compile(
        r"(?<!\$)\$\$(?![$),;])" + _body(r"[^$\\`]|\\.|\$(?!\$)") + r"(?:(?P<close>\$\$)(?!\$)|\\?\Z)", re.DOTALL
    ),
    re.compile(r"(?<![A-Za-z0-9])\\\[(?!\d+\\\])" + _body(r"[^\\`]|\\[^\[\]]") + r"(?:(?P<close>\\\])|\\?\Z)"),
    re.compile(
        rf"(?P<latex>\\begin\{{(?P<name>{_ENVIRONMENT})\}}"
        rf"(?:(?!\\(?:begin|end)\{{(?P=name)\}})[^`]){{0,{MAX_LENGTH}}}+(?:(?P<close>\\end\{{(?P=name)\}})|\Z))"
    ),
)
_OPENER = re.compile(r"`+|\$+|\\.")
_CODE = re.compile(rf"(`++)(?:[^`]|(?!\1(?!`))`++){{1,{MAX_LENGTH}}}+\1")
_BLANK_LINE = re.compile(r"\n[ \t>]*+\n")
_ALONE_ON_ITS_LINE = re.compile(r"(?:\$\$|\\\[)[ \t]*\n|\\begin")
_PRICE_IN_PROSE = re.compile(r"\d[\d,.]*+[kKM]? +\(?[A-Za-z]{2}[^\\^_=]*")
_TEX = re.compile(r"\\[A-Za-z]|[\^_]\{")
_UNDERLINE = re.compile(r"(=+|-+)\s*")


def formula_at(text: str, start: int, end: int) -> Delimited | None:
    """The formula whose opening delimiter is at `start`, if there is one."""
    if found := _DOLLAR.match(text, start, end):
        is_maths = _is_maths_between_dollars(found["latex"]) and not _is_beside_an_amount(found)
        return Delimited(start, found.end(), found["latex"]) if is_maths else None
    for pattern in _INLINE:
        if (found := pattern.match(text, start, end)) and found["latex"].strip():
            return Delimited(start, found.end(), found["latex"])
    if not (found := _display_at(text, start, end)):
        return None
    latex, closed = found["latex"], found["close"] is not None
    if _opens_a_block(text, start):
        is_maths = closed and _looks_like_maths(latex) if _BLANK_LINE.search(latex) else bool(latex.strip())
    else:
        is_tight = text[start] == "$" and latex == latex.strip() and any(map(str.isalnum, latex))
        is_maths = closed and not _BLANK_LINE.search(latex) and (is_tight or _looks_like_maths(latex))
    return Delimited(start, found.end(), latex, True, closed) if is_maths else None


def spans(text: str, start: int, stop: int, end: int) -> Iterator[Delimited]:
    """The code spans and formulas that open between `start` and `stop`. A display formula may run on to `end`."""
    while opener := _OPENER.search(text, start, stop):
        if code := _CODE.match(text, opener.start(), stop):
            span: Delimited | None = Delimited(*code.span())
        else:
            span = formula_at(text, opener.start(), end)
        if span and (span.display or span.end <= stop):
            yield span
            start = span.end
        else:
            start = opener.end()


def formula(state: StateInline, silent: bool) -> bool:
    """The inline rule. It makes a `formula` token, with the Delimited as `meta["span"]`."""
    if state.src[state.pos] not in "$\\" or not (span := formula_at(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("formula", "math", 0).meta["span"] = span
    state.pos = span.end
    return True


def paragraph_with_formula(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """The block rule for a paragraph in which a display formula spans lines.

    The usual rules would take a line of it that starts with `+` for a list, and one that is `=` for an underline.
    If more text could still close a formula, the paragraph's first line is noted as `env["open_formula"]`.
    """
    text, line, at, spans_lines = state.src, first, state.bMarks[first], False
    # A final blank line counts with its line break, so a text is read the same whether or not more follows it.
    limit = state.eMarks[end - 1] + state.isEmpty(end - 1)
    while True:
        stop = state.eMarks[line]
        found = list(spans(text, at, stop, limit))
        if found and found[-1].end > stop:
            at, spans_lines = found[-1].end, True
            while state.eMarks[line] < at:
                line += 1
            continue
        start = state.bMarks[line] + state.tShift[line]
        if start >= at and (opened := _display_at(text, start, len(text))) and not opened["close"]:
            state.env.setdefault("open_formula", first)
        line += 1
        if line >= end or _ends_paragraph(state, line, end):
            break
        at = state.bMarks[line]
    if spans_lines:
        state.line = line
        state.push("paragraph_open", "p", 1).map = [first, line]
        inline = state.push("inline", "", 0)
        inline.content, inline.children = state.getLines(first, line, state.blkIndent, False).strip(), []
        state.push("paragraph_close", "p", -1)
    return spans_lines


def _ends_paragraph(state: StateBlock, line: int, end: int) -> bool:
    if state.isEmpty(line):
        return True
    if state.sCount[line] < 0 or state.is_code_block(line):
        return False
    if _UNDERLINE.fullmatch(state.src, state.bMarks[line] + state.tShift[line], state.eMarks[line]):
        return True
    parent, state.parentType = state.parentType, "paragraph"
    interrupted = any(rule(state, line, end, True) for rule in state.md.block.ruler.getRules("paragraph"))
    state.parentType = parent
    return interrupted


def _display_at(text: str, start: int, end: int) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(text, start, end) for pattern in _DISPLAY)), None)


def _opens_a_block(text: str, start: int) -> bool:
    if not _ALONE_ON_ITS_LINE.match(text, start):
        return False
    while start and text[start - 1] in " \t>":
        start -= 1
    return not start or text[start - 1] == "\n"


def _is_maths_between_dollars(latex: str) -> bool:
    if latex == latex.strip():
        return bool(latex) and not _PRICE_IN_PROSE.fullmatch(latex)
    # Some models pad every formula, as in `$ x^2 $`. A space on one side only means two prices.
    return latex[0] == latex[-1] == " " and "\n" not in latex and _looks_like_maths(latex)


def _is_beside_an_amount(found: re.Match[str]) -> bool:
    """Whether a dollar is the sign of a number outside the pair, as in `5 $ + 3 $` or `$ 5 × 2 = 10 $ 20`."""
    if _TEX.search(latex := found["latex"]):
        return False
    before, after = found.string[max(found.start() - 2, 0) : found.start()], found.string[found.end() : found.end() + 2]
    is_padded = latex != latex.strip()
    return bool(re.fullmatch(r"\d\s", before) and (is_padded or not latex[0].isalnum())) or bool(
        is_padded and re.fullmatch(r" \d", after)
    )


def _looks_like_maths(latex: str) -> bool:
    """For delimiters that prose uses too: whether the text has TeX's own signs, or else no words."""
    if _TEX.search(latex):
        return True
    if "&&" in latex or latex.rstrip().endswith(tuple("+-=/,(:")) or not any(map(str.isalnum, latex)):
        return False
    return "=" in latex or "^" in latex or not re.search(r"[^\W\d_]{3}|\b(?:or|to|vs)\b", latex)
