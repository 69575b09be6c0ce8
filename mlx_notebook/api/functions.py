"""The names that `mlx_notebook` exports."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from mlx_notebook.api.prompt import Prompt
from mlx_notebook.api.session import Session, sessions
from mlx_notebook.api.sweep import Sweep
from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.messages import make_message, read_message, with_images_first
from mlx_notebook.chat.options.resolution import checked
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.protocol.backend import Status
from mlx_notebook.protocol.errors import ChatError, RecordingError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.store.runs import kept

if TYPE_CHECKING:
    from mlx_notebook.server.server import Server

__all__ = ["ChatError", "Prompt", "RecordingError", "Reply", "Session", "Sweep", "sessions"]

_NOT_FOR_TEXT = {
    **dict.fromkeys(("system", "think", "template_arg", "overflow"), "Remove it, or give a list of messages"),
    **dict.fromkeys(("tools", "images"), "Give a list of messages"),
    "prefill": "Add it to the text",
    "among": "Use choice, or give a list of messages",
}


def complete(messages: Iterable[Mapping[str, Any]] | str, **options: Any) -> Reply:
    """A reply to role/content messages, with no session. Cached prefixes are reused all the same.

    Text in place of messages is continued as it is, with no chat template.
    """
    if isinstance(messages, str):
        return _continue(messages, checked(options))
    if not isinstance(messages, Iterable) or isinstance(messages, Mapping):
        raise ChatError('complete takes text or a list of messages, such as [{"role": "user", "content": "Hi"}].')
    history, given = tuple(map(read_message, messages)), checked(options)
    if not history:
        raise ChatError("There are no messages. Give at least one.")
    if history[0].role == "system":
        if given.get("system"):
            raise ChatError("There is a system message and a system option. Keep one.")
        given["system"] = ""  # The messages have their own, so the default system prompt must not apply.
    return _ask((*history[:-1], with_images_first(history[-1], given.get("images", ()))), given)


def _continue(text: str, given: dict[str, Any]) -> Reply:
    if not text:
        raise ChatError("The text is empty. Give the start that the model should continue.")
    for name, remedy in _NOT_FOR_TEXT.items():
        if name in given:
            raise ChatError(f"Text is continued with no chat template, so {name} cannot apply. {remedy}.")
    # The user's defaults for conversations do not apply either.
    neutral: dict[str, Any] = {"system": "", "think": None, "template_arg": {}, "overflow": "error"}
    return _ask((make_message("user", text),), given | neutral | {"task": "continue"})


def _ask(history: tuple[Message, ...], given: dict[str, Any]) -> Reply:
    turn = Conversation.of({}, (Entry(history),)).plan_turn(default_runtime, (), given)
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


def forget() -> None:
    """Delete the disk cache and this folder's kept runs, from which prompts and their replies could be recovered."""
    kept.forget(kept.folder_here())
    default_runtime.router.engine().forget()


def runs() -> Any:
    """This folder's kept runs, newest first, as a DataFrame under the numbers that `Sweep.load` takes."""
    columns = ["number", "when", "model", "prompt", "rows", "ran", "pass_rate", "ended"]
    frame = import_pandas("runs").DataFrame(kept.list_runs(kept.folder_here()), columns=columns)
    return frame.astype({"pass_rate": float}).set_index("number")


def serve(port: int = 0) -> "Server":
    """Start an OpenAI-compatible endpoint on loopback, or give the one that is running. Port 0 takes any that is free.

    The result has `base_url`, `api_key` and `close()`.
    """
    from mlx_notebook.server.server import start_once

    return start_once(default_runtime, port)


def record(path: str | os.PathLike[str] | None, mode: str | None = None) -> None:
    """Keep replies in a file, in mode auto, replay or verify. None stops recording."""
    default_runtime.record(path, mode)
