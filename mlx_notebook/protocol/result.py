"""A reply that has ended, as a value. Stores, recordings and saved sweeps hold replies in this form."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_notebook.protocol.errors import ChatError, FaultError, RecordingError
from mlx_notebook.protocol.events import (
    Alternative,
    Called,
    Cancelled,
    Counted,
    Delta,
    Ending,
    Event,
    Failed,
    Finished,
    Source,
    Started,
    Token,
    Usage,
)
from mlx_notebook.protocol.messages import ToolCall
from mlx_notebook.protocol.shared_ids import shared_ids

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Result:
    ending: Ending
    text: str = ""
    thinking: str = ""
    tokens: tuple[Token, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    prompt_ids: Sequence[int] = ()
    usage: Usage | None = None  # a server's own counts; None for a local reply, whose ids and tokens give them

    @staticmethod
    def from_events(events: Sequence[Event], ending: Ending) -> "Result":
        deltas = [event for event in events if isinstance(event, Delta)]
        return Result(
            ending,
            "".join(delta.text for delta in deltas),
            "".join(delta.thinking for delta in deltas),
            tuple(delta.token for delta in deltas if delta.token),
            tuple(call for event in events if isinstance(event, Called) for call in event.calls),
            shared_ids(next((event.prompt_ids or () for event in events if isinstance(event, Started)), ())),
            next((event.usage for event in reversed(events) if isinstance(event, Counted)), None),
        )

    def events(self, cache_note: str = "", prefill: str = "", cached_tokens: int | None = None) -> Iterator[Event]:
        """The reply as a back end would give it. By default the whole prompt counts as cached."""
        cached_tokens = len(self.prompt_ids) if cached_tokens is None else cached_tokens
        yield Started(None if self.usage else self.prompt_ids, cached_tokens, cache_note, prefill)
        for token in self.tokens:
            yield Delta(token=token)
        yield Delta(self.text, self.thinking)
        if self.usage:
            yield Counted(self.usage)
        if self.calls:
            yield Called(self.calls)
        yield self.ending

    def coming_from(self, source: Source, margin: float = 0.0) -> "Result":
        """The same reply, with an ending that says where it came from this time."""
        if not isinstance(self.ending, Finished):
            return self
        return replace(self, ending=replace(self.ending, source=source, margin=margin))

    def to_json(self, ids: Callable[[Sequence[int]], Any] = list) -> Json:
        """Released recordings hold this form. So leave a new key out when it is empty, and read it with a default."""
        return {
            "text": self.text,
            "thinking": self.thinking,
            **_ending_to_json(self.ending),
            **({"tool_calls": [call.to_json() for call in self.calls]} if self.calls else {}),
            **({"usage": list(vars(self.usage).values())} if self.usage else {}),
            "prompt_ids": ids(self.prompt_ids),
            "tokens": [
                [token.id, token.text, token.logprob, [[each.id, each.text, each.logprob] for each in token.top]]
                for token in self.tokens
            ],
        }

    @staticmethod
    def from_json(value: Json) -> "Result":
        """For a damaged value it raises an exception of any kind."""
        if not (isinstance(value["text"], str) and isinstance(value["thinking"], str)):
            raise ValueError('"text" and "thinking" must be text')
        if not all(isinstance(count, int | None) for count in value.get("usage", ())):
            raise ValueError('"usage" must be whole numbers')
        return Result(
            _ending_from_json(value),
            value["text"],
            value["thinking"],
            tuple(
                Token(id, text, logprob, tuple(Alternative(*each) for each in top))
                for id, text, logprob, top in value["tokens"]
            ),
            tuple(ToolCall(**call) for call in value.get("tool_calls", ())),
            shared_ids(value["prompt_ids"]),
            Usage(*value["usage"]) if "usage" in value else None,
        )


def error_to_json(error: ChatError) -> Json:
    fault = {"is_fault": True} if isinstance(error, FaultError) else {}
    return {"message": str(error), "in_recording": isinstance(error, RecordingError), **fault}


def error_from_json(value: Json) -> ChatError:
    kind = RecordingError if value["in_recording"] else FaultError if value.get("is_fault") else ChatError
    return kind(value["message"])


def _ending_to_json(ending: Ending) -> Json:
    if isinstance(ending, Failed):
        return {"failed": error_to_json(ending.error)}
    if isinstance(ending, Cancelled):
        return {"stopped": ending.note}
    optional = {
        # JSON has no infinity, so a text that was ruled out has null.
        "scores": [score if math.isfinite(score) else None for score in ending.scores],
        "dropped_messages": ending.dropped_messages,
        "other_model": ending.other_model,
    }
    return {
        "finish": ending.cause,
        **{key: value for key, value in optional.items() if value},
        "spacing": list(ending.spacing),
        "weights": {"revision": ending.revision} if ending.revision else {},
    }


def _ending_from_json(value: Json) -> Ending:
    if "failed" in value:
        return Failed(error_from_json(value["failed"]))
    if "stopped" in value:
        return Cancelled(value["stopped"])
    return Finished(
        value["finish"],
        value["weights"].get("revision"),
        tuple(value["spacing"]),
        scores=tuple(-math.inf if score is None else score for score in value.get("scores", ())),
        dropped_messages=value.get("dropped_messages", 0),
        other_model=value.get("other_model"),
    )
