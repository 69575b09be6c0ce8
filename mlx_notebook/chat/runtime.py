"""What the sessions of one process share: their defaults, their back ends and their pending work."""

import atexit
import copy
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from mlx_notebook.backends.recording.recorder import DEFAULT_TOLERANCE
from mlx_notebook.backends.router import Router
from mlx_notebook.chat.options import checks
from mlx_notebook.chat.options.declarations import OPTIONS, SETTINGS, Group
from mlx_notebook.chat.options.resolution import checked, main_name, origin
from mlx_notebook.chat.pending import PendingWork
from mlx_notebook.chat.replies.feed import follow_ups
from mlx_notebook.interrupts import StateLock, uninterrupted
from mlx_notebook.protocol.backend import EngineSettings
from mlx_notebook.protocol.errors import ChatError, did_you_mean


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=1)


class Runtime:
    def __init__(self) -> None:
        self.defaults: dict[str, Any] = {}
        self.router = Router()
        self.pending = PendingWork()
        self.notify: Callable[[str], None] = _warn  # tells the user of a back end's notice
        # One lock guards every history, because a fork or a notebook's order changes several at once.
        self.history_lock = StateLock()

    def as_it_is_now(self) -> "Runtime":
        """A view of it that keeps the present defaults and recording, whatever is changed later."""
        view = copy.copy(self)  # `configure` replaces the defaults, and never changes them in place.
        view.router = self.router.with_this_recording()
        return view

    @uninterrupted()
    def configure(self, changes: Mapping[str, Any]) -> None:
        """Change defaults and the engine's settings. None restores a setting's default."""
        values, named = checked(changes, SETTINGS), set(map(main_name, changes))
        # A key that was set before any address belongs to the first one.
        if "base_url" in named and origin(self.defaults.get("base_url")) not in (None, origin(values.get("base_url"))):
            named.add("api_key_env")
        self.defaults = {name: value for name, value in self.defaults.items() if name not in named}
        self.defaults |= {name: value for name, value in values.items() if OPTIONS[name].group is not Group.ENGINE}
        for_engine = {f.name: values.get(f.name, f.default) for f in fields(EngineSettings) if f.name in named}
        if for_engine:
            self.router.configure(replace(self.router.engine_settings, **for_engine))

    def record(self, path: Any, mode: str | None) -> None:
        """Start a recording, or stop it if `path` is None."""
        path = None if path is None else checks.check_value("The recording", path, checks.name)
        self.router.record(path, mode, lambda: float(self.defaults.get("verify_tolerance", DEFAULT_TOLERANCE)))

    @uninterrupted()
    def unload(self, name: str | None) -> None:
        """Cancel a model's requests and free it, or every model."""
        # Rows that a sweep has yet to send go first: one that started later would load the model again.
        for work in self.pending:
            work.cancel_unsent(name, "its model was unloaded")
        engine = self.router.started_engine
        was_loaded = engine and engine.unload(name)
        follow_ups.drain()
        if not was_loaded and name is not None:
            loaded = [model.name for model in self.router.status().models]
            raise ChatError(f"{name} is not loaded.{did_you_mean(name, loaded) or ' `%chat status` lists what is.'}")

    @uninterrupted()
    def shut_down(self, note: str = "the engine was closed") -> None:
        """End every reply and thread. Sessions stay, and the next request starts a new engine."""
        self.pending.cancel(note)
        self.router.close()
        follow_ups.finish()


# Only the entry points use this: the public classes and functions, the IPython extension and the command.
default_runtime = Runtime()
atexit.register(default_runtime.shut_down, "the kernel has gone")
os.register_at_fork(after_in_child=default_runtime.router.after_fork)
