"""A model's reply, as users hold it."""

import json
import sys
from collections.abc import Generator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from typing import Any, Literal, cast

from mlx_notebook.chat.options.resolution import Resolved
from mlx_notebook.chat.replies.check_log import current_check
from mlx_notebook.chat.replies.code_blocks import first_code_block
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.streaming import Pieces, until
from mlx_notebook.chat.replies.tool_use import ToolUse
from mlx_notebook.chat.values.plain_data import is_same_data
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.formatting import clip
from mlx_notebook.protocol.errors import ChatError, FaultError, one_line
from mlx_notebook.protocol.events import Cancelled, Finished, Token, Usage
from mlx_notebook.protocol.request import ENDS_AS_ASKED, Options
from mlx_notebook.protocol.scores import softmax

# This is true while a prompt is being rendered. A stopped reply then raises, so that it cannot pass for a whole one.
in_prompt: ContextVar[bool] = ContextVar("in_prompt", default=False)
_DATA = Number | Mapping | list | tuple | Enum | date | time | timedelta  # what a reply is compared with by its value


@dataclass(frozen=True)
class Timing:
    time_to_first_token: float | None  # seconds
    tokens_per_second: float | None  # after the first


def measure(feed: Feed) -> Timing:
    """The timing so far, without waiting. A stored reply takes no time, which says nothing of the model's speed."""
    if feed.is_reused or feed.has_stored_step:
        return Timing(None, None)
    span = feed.last_token_at - feed.first_token_at - feed.seconds_between_steps
    count = feed.usage.completion_tokens
    # A server that holds its tokens back and sends them in a few pieces does not show how fast it made them.
    if count and count > 4 * feed.timed_deltas:
        count = None
    if isinstance(feed.ending, Finished) and feed.ending.scores:  # The tokens of a scored text all come at once.
        count = None
    return Timing(
        feed.first_token_at - feed.began_at if feed.timed_deltas else None,
        (count - 1) / span if count and span > 0 else None,
    )


