"""Which way text runs.

HTML's `dir="auto"` goes by the first letter, which is wrong for an Arabic sentence that starts with "Python".
Here the direction of most words decides.
"""

import re
import unicodedata
from collections.abc import Sequence

from markdown_it.token import Token

_WORD = re.compile(r"[^\W\d_]+")
_LISTS = ("ul", "ol")


def lean(text: str) -> float:
    """How many more words run right to left than left to right. The first word breaks a tie."""
    votes = [1 if unicodedata.bidirectional(word[0]) in ("R", "AL") else -1 for word in _WORD.findall(text)]
    return sum(votes) + votes[0] / 2 if votes else 0


def set_directions(tokens: Sequence[Token]) -> None:
    """Give each block of parsed Markdown its direction and alignment. One with no words follows its parent."""
    leans, outer = _leans(tokens), [False]
    for at, token in enumerate(tokens):
        if token.nesting == -1:
            outer.pop()
        elif token.nesting == 1:
            # A list keeps its markers on one side, and a table keeps its columns in one order.
            inherits = not leans[at] or token.tag in ("li", "thead", "tbody", "tr")
            rtl = outer[-1] if inherits else leans[at] > 0
            if rtl != outer[-1]:
                token.attrSet("dir", "rtl" if rtl else "ltr")
                if token.hidden:  # A tight list's paragraph has no element of its own to carry the attribute.
                    for end in (token, tokens[at + 2]):
                        end.tag, end.hidden = "span", False
            if style := _style(token, rtl, outer[-1]):
                token.attrSet("style", style)
            outer.append(rtl)


def _leans(tokens: Sequence[Token]) -> dict[int, float]:
    """The lean of each block's prose, by the index of its opening token. Code and maths do not count."""
    leans: dict[int, float] = {}
    opened: list[int] = []
    for at, token in enumerate(tokens):
        if token.nesting == 1:
            opened.append(at)
            leans[at] = 0
        elif token.nesting == -1:
            opened.pop()
        elif token.children:
            own = lean(" ".join(child.content for child in token.children if child.type == "text"))
            for block in opened:
                leans[block] += own
    return leans


def _style(token: Token, rtl: bool, in_rtl: bool) -> str:
    """JupyterLab's own styles name the left and the right, so `dir` alone does not move them."""
    if token.tag in ("td", "th"):
        return f"text-align:{token.meta['align'] or ('right' if in_rtl else 'left')}"
    if token.tag == "table":
        return "margin-right:0" if rtl else "margin-left:0"
    if not rtl:
        return "text-align:left" if in_rtl else ""
    if token.tag in _LISTS:
        return "text-align:right;padding-left:0;padding-right:2em"
    if token.tag == "blockquote":
        return "border-left:none;border-right:5px solid rgba(128,128,128,0.3)"
    return "text-align:right"
