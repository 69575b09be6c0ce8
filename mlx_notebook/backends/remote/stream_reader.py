"""A server's stream of chunks as events."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mlx_notebook.backends.remote.api_key import ApiKey
from mlx_notebook.backends.remote.dialects import Dialect, Json
from mlx_notebook.formatting import clip, encodable
from mlx_notebook.protocol.errors import ChatError, FaultError
from mlx_notebook.protocol.events import UNREPORTED, Alternative, Delta, Token, Usage
from mlx_notebook.protocol.loop_cut import LoopCut
from mlx_notebook.protocol.messages import ToolCall, checked_call
from mlx_notebook.protocol.request import Cause, Request
from mlx_notebook.protocol.stops import StopFilter
from mlx_notebook.protocol.tools import call_id

_ENDS = ("stop", "tool_calls", "eos")  # These are the finish reasons of a reply that the model itself ended.


@dataclass
class _PartialCall:
    name: str = ""
    arguments: str = ""


class StreamReader:
    """One reply so far. A chunk that is not in OpenAI's shape raises TypeError, LookupError or AttributeError."""

    def __init__(self, request: Request, dialect: Dialect) -> None:
        self._request, self._dialect = request, dialect
        self._stops = StopFilter(request.options.stop)
        self._loop = LoopCut(request)
        self._answer: list[str] = []
        self._has_thought = False
        self._calls: dict[Any, _PartialCall] = {}  # by their index
        self._tokens: list[Token] = []
        self._finish_reason: str | None = None
        self.usage = UNREPORTED
        self.fingerprint: str | None = None  # what the server calls its own build

    @property
    def is_cut(self) -> bool:
        """Whether a stop string or a loop has ended it here, while the server may be going on."""
        return self._stops.stopped or self._loop.has_cut

    @property
    def has_ended(self) -> bool:
        return self.is_cut or self._finish_reason is not None

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    def read(self, chunk: Json) -> Iterator[Delta]:
        if chunk.get("object") == "error":
            said = clip(ApiKey.for_model(self._request.model).hidden_in(str(chunk.get("message"))), 300)
            raise FaultError(f"The server failed during the reply ({said}). See its log, and run this again.")
        self.fingerprint = chunk.get("system_fingerprint") or self.fingerprint
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.usage = Usage(*map(_count, (usage.get("prompt_tokens"), cached, usage.get("completion_tokens"))))
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text = _text(delta.get("content") or choice.get("text"))
            thinking = self._loop.feed(_text(delta.get("reasoning_content") or delta.get("reasoning")))
            if refusal := _text(delta.get("refusal")):
                raise ChatError(f"The model refused to answer ({clip(refusal, 80)!r}). Change the prompt.")
            for fragment in (fragments := delta.get("tool_calls") or ()):
                function = fragment.get("function") or {}
                call = self._calls.setdefault(fragment.get("index", len(self._calls)), _PartialCall())
                call.name = call.name or _text(function.get("name"))
                call.arguments += self._loop.feed(_text(function.get("arguments")))
            self._tokens += _tokens_in(choice.get("logprobs") or {})
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            self._has_thought |= bool(thinking)
            # A piece of a call gives an empty delta, which keeps the reply's clock running.
            if text or thinking or fragments:
                yield Delta(self._pass_on(text), thinking)

    def last_deltas(self) -> Iterator[Delta]:
        """Any text that was held back, and then the tokens, if the server gave a true account of them."""
        if self._loop.has_cut:
            return
        if held := self._stops.flush():
            self._answer.append(held)
            yield Delta(held)
        if self._has_every_token() and all(math.isfinite(token.logprob) for token in self._tokens):
            yield from (Delta(token=token) for token in self._tokens)

    def cause(self) -> Cause:
        """Why it ended. Raises ChatError unless the model or a limit ended it."""
        if self.is_cut:
            return "loop" if self._loop.has_cut else "stop"
        if self._finish_reason in _ENDS:
            return "end"
        if self._finish_reason != "length":
            kind = ChatError if self._finish_reason == "content_filter" else FaultError
            raise kind(f"The server ended the reply early ({self._finish_reason!r:.40}). See its log.")
        limit, written = self._request.options.max_tokens, self.usage.completion_tokens
        return "max_tokens" if limit and (written is None or written >= limit) else "server_limit"

    def calls(self) -> tuple[ToolCall, ...]:
        """The calls of a reply that the model ended. Raises ChatError if they are damaged or missing."""
        if self._calls and not self._request.tools:
            raise ChatError("The server read the reply as a tool call, but no tool was given. Add one with --tool.")
        if self._finish_reason == "tool_calls" and not self._calls:
            raise FaultError("The server says that the model called a tool, but gave no call. See its log.")
        # The server's ids are random, and would change the key of the next request in a recording.
        first = 1 + sum(len(message.calls) for message in self._request.messages)
        calls = self._calls.values()
        try:
            return tuple(checked_call(call_id(at), call.name, call.arguments) for at, call in enumerate(calls, first))
        except ChatError:
            given = clip(", ".join(f"{call.name}({call.arguments})" for call in calls), 120)
            raise ChatError(
                f"The server gave a call with no name, or whose arguments are no JSON object: {given}. "
                "Check that its tool parser suits the model."
            ) from None

    def _has_every_token(self) -> bool:
        listed, counted = len(self._tokens), self.usage.completion_tokens
        if self._dialect.merges_tokens:
            # The token that ends a reply is counted, but not listed.
            return counted == (listed if self._finish_reason == "length" else listed + 1)
        return counted == listed or self.answer in "".join(token.text for token in self._tokens)

    def _pass_on(self, text: str) -> str:
        # The white space between reasoning and the answer belongs to neither.
        text = self._stops.feed(text.lstrip() if self._has_thought and not self._answer else text)
        text = self._loop.feed(text)
        self._answer += filter(None, [text])
        return text


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise TypeError("a piece of the reply is not text")
    return str(encodable(value or ""))


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _tokens_in(logprobs: Json) -> Iterator[Token]:
    """Chats and plain completions each have a shape of their own."""
    for each in logprobs.get("content") or ():
        yield _token(each, each.get("top_logprobs") or [])
    for at, text in enumerate(logprobs.get("tokens") or ()):
        top = logprobs["top_logprobs"][at] if logprobs.get("top_logprobs") else None
        others = [{"token": other, "logprob": logprob} for other, logprob in (top or {}).items()]
        yield _token({"token": text, "logprob": logprobs["token_logprobs"][at]}, others)


def _token(chosen: Json, others: list[Json]) -> Token:
    def fields(each: Json) -> tuple[int | None, str, float]:
        return _count(each.get("id")), _text(each["token"]), math.nan if each["logprob"] is None else each["logprob"]

    top = (Alternative(*fields(other)) for other in others)
    top = (other for other in top if math.isfinite(other.logprob))
    return Token(*fields(chosen), tuple(sorted(top, key=lambda other: -other.logprob)))