class Reply:
    """Returned at once, and filled in the background. What describes the whole reply waits for its end."""

    def __init__(self, feed: Feed, session: str | None, turn: int, model: str, resolved: Resolved) -> None:
        self._feed = feed
        self._resolved = resolved
        self._is_key_by_identity = False
        self.session = session
        self.turn = turn
        self.model = model
        self.seed = resolved.options.seed
        self._earlier: tuple[Reply, ...] = ()

    @property
    def earlier(self) -> tuple["Reply", ...]:
        """What its cell gave on past runs, latest first. The last run's is left out if this one reuses it."""
        is_copy = self._feed.is_reused and self._earlier and self._earlier[0].partial_text == self.partial_text
        return self._earlier[1:] if is_copy else self._earlier

    @earlier.setter
    def earlier(self, replies: tuple["Reply", ...]) -> None:
        self._earlier = replies

    @property
    def done(self) -> bool:
        return self._feed.ending is not None

    def cancel(self) -> None:
        """Stop it. It keeps its text so far and stays out of the history. A finished reply is unchanged."""
        self._feed.cancel()

    @property
    def text(self) -> str:
        """The answer. Raises if the reply failed."""
        error = self._whole.error
        if in_prompt.get() and self._feed.lost:
            kind = type(error) if error else ChatError
            raise kind(f"This failed only because the prompt uses {self!r}. Run that reply's cell again first.")
        if error:
            raise type(error)(str(error))
        return self.partial_text

    @property
    def partial_text(self) -> str:
        """The answer so far. Never waits and never raises."""
        return "".join(self._feed.text)

    @property
    def code(self) -> str | None:
        """The code in the answer's first fenced block, without its last line break, or None if it has no such block."""
        return first_code_block(self.text)

    @property
    def error(self) -> ChatError | None:
        return self._ended.error

    @property
    def thinking(self) -> str:
        return "".join(self._whole.thinking)

    @property
    def tool_calls(self) -> list[ToolUse]:
        """The calls, in order, each with its `name`, `arguments`, `result` and `error`."""
        return [use for _, use in self._whole.tool_uses]

    @property
    def finish_reason(self) -> Literal["stop", "length", "cancelled"] | None:
        """How the reply ended, or None if it failed."""
        ending = self._feed.wait()
        if isinstance(ending, Finished):
            return "stop" if ending.cause in ENDS_AS_ASKED else "length"
        return "cancelled" if isinstance(ending, Cancelled) else None

    @property
    def usage(self) -> Usage:
        return self._ended.usage

    @property
    def dropped_messages(self) -> int:
        """How many of the conversation's oldest messages `overflow` left out of a finished reply's prompt."""
        ending = self._feed.wait()
        return ending.dropped_messages if isinstance(ending, Finished) else 0

    @property
    def timing(self) -> Timing:
        return measure(self._ended)

    @property
    def prompt_ids(self) -> list[int] | None:
        """None from a server."""
        return None if self._ended.is_remote else list(self._feed.prompt_ids)

    @property
    def tokens(self) -> list[Token] | None:
        """None from a server that did not report their log probabilities."""
        return None if self._whole.is_remote and not self._feed.tokens else list(self._feed.tokens)

    @property
    def value(self) -> Any:
        """A constrained reply, parsed. Raises if it was cut short."""
        options, text, ending = self._resolved.options, self.text, self._feed.ending
        if not options.constrained:
            raise ChatError("Only a reply with a schema, regex, choice or among has a value. Use .text.")
        if not isinstance(ending, Finished):
            raise ChatError("The reply was cancelled, so it has no value. Send it again.")
        if ending.cause == "calls":
            raise ChatError("The reply ended at tool calls, so it has no value. Use .tool_calls.")
        if ending.cause != "end":
            remedies = {"stop": "Remove the stop string", "max_steps": "Raise max_steps"}
            remedy = remedies.get(ending.cause, "Raise max_tokens or bound the schema")
            raise ChatError(f"The reply was cut short, so it has no value. {remedy}.")
        if options.schema is None:
            return text
        parser = self._resolved.parser
        try:
            return parser.model_validate_json(text) if parser else json.loads(text)
        except ValueError as error:
            raise ChatError(f"The reply does not validate: {one_line(error)}. Its text is in .text.") from None

    @property
    def probs(self) -> dict[str, float]:
        """Each text of `among`, in the order given, with its share of the probability. The shares add up to 1."""
        if not (texts := self._resolved.options.among):
            _ = self.text  # A reply that failed raises its own error, which says more.
            raise ChatError("Only a reply with among has probs. Use .tokens for each token's log probability.")
        _ = self.value  # This raises unless the reply finished.
        return dict(zip(texts, softmax(cast(Finished, self._feed.ending).scores), strict=True))

    def stream(self) -> Pieces:
        """The answer in pieces, from its start, for `for` or `async for`. It raises at its end if the reply failed."""
        return Pieces(self._feed)

    def __await__(self) -> Generator[Any, None, str]:
        yield from until(self._feed, lambda: False).__await__()
        return self.text

    def __eq__(self, other: object) -> bool:
        """Text may equal its text or its value. Other data is compared with its value, and raises with no schema."""
        has_schema = self._resolved.options.schema is not None
        if isinstance(other, str):
            return self.text == other or (has_schema and self._has_value(other))
        if other is None:
            return has_schema and self._has_value(None)
        if isinstance(other, _DATA) or is_from(other, "pydantic", "BaseModel"):
            if not has_schema:
                raise ChatError(f"A reply is text, so it cannot equal {other!r:.40}. Convert its .text first.")
            return is_same_data(self.value, other)
        if not current_check.get() or other is self:
            return NotImplemented
        # Python would go on to compare by identity, which in a check is a verdict that nobody meant.
        if isinstance(other, Reply):
            both_have_values = has_schema and other._resolved.options.schema is not None
            return is_same_data(self.value, other.value) if both_have_values else self.text == other.text
        if type(other).__eq__(other, self) is NotImplemented:
            kind = f"`{name}`" if (name := getattr(other, "__name__", None)) else f"a {type(other).__name__}"
            raise ChatError(f"A reply never equals {kind}. Check that name, or compare the reply's .text or .value.")
        return NotImplemented

    def __hash__(self) -> int:
        """By identity, so that a reply can be a key while it is still running.

        In a check it is by text, as equality is, so that `reply in {"a", "b"}` means what it says.
        """
        if not current_check.get():
            self._is_key_by_identity = True
            return id(self)
        # asyncio.gather puts what it awaits in a dict, and does mean the reply's identity.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("asyncio"):
            return id(self)
        # No one hash suits both a text and a value, or a set that was made by identity outside the check.
        if self._resolved.options.schema is not None or self._is_key_by_identity:
            raise ChatError("This reply cannot be looked up in a set, a dict or a cache. Use its .text or .value.")
        return hash(self.text)

    def _has_value(self, expected: object) -> bool:
        with suppress(ChatError):  # A reply with no valid value equals none.
            return is_same_data(self.value, expected)
        return False

    def __str__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return format(self.text, spec)

    def __repr__(self) -> str:
        state = (self.finish_reason or "failed") if self.done else "running"
        place = f"{self.session} turn {self.turn}" if self.session else f"turn {self.turn}"
        return f"<Reply {place}, {self.model}, {state}: {clip(self.partial_text, 60)!r}>"

    @property
    def _ended(self) -> Feed:
        self._feed.wait()
        return self._feed

    @property
    def _whole(self) -> Feed:
        """As `_ended`, but in a sweep's check a stopped reply raises, so that no verdict rests on part of one."""
        if isinstance(self._feed.wait(), Cancelled) and (check := current_check.get()):
            check.read_stopped_reply = True
            raise ChatError(f"The check uses {self!r}, which was stopped. Run it again.")
        if isinstance(error := self._feed.error, FaultError) and (check := current_check.get()):
            check.fault = error
        return self._feed


def feed_of(reply: Reply) -> Feed:
    """The events behind a reply. It is a function so that it stays out of Reply's public members."""
    return reply._feed


def resolved_of(reply: Reply) -> Resolved:
    return reply._resolved


def with_parser(reply: Reply, parser: Any) -> Reply:
    """The same reply, whose value this parser makes."""
    return Reply(reply._feed, reply.session, reply.turn, reply.model, replace(reply._resolved, parser=parser))


def options_of(reply: Reply) -> Options:
    """The options that a reply was asked with."""
    return reply._resolved.options
