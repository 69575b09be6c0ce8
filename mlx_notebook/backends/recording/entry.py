"""One line of a recording: a request and its finished reply."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, get_args

from mlx_notebook.protocol.events import Alternative, Delta, Event, Finished, Started, Token
from mlx_notebook.protocol.messages import to_json
from mlx_notebook.protocol.request import Cause, Options, Request

Json = dict[str, Any]
_DEFAULTS = asdict(Options())


def describe(request: Request, model: str, adapter: str | None) -> Json:
    """The request as it is keyed. Defaults are left out, so that a new option changes no old key."""
    options = {key: value for key, value in asdict(request.options).items() if value != _DEFAULTS[key]}
    named = {"model": model, "revision": request.model.revision, "adapter": adapter}
    given = {key: value for key, value in named.items() if value is not None}
    return {**given, "messages": list(map(to_json, request.messages)), "options": options}


def key_of(described: Json) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def weights(revision: str | None, fingerprint: str | None) -> Json:
    """What made a reply: the Hub commit, and the fingerprint of any local files."""
    return {key: value for key, value in (("revision", revision), ("fingerprint", fingerprint)) if value}


def from_events(described: Json, fingerprint: str | None, events: list[Event]) -> Json:
    started = next(event for event in events if isinstance(event, Started))
    finished = next(event for event in events if isinstance(event, Finished))
    deltas = [event for event in events if isinstance(event, Delta)]
    return {
        "request": described,
        "text": "".join(delta.text for delta in deltas),
        "thinking": "".join(delta.thinking for delta in deltas),
        "finish": finished.cause,
        "spacing": list(finished.spacing),
        "weights": weights(finished.revision, fingerprint),
        "prompt_ids": list(started.prompt_ids),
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
    """`finished` says how the reply was obtained. The rest of it comes from the entry."""
    prompt = tuple(entry["prompt_ids"])
    lead = entry["request"]["options"].get("prefill", "")
    yield Started(prompt, len(prompt), f"The reply was {finished.source} from a recording.", lead)
    for id, text, logprob, top in entry["tokens"]:
        yield Delta(token=Token(id, text, logprob, tuple(Alternative(*other) for other in top)))
    yield Delta(entry["text"], entry["thinking"])
    revision = entry["weights"].get("revision")
    yield Finished(entry["finish"], revision, tuple(entry["spacing"]), finished.margin, finished.source)


def is_whole(entry: Any) -> bool:
    def is_token(token: Any) -> bool:
        return _is_id(token[0]) and isinstance(token[1], str) and isinstance(token[2], int | float)

    try:
        shapes = {"request": dict, "text": str, "thinking": str, "spacing": list, "weights": dict}
        return (
            all(isinstance(entry[key], kind) for key, kind in shapes.items())
            and isinstance(entry["request"]["options"], dict)
            and all(isinstance(m["role"] + m["content"], str) for m in entry["request"]["messages"])
            and entry["finish"] in get_args(Cause)
            and all(map(_is_id, entry["prompt_ids"]))
            and len(entry["tokens"]) > 0
            and all(len(t) == 4 and is_token(t) and all(len(o) == 3 for o in t[3]) for t in entry["tokens"])
        )
    except (KeyError, TypeError, IndexError):
        return False


def _is_id(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < 2**31


def to_line(entry: Json) -> str:
    return json.dumps(entry, ensure_ascii=False, separators=(",", ":"))
