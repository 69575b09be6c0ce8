r"""Showing a token's label, in which a byte that is only part of a character is spelt like `\xe4`."""

import codecs
import re
from collections.abc import Iterable
from html import escape

_PARTIAL = re.compile(r"((?:\\x[89a-f][0-9a-f])+)")
_BADGE = re.compile(r"‹(?:[89a-f][0-9a-f] ?)+›|‹end of reply›|‹token \d+›")
BADGE_STYLE = "font-size:10px;opacity:0.75;white-space:nowrap"


def to_bytes(label: str) -> bytes:
    parts = _PARTIAL.split(label)
    return b"".join(
        bytes.fromhex(part.replace("\\x", "")) if at % 2 else part.encode() for at, part in enumerate(parts)
    )


def to_text(label: str, decoded: str = "") -> str:
    """The label with its loose bytes as `‹e4 bd›`, which nobody will take for text that the model wrote.

    `decoded` is the text that the token added. If the token completed a character, that follows its bytes.
    """
    text = _PARTIAL.sub(lambda run: f"‹{to_bytes(run[0]).hex(' ')}›", label)
    return text.replace("›", "›" + decoded[:1], 1) if re.match(r"\\x[89ab][0-9a-f]", label) else text


def to_texts(labels: Iterable[str]) -> list[str]:
    """`to_text` for each of a run of tokens."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [to_text(label, decoder.decode(to_bytes(label))) for label in labels]


def to_html(text: str) -> str:
    """Line breaks are made visible, and the line may wrap after any token, as it must in a script with no spaces."""
    marked = _BADGE.sub(lambda badge: f'<span style="{BADGE_STYLE}">{badge[0]}</span>', escape(text))
    return marked.replace("\n", "↵\n") + "<wbr>"
