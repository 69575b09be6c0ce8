"""Runs in the notebook's kernel, between its cells, and writes down the replies and sweeps of each."""

import json
from pathlib import Path
from typing import Any

from mlx_notebook.chat.pending import PendingWork, Work
from mlx_notebook.chat.replies.check_log import current_check
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps import sweep_file
from mlx_notebook.sweeps.inputs.grid import Combination
from mlx_notebook.sweeps.results.changes import asked_with
from mlx_notebook.sweeps.rows.row import SweepRow, model_and_system
from mlx_notebook.sweeps.running.run import SweepRun

_started: list[Work] = []


class _Watched(PendingWork):
    def add(self, work: Work) -> None:
        """A sweep's rows, and what its check asks of a judge, are part of that sweep."""
        if not (
            current_check.get() or (isinstance(work, Turn) and (work.is_background or work.options.task == "count"))
        ):
            _started.append(work)
        super().add(work)


def _refuse(base_url: str | None) -> Any:
    raise ChatError("diff asks no model, and this has no recording. Add `%chat record FILE` to the first cell.")


def begin() -> None:
    default_runtime.pending = _Watched()
    default_runtime.router.generator = _refuse  # type: ignore[method-assign]


def write(prefix: str) -> None:
    """Write a file for each sweep that has started since the last call, and one for all the replies."""
    replies = []
    for number, work in enumerate(_started):
        work.wait()
        if isinstance(work, SweepRun):
            if error := work.errors.of_a_recording.first:
                raise error
            sweep_file.save(work, f"{prefix}-{number:06}.sweep")
        elif isinstance(work, Turn):
            replies.append(_described(work))
    Path(f"{prefix}.replies").write_text(json.dumps(replies))
    _started.clear()


def _described(turn: Turn) -> dict[str, Any]:
    row = SweepRow(0, Combination({}, {}), turn.reply, turn.feed, turn)
    row.asked_with = model_and_system(turn) | {"system": turn.system}
    messages = turn.messages or turn.past.messages(None)
    asked = {
        "prompt": "\n".join(message.shown for message in messages),
        **asked_with(row),
        "tools": list(turn.functions) or None,
    }
    asked["examples"] = "\n".join(message.shown for message in turn.examples) or None
    return {"asked": asked, "reply": f"[Failed: {turn.feed.error}]" if turn.feed.error else turn.reply.partial_text}
