"""What one process shares: its defaults, its engine and its recording."""

import atexit
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from datetime import date
from typing import Any, Protocol

from mlx_notebook.backends.recording.recorder import DEFAULT_TOLERANCE, Recorder
from mlx_notebook.chat import options
from mlx_notebook.chat.pending import Unfinished
from mlx_notebook.protocol.events import Backend, Status
from mlx_notebook.protocol.request import EngineSettings, ModelSpec

ENGINE_CHECKS: dict[str, options.Check] = {
    "cache_bytes": options.number(0, whole=True),
    "max_batch": options.number(1, 256, whole=True),
    "trust_remote_code": options.switch,
    "drafts": options.switch,
}
PER_TURN_ONLY = ("prefill", "no_think", "schema", "regex", "choice")
SETTING_CHECKS = {
    **{key: check for key, check in options.CHECKS.items() if key not in PER_TURN_ONLY},
    **ENGINE_CHECKS,
    "verify_tolerance": options.number(0),
}


class Engine(Backend, Protocol):
    @property
    def default_model(self) -> str: ...
    def token_labels(self, model: ModelSpec, ids: list[int]) -> list[str]: ...
    def configure(self, settings: EngineSettings) -> None: ...
    def status(self) -> Status: ...
    def unload(self, name: str | None) -> bool: ...
    def close(self) -> None: ...


def _make_engine(settings: EngineSettings) -> Engine:
    from mlx_notebook.engine.backend import Engine  # here, as replaying a recording must not import mlx

    return Engine(settings)


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=1)


class Runtime:
    def __init__(self) -> None:
        self.defaults: dict[str, Any] = {}
        self.engine_settings = EngineSettings()
        self.recorder: Recorder | None = None
        self.make_engine: Callable[[EngineSettings], Engine] = _make_engine
        self.notify: Callable[[str], None] = _warn
        self.started_engine: Engine | None = None
        self._first_day = date.today()  # a date that moved at midnight would lose every cache
        self._lock = threading.Lock()
        self.unfinished = Unfinished()

    @property
    def today(self) -> date:
        return self.recorder.today if self.recorder else self._first_day

    def engine(self) -> Engine:
        with self._lock:
            self.started_engine = self.started_engine or self.make_engine(self.engine_settings)
            return self.started_engine

    def configure(self, changes: Mapping[str, Any]) -> None:
        """None restores a setting's default."""
        values = options.checked(changes, SETTING_CHECKS)
        named = {options.ALIASES.get(key, key) for key in changes}
        self.defaults = {key: value for key, value in self.defaults.items() if key not in named}
        self.defaults |= {key: value for key, value in values.items() if key not in ENGINE_CHECKS}
        for_engine = {f.name: values.get(f.name, f.default) for f in fields(EngineSettings) if f.name in named}
        self.engine_settings = replace(self.engine_settings, **for_engine)
        if for_engine and self.started_engine:
            self.started_engine.configure(self.engine_settings)

    def record(self, path: Any, mode: str | None) -> None:
        recorder = None
        if path is not None:
            recorder = Recorder(path, mode, self._first_day, self.engine, self._tolerance)
        if self.recorder:
            self.recorder.flush()
        # Running the same `%chat record` again changes nothing, so re-runs stay instant.
        if not (recorder and self.recorder and recorder.matches(self.recorder)):
            self.recorder = recorder

    def shut_down(self) -> None:
        """End every reply and thread. Sessions stay, and the next request starts a new engine."""
        self.unfinished.cancel("the engine was closed")
        with self._lock:
            engine, self.started_engine = self.started_engine, None
        if engine:
            engine.close()
        if self.recorder:
            self.recorder.flush()

    def _tolerance(self) -> float:
        return float(self.defaults.get("verify_tolerance", DEFAULT_TOLERANCE))


runtime = Runtime()
atexit.register(runtime.shut_down)
