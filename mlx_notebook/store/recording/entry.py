"""An entry of a recording: the JSON of a `Result`, with its described request under "request".

The file keeps any further key of an entry, and any further item of an alternative, as it is.
"""

import json
import math
from typing import Any, get_args

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import checked_call
from mlx_notebook.protocol.request import Cause
from mlx_notebook.protocol.result import Json


def is_whole(entry: Any) -> bool:
    """Whether a value read from a file has all that a request and a finished `Result` need."""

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
