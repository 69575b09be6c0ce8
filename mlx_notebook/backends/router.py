"""Choosing the back end for a request, and refusing what that back end cannot do."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import date

from mlx_notebook.backends.recording.recorder import Behind, Recorder
from mlx_notebook.backends.recording.verification import at_commit
from mlx_notebook.backends.remote.backend import RemoteBackend
from mlx_notebook.backends.reuse import Reusing
from mlx_notebook.forks import parent_ran_mlx
from mlx_notebook.interrupts import StateLock
from mlx_notebook.protocol.backend import Backend, EngineSettings, Feature, LocalBackend, Status
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Ending, Finished
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.store.runs.run_store import RunStore
from mlx_notebook.store.store import Store

FORKED = (
    "This process was forked from one that had used MLX, which does not survive a fork. Send the request "
    'from the parent, or start workers with multiprocessing.get_context("spawn").'
)


def _start_mlx_engine(settings: EngineSettings) -> LocalBackend:
    # The import waits until now because replaying a recording must work without mlx.
    from mlx_notebook.engine.backend import Engine

    return Engine(settings)


class Router:
    """Sends requests through the recording if there is one, and otherwise to a server or the local engine."""

    def __init__(self) -> None:
        self.started_engine: LocalBackend | None = None
        self.engine_settings = EngineSettings()
        self.remote = RemoteBackend(self.engine_settings.max_batch)
        self.recorder: Recorder | None = None
        # Chat templates can print the date. If it moved at midnight, no cached prefix would match any more.
        self.first_day = date.today()
        self._starting = StateLock()  # It keeps two threads from each starting an engine.
        self._has_used_mlx = self._parent_used_mlx = False
        self._parents_engines: list[LocalBackend] = []  # Freeing one would call into MLX, so they are kept.

    @property
    def today(self) -> date:
        """The date that chat templates see."""
        return self.recorder.today if self.recorder else self.first_day

    def with_this_recording(self) -> "Router":
        """A router that shares this one's back ends, but stays with the recording that is on now, or with none."""
        view = copy.copy(self)
        view.engine = self.engine  # type: ignore[method-assign]
        return view

    def route(self, needs: Iterable[Feature] = (), base_url: str | None = None, memory: Store | None = None) -> Backend:
        """The back end for a request made now. Raises ChatError if it lacks a feature that the request needs.

        `memory` has the replies of earlier runs. A recording is asked first, and in auto mode gains a sweep's.
        """
        backend = self.recorder or self.generator(base_url)
        for feature in needs:
            if base_url:  # A recording can do no more than the server behind it.
                self.remote.capabilities.require(feature)
            backend.capabilities.require(feature)
        if self.recorder:
            return Behind(self.recorder, memory) if isinstance(memory, RunStore) else backend
        return Reusing(memory, backend) if memory else backend

    def generator(self, base_url: str | None) -> Backend:
        return self.remote if base_url else self.engine()

    def engine(self) -> LocalBackend:
        """The local engine, which starts on first use."""
        if engine := self.started_engine:
            return engine
        if self._parent_used_mlx or (not self._has_used_mlx and parent_ran_mlx()):
            raise ChatError(FORKED)
        with self._starting:
            self._has_used_mlx = True
            self.started_engine = self.started_engine or _start_mlx_engine(self.engine_settings)
            return self.started_engine

    def default_model(self, base_url: str | None = None) -> str:
        """The model for a request that names none. Raises ChatError where one must be named."""
        self.route([Feature.DEFAULT_MODEL], base_url)
        return self.engine().default_model

    def token_labels(self, model: ModelSpec, ids: list[int], ending: Ending | None) -> list[str] | None:
        """The text of each token in a reply that ended with `ending`, or None where there is no tokenizer to ask."""
        if Feature.TOKEN_LABELS not in self.route().capabilities.features:
            return None
        if isinstance(ending, Finished) and ending.source not in ("generated", "reused"):
            model = at_commit(model, ending.revision)
        return self.engine().token_labels(model, ids)

    def status(self, start_engine: bool = False) -> Status:
        """The engine's state. Even with `start_engine`, a replay starts none, since it must work without mlx."""
        is_replaying = self.recorder is not None and self.recorder.mode == "replay"
        engine = self.engine() if start_engine and not is_replaying else self.started_engine
        return replace(engine.status() if engine else Status(), servers=self.remote.status())

    def configure(self, settings: EngineSettings) -> None:
        self.engine_settings, self.remote.max_open = settings, settings.max_batch
        if self.started_engine:
            self.started_engine.configure(settings)

    def record(self, path: str | None, mode: str | None, tolerance: Callable[[], float]) -> None:
        """Send later requests through the recording at `path`, or through none."""
        recorder = None if path is None else Recorder(path, mode, self.first_day, self.generator, tolerance)
        if self.recorder:
            self.recorder.flush()
        # Naming the same recording again keeps its recorder, which knows what is being generated for it.
        if not (recorder and self.recorder and recorder.matches(self.recorder)):
            self.recorder = recorder

    def after_fork(self) -> None:
        """In a forked child, let go of all that depends on the parent's threads. A recording still answers."""
        if self.started_engine:
            self._parents_engines.append(self.started_engine)
        self._parent_used_mlx = self._has_used_mlx or bool(self._parents_engines)
        self.started_engine = None
        self.remote.after_fork()
        if self.recorder:
            self.recorder.after_fork()

    def close(self) -> None:
        """End the engine and finish writing the recording. The next request starts a new engine."""
        with self._starting:
            engine, self.started_engine = self.started_engine, None
        if engine:
            engine.close()
        self.remote.close()
        if self.recorder:
            self.recorder.flush()
