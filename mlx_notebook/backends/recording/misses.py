"""Saying how a request differs from the nearest recorded one."""

import difflib
import json
from collections.abc import Iterable

from mlx_notebook.backends.recording.entry import Json
from mlx_notebook.formatting import clip

MAX_DIFF_LINES = 24
LINE_WIDTH = 160


def diff_with_nearest(wanted: Json, recorded_lines: Iterable[str]) -> str:
    new = _as_lines(wanted)
    words = set(" ".join(new).split())

    def likeness(lines: list[str]) -> float:
        others = set(" ".join(lines).split())
        return len(words & others) / len(words | others)

    old = max((_as_lines(json.loads(line)["request"]) for line in recorded_lines), key=likeness, default=None)
    if old is None:
        return "The recording is empty."
    diff = difflib.unified_diff(old, new, "nearest recorded request", "this request", n=1, lineterm="")
    lines = [line for line in diff if not line.startswith("@@")]
    more = ["…"] if len(lines) > MAX_DIFF_LINES else []
    return "\n".join(lines[:MAX_DIFF_LINES] + more)


def _as_lines(request: Json) -> list[str]:
    lines = [f"{key}: {request[key]}" for key in ("model", "revision", "adapter") if key in request]
    lines += [clip(f"{key}: {json.dumps(value)}", 4 * LINE_WIDTH) for key, value in sorted(request["options"].items())]
    for message in request["messages"]:
        for line in message["content"].split("\n"):
            # In pieces, so that a change deep in a long line is not clipped away.
            pieces = [line[at : at + LINE_WIDTH] for at in range(0, len(line), LINE_WIDTH)] or [""]
            lines += [f"{message['role']}: {piece}" for piece in pieces]
    return lines
