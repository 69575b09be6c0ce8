"""A server's stream of chunks as events."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_notebook.backends.remote.api_key import ApiKey
from mlx_notebook.backends.remote.attachments import Attachment
from mlx_notebook.backends.remote.dialects import IN_CONTENT, Dialect, Json
from mlx_notebook.formatting import clip, encodable
from mlx_notebook.protocol.errors import ChatError, FaultError
from mlx_notebook.protocol.events import UNREPORTED, Alternative, Delta, Token, Usage
from mlx_notebook.protocol.loop_cut import LoopCut
from mlx_notebook.protocol.messages import ToolCall, checked_call
from mlx_notebook.protocol.request import Cause, Request
from mlx_notebook.protocol.scores import Scores
from mlx_notebook.protocol.stops import StopFilter
from mlx_notebook.protocol.tools import call_id

_ENDS = ("stop", "tool_calls", "eos")  # These are the finish reasons of a reply that the model itself ended.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_USUAL_IN_A_CALL = ("index", "id", "type", "function")


@dataclass
class _PartialCall:
    index: Any
    id: Any
    name: str = ""
    arguments: str = ""
    fields: Json = field(default_factory=dict)  # those that OpenAI's protocol lacks

    def is_continued_by(self, fragment: Json, name: str) -> bool:
        """Some servers give every call the same index, or none, and some give each piece of one call a new id."""
        if not (name and self.name):
            return True
        if name != self.name:
            return False
        return fragment["id"] == self.id if fragment.get("id") and self.id else not _is_json(self.arguments)


class StreamReader:
    """One reply so far. A chunk that is not in OpenAI's shape raises TypeError, LookupError or AttributeError."""

    def __init__(self, request: Request, dialect: Dialect) -> None:
        self._request, self._dialect = request, dialect
        self._stops = StopFilter(request.options.stop)
        self._loop = LoopCut(request)
        self._answer: list[str] = []
        self._has_thought = False
        self._calls: list[_PartialCall] = []
        self._attachment = Attachment()
        self._scores: list[float | None] = []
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
            raise FaultError(f"The server failed during the reply ({said}). Run this again, or see its log.")
        self.fingerprint = chunk.get("system_fingerprint") or self.fingerprint
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.usage = Usage(*map(_count, (usage.get("prompt_tokens"), cached, usage.get("completion_tokens"))))
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text, thinking = self._text_and_reasoning(delta, choice)
            thinking = self._loop.feed(thinking)
            self._attachment.gather(delta)
            if refusal := _text(delta.get("refusal")):
                raise ChatError(f"The model refused to answer ({clip(refusal, 80)!r}). Change the prompt.")
            for fragment in (fragments := delta.get("tool_calls") or ()):
                self._add_to_a_call(fragment)
            self._scores = choice.get("scores") or self._scores
            self._tokens += _tokens_in(choice.get("logprobs") or {})
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            self._has_thought |= bool(thinking)
            # A piece of a call gives an empty delta, which keeps the reply's clock running.
            if text or thinking or fragments:
                yield Delta(self._pass_on(text), thinking)

    def _text_and_reasoning(self, delta: Json, choice: Json) -> tuple[str, str]:
        content, thinking = delta.get("content") or choice.get("text"), ""
        # A server may give the same reasoning under several names.
        if names := [name for name in _REASONING_FIELDS if isinstance(delta.get(name), str)]:
            name = next(filter(delta.get, names), self._attachment.reasoning_field or names[0])
            self._attachment.reasoning_field, thinking = name, _text(delta[name])
        thinking = thinking or _words_in(delta.get("reasoning_details") or [])
        if not isinstance(content, list):
            return _text(content), thinking
        if thoughts := [part for part in content if part.get("type") in ("thinking", "reasoning")]:
            self._attachment.reasoning_field = IN_CONTENT
        return _words_in([part for part in content if part not in thoughts]), thinking + _words_in(thoughts)

    def _add_to_a_call(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        name, arguments = _text(function.get("name")), function.get("arguments")
        latest = next((each for each in reversed(self._calls) if fragment.get("index") in (None, each.index)), None)
        if not (call := latest if latest and latest.is_continued_by(fragment, name) else None):
            self._calls.append(call := _PartialCall(fragment.get("index"), fragment.get("id")))
        call.name = call.name or name
        call.arguments += self._loop.feed(_text(json.dumps(arguments) if isinstance(arguments, dict) else arguments))
        call.fields |= {key: each for key, each in fragment.items() if each and key not in _USUAL_IN_A_CALL}

    def scores(self) -> Scores:
        """Those of the texts of --among. JSON has no infinity, so a text that was ruled out has null."""
        if len(self._scores) != len(self._request.options.among):
            raise FaultError("The server did not give a score for each text of --among. Upgrade mlx-notebook there.")
        return tuple(-math.inf if score is None else float(score) for score in self._scores)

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
            raise kind(
                f"The server ended the reply early ({self._finish_reason!r:.40}). Change the prompt, or try again."
            )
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
        calls = self._calls
        try:
            return tuple(
                checked_call(call_id(number), call.name, call.arguments, self._attached_to(call))
                for number, call in enumerate(calls, first)
            )
        except ChatError:
            given = clip(", ".join(f"{call.name}({call.arguments})" for call in calls), 120)
            raise ChatError(
                f"The server gave a call with no name, or whose arguments are no JSON object: {given}. "
                "Check that its tool parser suits the model."
            ) from None

    def _attached_to(self, call: _PartialCall) -> str:
        shared = self._attachment
        own_id = {"id": call.id} if call.id and (call.fields or shared.message) else {}
        attachment = replace(shared if call is self._calls[0] else Attachment(), call=own_id | call.fields)
        return attachment.to_text(self._request.model.name)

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


def _words_in(parts: Any) -> str:
    """A part has its words under one of several keys, as text or as more parts."""
    if not isinstance(parts, list):
        return _text(parts)
    return "".join(_words_in(part.get("text") or part.get("thinking") or part.get("summary")) for part in parts)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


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
