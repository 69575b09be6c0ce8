"""An entry of a recording: a request and its finished reply, as JSON values.

To record something new, give it a key in `from_events`, leave that out when it is empty, and read it with a default
in `to_events`. The file keeps any further key of an entry, and any further item of an alternative, as it is.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import asdict, astuple, replace
from typing import Any, get_args

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Alternative, Called, Counted, Delta, Event, Finished, Started, Token, Usage
from mlx_notebook.protocol.messages import ToolCall, checked_call, to_json
from mlx_notebook.protocol.request import Cause, Options, Request
from mlx_notebook.protocol.scores import Scores

Json = dict[str, Any]
_DEFAULTS = asdict(Options())


def describe(request: Request, model: str, adapter: str | None) -> Json:
    """The request as it is keyed. Defaults are left out, so that a new option changes no old key."""
    options = {key: value for key, value in asdict(request.options).items() if value != _DEFAULTS[key]}
    options.pop("enforced_schema", None)
    if request.tools:
        options["tools"] = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
    if request.requires_call:
        options["require_tool"] = True
    named = {"model": model, "revision": request.model.revision, "adapter": adapter}
    # A hash tells two servers apart, and leaves the file with no address that a prompt could be sent to.
    if url := request.model.base_url:
        named["server"] = hashlib.sha256(url.encode()).hexdigest()[:12]
    given = {key: value for key, value in named.items() if value is not None}
    return {**given, "messages": list(map(to_json, request.messages)), "options": options}


def key_of(described: Json) -> str:
    """What a request is looked up by. Committed files depend on it, so it must never change."""
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def weights(revision: str | None, fingerprint: str | None) -> Json:
    """What made a reply: the Hub commit, and the fingerprint of any local files."""
    return {key: value for key, value in (("revision", revision), ("fingerprint", fingerprint)) if value}


def from_events(described: Json, fingerprint: str | None, events: list[Event]) -> Json:
    """The entry for a request whose events ran to Finished."""
    started = next(event for event in events if isinstance(event, Started))
    finished = next(event for event in events if isinstance(event, Finished))
    deltas = [event for event in events if isinstance(event, Delta)]
    calls = [asdict(call) for event in events if isinstance(event, Called) for call in event.calls]
    counted = [event.usage for event in events if isinstance(event, Counted)]
    # JSON has no infinity, so a text that was ruled out has null.
    scores = [score if math.isfinite(score) else None for score in finished.scores]
    return {
        "request": described,
        "text": "".join(delta.text for delta in deltas),
        "thinking": "".join(delta.thinking for delta in deltas),
        "finish": finished.cause,
        **({"tool_calls": calls} if calls else {}),
        **({"scores": scores} if scores else {}),
        **({"dropped_messages": finished.dropped_messages} if finished.dropped_messages else {}),
        **({"other_model": finished.other_model} if finished.other_model else {}),
        **({"usage": list(astuple(counted[-1]))} if counted else {}),
        "spacing": list(finished.spacing),
        "weights": weights(finished.revision, fingerprint),
        "prompt_ids": list(started.prompt_ids or ()),
        "tokens": [
            [
                token.id,
                token.text,
                token.logprob,
                [[other.id, other.text, other.logprob] for other in token.top],
            ]
            for delta in deltas
            if (token := delta.token)
        ],
    }


def to_events(entry: Json, finished: Finished) -> Iterator[Event]:
    """The entry as a back end's events. The last one takes its source and margin from `finished`."""
    prompt = tuple(entry["prompt_ids"])
    lead = entry["request"]["options"].get("prefill", "")
    note = f"The reply was {finished.source} from a recording."
    yield Started(None if "usage" in entry else prompt, len(prompt), note, lead)
    for token in tokens_of(entry):
        yield Delta(token=token)
    yield Delta(entry["text"], entry["thinking"])
    if "usage" in entry:
        yield Counted(Usage(*entry["usage"]))
    if calls := entry.get("tool_calls"):
        yield Called(tuple(ToolCall(**call) for call in calls))
    yield replace(
        finished,
        cause=entry["finish"],
        revision=entry["weights"].get("revision"),
        spacing=tuple(entry["spacing"]),
        scores=scores_of(entry),
        dropped_messages=entry.get("dropped_messages", 0),
        other_model=entry.get("other_model"),
    )


def scores_of(entry: Json) -> Scores:
    return tuple(-math.inf if score is None else score for score in entry.get("scores", ()))


def tokens_of(entry: Json) -> list[Token]:
    return [
        Token(id, text, logprob, tuple(Alternative(*other) for other in top))
        for id, text, logprob, top in entry["tokens"]
    ]


def is_whole(entry: Any) -> bool:
    """Whether a value read from a file has all that the other functions here rely on."""

    def is_token(token: Any) -> bool:
        has_id = _is_id(token[0]) or (token[0] is None and "server" in entry["request"])
        return has_id and isinstance(token[1], str) and isinstance(token[2], int | float)

    try:
        shapes = {"request": dict, "text": str, "thinking": str, "spacing": list, "weights": dict}
        return (
            all(isinstance(entry[key], kind) for key, kind in shapes.items())
            and isinstance(entry["request"]["options"], dict)
            and len(entry["request"]["messages"]) > 0
            and all(isinstance(each["role"] + each["content"], str) for each in entry["request"]["messages"])
            and _has_its_scores(entry)
            and all(checked_call(**call).arguments == call["arguments"] for call in entry.get("tool_calls", ()))
            and entry["finish"] in get_args(Cause)
            and all(map(_is_id, entry["prompt_ids"]))
            and _has_its_counts(entry)
            and _is_id(entry.get("dropped_messages", 0))
            and all(len(token) == 4 and is_token(token) for token in entry["tokens"])
            and all(len(other) == 3 and is_token(other) for token in entry["tokens"] for other in token[3])
        )
    except (KeyError, TypeError, IndexError, ChatError):
        return False


def _has_its_counts(entry: Json) -> bool:
    """A server's reply has the three counts of `Usage`. Any other has tokens, unless it only counted its prompt."""
    if "server" in entry["request"]:
        return len(entry["usage"]) == 3 and all(count is None or _is_id(count) for count in entry["usage"])
    return "usage" not in entry and bool(entry["tokens"]) != (entry["request"]["options"].get("task") == "count")


def _has_its_scores(entry: Json) -> bool:
    """Whether it has one score for each text of `among`, which for most entries is none."""
    scores = entry.get("scores", [])
    numbers = [score for score in scores if score is not None]
    is_complete = len(scores) == len(entry["request"]["options"].get("among", ()))
    return is_complete and bool(numbers) == bool(scores) and all(map(math.isfinite, numbers))


def _is_id(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < 2**31


def to_line(value: Any) -> str:
    """Compact JSON that can be saved as UTF-8: the only characters beyond ASCII that it escapes are lone surrogates."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace").decode()
