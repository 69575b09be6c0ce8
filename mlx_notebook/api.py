"""The names that `mlx_notebook` exports."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.messages import read_message
from mlx_notebook.chat.options import checked
from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.runtime import runtime
from mlx_notebook.chat.session import Session, sessions
from mlx_notebook.chat.sweeps.run import SweepRun
from mlx_notebook.chat.sweeps.sweep import Sweep
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError, RecordingError, did_you_mean
from mlx_notebook.protocol.events import Status

__all__ = ["ChatError", "RecordingError", "Reply", "Session", "Sweep", "sessions"]


def complete(messages: Iterable[Mapping[str, Any]], **options: Any) -> Reply:
    """A reply to role/content messages, with no session. Cached prefixes are reused all the same."""
    if not isinstance(messages, Iterable) or isinstance(messages, str | Mapping):
        raise ChatError('complete takes a list of messages, such as [{"role": "user", "content": "Hi"}].')
    history, given = tuple(map(read_message, messages)), checked(options)
    if not history:
        raise ChatError("There are no messages. Give at least one.")
    if history[0]["role"] == "system":
        if given.get("system"):
            raise ChatError("There is a system message and a system option. Keep one.")
        given["system"] = ""  # nor does a default one apply
    turn = Turn(Context({}, (Entry(None, history),)), (), given)
    turn.start()
    return turn.reply


def configure(**settings: Any) -> None:
    """Set defaults (model, temp, ...) and limits (cache_bytes, max_batch, ...). None restores one."""
    runtime.configure(settings)


def status() -> Status:
    """The back end, the loaded models, the requests and the cache."""
    return runtime.started_engine.status() if runtime.started_engine else Status()


def unload(model: str | os.PathLike[str] | None = None) -> None:
    """Cancel a model's requests and free it, or every model. Sessions reload it when next used."""
    name = None if model is None else os.fspath(model)
    for work in runtime.unfinished:
        if isinstance(work, SweepRun):
            work.cancel_unsent(name, "its model was unloaded")
    if not (runtime.started_engine and runtime.started_engine.unload(name)) and name is not None:
        loaded = [loaded.name for loaded in status().models]
        raise ChatError(f"{name} is not loaded.{did_you_mean(name, loaded) or ' `%chat status` lists what is.'}")


def record(path: str | os.PathLike[str] | None, mode: str | None = None) -> None:
    """Keep replies in a file, in mode auto, replay or verify. None stops recording."""
    runtime.record(path, mode)
