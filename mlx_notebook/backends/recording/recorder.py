"""A Backend that answers from a recording where it can, and asks the engine where it may."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from mlx_notebook.backends.recording import entry, environment
from mlx_notebook.backends.recording.file import RecordingFile
from mlx_notebook.backends.recording.in_flight import InFlight
from mlx_notebook.backends.recording.misses import diff_with_nearest
from mlx_notebook.backends.recording.verification import verify
from mlx_notebook.protocol.backend import Backend, Cancel, Capabilities, Emit, Feature
from mlx_notebook.protocol.errors import ChatError, RecordingError, as_chat_error
from mlx_notebook.protocol.events import Ending, Event, Failed, Finished
from mlx_notebook.protocol.request import Request
from mlx_notebook.storage.fingerprint import fingerprint

DEFAULT_TOLERANCE = 1.0  # logits; docs/recordings.md has the calibration
EXPLAINED_MISSES = 25  # each reads the whole recording, and a sweep can miss thousands of times
REFUSALS = {
    Feature.DEFAULT_MODEL: RecordingError(
        "A recording needs a named model, as the default differs between machines. "
        "Set `%config ChatMagics.model`, or pass --model."
    ),
    Feature.RANDOM_SEED: RecordingError("A random seed cannot be replayed. Give a number, or run `%chat record off`."),
}


class Recorder:
    def __init__(
        self,
        path: str,
        mode: str | None,
        today: date,
        engine: Callable[[], Backend],
        tolerance: Callable[[], float],
    ) -> None:
        self.mode = _choose_mode(mode)
        features = frozenset() if self.mode == "replay" else frozenset([Feature.TOKEN_LABELS])
        self.capabilities = Capabilities(features, REFUSALS)
        self._engine, self._tolerance = engine, tolerance
        self._file = RecordingFile(Path(path).expanduser().resolve(), today)
        self._refresh = os.environ.get(environment.REFRESH)
        self._staged: dict[str, str] = {}  # under refresh, which writes the file only if all goes well
        self._folders: dict[str, Path] = {}
        self._misses = 0
        self._in_flight = InFlight()
        if self.mode != "auto" and not self._file.path.exists():
            raise RecordingError(
                f"{path} does not exist, and {self.mode} mode never writes. "
                "Create it with `mlx-notebook refresh NOTEBOOK`, and commit it."
            )
        try:
            self._file.read()
        except RecordingError:
            if self._refresh != "regenerate":  # which is how a damaged file is replaced
                raise
        self._journal({"event": "opened"})

    @property
    def today(self) -> date:
        return self._file.day

    def matches(self, other: "Recorder") -> bool:
        return (self._file.path, self.mode, self.today) == (other._file.path, other.mode, other.today)

    def flush(self) -> None:
        self._file.flush()

    def submit(self, request: Request, emit: Emit) -> Cancel:
        model = request.model
        adapter = model.adapter_path and self._portable(model.adapter_path)
        described = entry.describe(request, self._portable(model.name), adapter)
        key = entry.key_of(described)
        lines = {} if self._refresh == "regenerate" else self._file.read()
        line = self._staged.get(key) or lines.get(key)
        recorded = json.loads(line) if line else None
        weights = None if self.mode == "replay" else fingerprint(model)
        if recorded and self.mode == "verify":
            return self._verify(request, recorded, weights, emit)
        if recorded and (weights is None or weights == recorded["weights"].get("fingerprint")):
            self._show(recorded, Finished("end", source="replayed"), emit)
        elif self.mode == "auto":
            waiting = self._in_flight.join(key, lambda: self.submit(request, emit), emit)
            return waiting or self._generate(request, described, weights, emit)
        else:
            emit(Failed(self._miss(described, lines)))
        return lambda: None

    def _generate(self, request: Request, described: entry.Json, weights: str | None, emit: Emit) -> Cancel:
        events: list[Event] = []
        key, cancelled = entry.key_of(described), False

        def receive(event: Event) -> None:
            events.append(event)
            if isinstance(event, Finished) and not cancelled:
                try:
                    self._keep(entry.from_events(described, weights, events))
                except Exception as error:
                    event = Failed(as_chat_error(error, "Recording the reply"))
            emit(event)
            if isinstance(event, Ending):
                self._in_flight.land(key)

        def cancel() -> None:
            nonlocal cancelled
            cancelled = True
            cancel_in_engine()

        try:
            cancel_in_engine = self._engine().submit(request, receive)
        except BaseException:
            self._in_flight.land(key)
            raise
        return cancel

    def _keep(self, new: entry.Json) -> None:
        key, line = entry.key_of(new["request"]), entry.to_line(new)
        if self._refresh:
            self._staged[key] = line
        else:
            self._file.add(key, line)
        self._journal({"event": "generated"}, new)

    def _verify(self, request: Request, recorded: entry.Json, weights: str | None, emit: Emit) -> Cancel:
        def passed(finished: Finished) -> None:
            same_weights = entry.weights(finished.revision, weights) == recorded["weights"]
            self._show(recorded, finished, emit, same_weights)

        return verify(self._engine(), request, recorded, self._tolerance(), self._file.path.name, emit, passed)

    def _show(self, recorded: entry.Json, finished: Finished, emit: Emit, same_weights: bool = True) -> None:
        self._journal({"event": finished.source, "margin": finished.margin, "same_weights": same_weights}, recorded)
        for event in entry.to_events(recorded, finished):
            emit(event)

    def _miss(self, described: entry.Json, lines: dict[str, str]) -> RecordingError:
        self._misses += 1
        diff = diff_with_nearest(described, list(lines.values())) if self._misses <= EXPLAINED_MISSES else ""
        return RecordingError(
            f"This request is not in {self._file.path.name}, and {self.mode} mode generates nothing. "
            f"To record it, run `mlx-notebook refresh NOTEBOOK`.\n{diff}".rstrip()
        )

    def _portable(self, name: str) -> str:
        """A folder's name with nothing of this machine in it."""
        path = Path(name).expanduser()
        if not path.is_absolute():
            return name
        path, home = path.resolve(), self._file.path.parent
        portable = path.relative_to(home).as_posix() if path.is_relative_to(home) else f".../{path.name}"
        if self._folders.setdefault(portable, path) != path:
            raise RecordingError(
                f"A recording cannot tell {path} from {self._folders[portable]}. Use relative paths, or rename one."
            )
        return portable

    def _journal(self, record: dict[str, Any], used: entry.Json | None = None) -> None:
        if journal := os.environ.get(environment.JOURNAL):
            if self._refresh:
                record |= {"file": str(self._file.path), "date": self.today.isoformat(), "entry": used}
            with suppress(FileNotFoundError), open(journal, "ab", buffering=0) as file:
                file.write(json.dumps(record).encode() + b"\n")


def _choose_mode(asked: str | None) -> str:
    default = os.environ.get(environment.DEFAULT_MODE) or environment.process_default_mode
    override = os.environ.get(environment.MODE) or None
    for mode, source in (
        (asked, "The mode"),
        (override, environment.MODE),
        (default, environment.DEFAULT_MODE),
    ):
        if mode is not None and mode not in environment.MODES:
            raise ChatError(f"{source} must be auto, replay or verify, not {mode!r}.")
    return override or asked or default
