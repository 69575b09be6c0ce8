"""What each token of a reply is called, and which of its alternatives can start a branch.

All of it is worked out from the reply and its options, with no model, so it holds for a replayed reply too.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.notebook.views import token_labels
from mlx_notebook.protocol.events import Alternative, Finished, Token
from mlx_notebook.protocol.request import Options

END, PARTIAL, CONTROL = "end of reply", "part of a character", "control token"
FORBIDDEN, UNKNOWN = "forbidden by the constraint", "the constraint may forbid it"
# A recording does not say which tokens are special, so any that is spelt like one is taken for one.
_CONTROL_LABEL = re.compile(r"<[|｜/]?[A-Za-z]\S*>|\[/?[A-Z_]+\]|")


@dataclass(frozen=True)
class Choice:
    """An alternative. It has either the `text` that a branch would add, or the `obstacle` to branching."""

    name: str
    logprob: float
    text: str = ""
    obstacle: str = ""


@dataclass(frozen=True)
class Position:
    token: Token
    name: str
    choices: list[Choice]


def positions(feed: Feed, options: Options, labels: Sequence[str] | None) -> Iterator[Position]:
    """One for each of the reply's tokens. `labels` are theirs, if there is a tokenizer to ask."""
    ended = isinstance(feed.ending, Finished) and feed.ending.cause == "end"
    end_id = feed.tokens[-1].id if ended and feed.tokens and not feed.tokens[-1].text else None
    texts = {token.text for token in feed.tokens if token.text}
    constraint = _Constraint(feed, options) if options.constrained else None
    pending: bytes | None = b""  # The bytes of a character that is not complete yet, or None if they are unknown.

    def choice(other: Alternative) -> Choice:
        name = token_labels.to_text(other.text)
        if other.id == end_id:
            return Choice(name, other.logprob, obstacle=END)
        # A reasoning marker is spelt like a control token, but it is part of the reply's text and can be typed.
        if _CONTROL_LABEL.fullmatch(other.text) and other.text not in texts:
            return Choice(name, other.logprob, obstacle=CONTROL)
        if not (text := _whole_characters(pending, other.text)):
            return Choice(name, other.logprob, obstacle=PARTIAL)
        obstacle = constraint.obstacle(text) if constraint else ""
        return Choice(token_labels.to_text(other.text, text), other.logprob, "" if obstacle else text, obstacle)

    for at, token in enumerate(feed.tokens):
        label = next((other.text for other in token.top if other.id == token.id), labels[at] if labels else None)
        name = f"{label or ''}‹{END}›" if token.id == end_id else _name(token, label)
        yield Position(token, name, [choice(other) for other in token.top])
        pending = _left_over(pending, token, label)
        if constraint:
            constraint.advance(token.text)


def _name(token: Token, label: str | None) -> str:
    """A token's own text, unless it has loose bytes or adds no text."""
    if label and label != token.text and token_labels.to_bytes(label) != label.encode():
        return token_labels.to_text(label, token.text)
    return token.text or label or f"‹token {token.id}›"


def _whole_characters(pending: bytes | None, label: str) -> str:
    """The text that a token would add after the pending bytes. It is empty unless that is whole characters."""
    try:
        return "" if pending is None else (pending + token_labels.to_bytes(label)).decode()
    except UnicodeDecodeError:
        return ""


def _left_over(pending: bytes | None, token: Token, label: str | None) -> bytes | None:
    """The bytes that are pending after the token."""
    if label is None:
        return b"" if token.text else None
    if pending is None and not token.text:
        return None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode((pending or b"") + token_labels.to_bytes(label))
    return decoder.getstate()[0]


class _Constraint:
    """Follows a reply through its grammar, a byte at a time. The grammar binds the answer, and not the reasoning."""

    def __init__(self, feed: Feed, options: Options) -> None:
        # These are imported here so that `%load_ext` does not wait for llguidance.
        from llguidance import LLMatcher, LLTokenizer

        from mlx_notebook.protocol.grammar import grammar

        source = grammar(options.enforced_schema or options.schema, options.regex, options.choice or options.among)
        self._matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
        whole = feed.lead + "".join(token.text for token in feed.tokens)
        thinking, answer = "".join(feed.thinking), "".join(feed.text)
        start = whole.find(thinking)
        self._reasoning = range(start, start + len(thinking)) if start >= 0 else range(0)
        # Where the answer cannot be found, it is taken to start past the end, so that nothing is vouched for.
        start = 0 if not thinking and whole.startswith(answer) else whole.rfind(answer)
        self._answer_start = start if start >= 0 and (answer or not whole) else len(whole) + 1
        self._at = 0
        self.advance(feed.lead)

    def obstacle(self, text: str) -> str:
        """Why `text` cannot come next, or an empty string if it can."""
        if self._at in self._reasoning:
            return ""
        if self._at < self._answer_start or self._matcher.is_error():
            return UNKNOWN
        data = list(text.encode())
        return "" if self._matcher.validate_tokens(data) == len(data) else FORBIDDEN

    def advance(self, text: str) -> None:
        self._matcher.consume_tokens(list(text[max(self._answer_start - self._at, 0) :].encode()))
        self._at += len(text)
