"""The names that `mlx_notebook` exports."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from mlx_notebook.chat.context import Context, Entry
from mlx_notebook.chat.messages import read_message
from mlx_notebook.chat.options.resolution import checked
from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.chat.session import Session, sessions
from mlx_notebook.chat.sweeps.sweep import Sweep
from mlx_notebook.protocol.backend import Status
from mlx_notebook.protocol.errors import ChatError, RecordingError

__all__ = ["ChatError", "RecordingError", "Reply", "Session", "Sweep", "sessions"]


def complete(messages: Iterable[Mapping[str, Any]], **options: Any) -> Reply:
    """A reply to role/content messages, with no session. Cached prefixes are reused all the same."""
    if not isinstance(messages, Iterable) or isinstance(messages, str | Mapping):
        raise ChatError('complete takes a list of messages, such as [{"role": "user", "content": "Hi"}].')
    history, given = tuple(map(read_message, messages)), checked(options)
    if not history:
        raise ChatError("There are no messages. Give at least one.")
    if history[0].role == "system":
        if given.get("system"):
            raise ChatError("There is a system message and a system option. Keep one.")
        given["system"] = ""  # The messages have their own, so the default system prompt must not apply.
    turn = Context({}, (Entry(history),)).plan_turn(default_runtime, (), given)
    turn.start()
    return turn.reply


def configure(**settings: Any) -> None:
    """Set defaults (model, temp, ...) and limits (cache_bytes, max_batch, ...). None restores one."""
    default_runtime.configure(settings)


def status() -> Status:
    """The back end, the loaded models, the requests and the cache."""
    return default_runtime.router.status()


def unload(model: str | os.PathLike[str] | None = None) -> None:
    """Cancel a model's requests and free it, or every model. Sessions reload it when next used."""
    default_runtime.unload(None if model is None else os.fspath(model))


def record(path: str | os.PathLike[str] | None, mode: str | None = None) -> None:
    """Keep replies in a file, in mode auto, replay or verify. None stops recording."""
    default_runtime.record(path, mode)
