"""A Backend that puts a recording in front of the engine or a server, in one of three modes."""

import functools
import os
from collections.abc import Callable
from datetime import date
from pathlib import Path

from mlx_notebook.backends.recording import environment
from mlx_notebook.backends.recording.postponing import Gate, postpone
from mlx_notebook.backends.recording.verification import verify
from mlx_notebook.backends.reuse import replay, submit_with_store
from mlx_notebook.filesystem.fingerprint import fingerprint, is_quick_to_fingerprint
from mlx_notebook.protocol.backend import Backend, Cancel, Capabilities, Emit, Feature
from mlx_notebook.protocol.errors import ChatError, RecordingError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Ending, Event, Failed, Finished, Notice, Progress, Source
from mlx_notebook.protocol.key import key_of
from mlx_notebook.protocol.request import Request
from mlx_notebook.protocol.result import Json
from mlx_notebook.store.recording.contents import REFRESH
from mlx_notebook.store.recording.misses import diff_with_nearest
from mlx_notebook.store.recording.recording import Recording
from mlx_notebook.store.runs.run_store import RunStore
from mlx_notebook.store.store import Store

DEFAULT_TOLERANCE = 1.0  # This is in logits. docs/ci.md has the calibration.
EXPLAINED_MISSES = 25  # Explaining a miss reads the whole recording, and a sweep can miss thousands of times.
REFUSALS = {
    Feature.DEFAULT_MODEL: RecordingError(
        "A recording needs a named model, as the default differs between machines. "
        "Set `%config ChatMagics.model`, or pass --model."
    ),
    Feature.RANDOM_SEED: RecordingError("A random seed cannot be replayed. Give a number, or run `%chat record off`."),
}


class Recorder:
    """A recorded reply is given inside `submit`. A generated one is reported as finished only once it is on disk."""

    def __init__(
        self,
        path: str,
        mode: str | None,
        today: date,
        generator: Callable[[str | None], Backend],
        tolerance: Callable[[], float],
    ) -> None:
        """`today` dates a new file. `generator` gives the back end for a base URL, and is called only if need be."""
        self.mode = _choose_mode(mode)
        self.path = Path(path).expanduser().resolve()
        lacking = {*REFUSALS, Feature.TOKEN_LABELS} if self.mode == "replay" else set(REFUSALS)
        self.capabilities = Capabilities(frozenset(Feature) - lacking, REFUSALS)
        self._generator, self._tolerance = generator, tolerance
        self._refresh = os.environ.get(environment.REFRESH)
        self._in_flight: dict[str, Gate] = {}
        self._recording = Recording(
            self.path, today, self.mode, self._refresh, self._note_use, lambda: bool(self._in_flight)
        )
        self._verified: dict[tuple[object, ...], Finished] = {}  # so that a cell that runs again ends at once
        self._keys_given: dict[int, str] = {}  # Each reply's key is found by the hash of its messages and its text.
        self._misses = 0
        if self.mode != "auto" and not self.path.exists():
            raise RecordingError(
                f"{path} does not exist, and {self.mode} mode never writes. Create it with {REFRESH}, and commit it."
            )
        if self._refresh != "regenerate":  # Regenerating is how a damaged file is replaced, so it must not fail here.
            self._recording.file.read()
        self._journal({"event": "opened"})

    @property
    def today(self) -> date:
        """The date that chat templates see, which is the day that the recording began."""
        return self._recording.file.day

    def matches(self, other: "Recorder") -> bool:
        return (self.path, self.mode, self.today) == (other.path, other.mode, other.today)

    def flush(self) -> None:
        """Wait until the replies that have finished are written and the file is in order."""
        self._recording.flush()

    def after_fork(self) -> None:
        """In a forked child, leave to the parent what it was generating or writing."""
        self._in_flight = {}
        self._recording.file.after_fork()

    def submit(self, request: Request, emit: Emit, memory: Store | None = None) -> Cancel:
        """In auto mode, `memory` is asked for what the recording lacks, before anything is generated."""
        request = self._recording.prepare(request)
        if self.mode == "replay":
            return submit_with_store(self._recording, self._miss, request, emit)
        key = self._recording.key(request)
        entry = self._recording.entry(key) if self.mode == "verify" else None
        if self.mode == "verify" and not entry:
            return self._miss(request, emit)
        if not is_quick_to_fingerprint(request.model):
            return self._fingerprint_first(request, emit, memory)
        return self._verify(request, entry, emit) if entry else self._one_at_a_time(key, request, emit, memory)

    def _fingerprint_first(self, request: Request, emit: Emit, memory: Store | None) -> Cancel:
        gate = Gate()

        def read_files() -> None:
            ending = None
            try:
                fingerprint(request.model)
            except Exception as error:
                ending = Failed(as_chat_error(error, f"Reading {request.model.name}", "Check its files."))
            gate.set_result(ending)

        emit(Progress("load", request.model.name))
        self._recording.worker.post(read_files)
        return postpone(gate, lambda: self.submit(request, emit, memory), emit)

    def _one_at_a_time(self, key: str, request: Request, emit: Emit, memory: Store | None) -> Cancel:
        """Generated twice, one request could get two replies, and the file keeps only one. So duplicates wait."""
        gate = Gate()
        if (first := self._in_flight.setdefault(key, gate)) is not gate:
            emit(Progress("queue", "the same request from another cell"))
            return postpone(first, lambda: self.submit(request, emit, memory), emit)

        def receive(event: Event) -> None:
            if not isinstance(event, Ending):
                return emit(event)
            del self._in_flight[key]
            try:
                return emit(event)
            finally:
                # A cancellation with a note, such as an unload, ends the duplicates too. They would reload the model.
                gate.set_result(event if isinstance(event, Cancelled) and event.note else None)
                if not isinstance(event, Finished):
                    self._recording.sort_soon()

        try:
            return submit_with_store(self._recording, functools.partial(self._generate, memory), request, receive)
        except BaseException:
            if self._in_flight.get(key) is gate:
                self._in_flight.pop(key).set_result(None)
            raise

    def _generate(self, memory: Store | None, request: Request, emit: Emit) -> Cancel:
        self._warn_if_outdated(request, emit)
        generate = self._generator(request.model.base_url).submit
        return submit_with_store(memory, generate, request, emit) if memory else generate(request, emit)

    def _verify(self, request: Request, entry: Json, emit: Emit) -> Cancel:
        files, tolerance = fingerprint(request.model), self._tolerance()
        checked = key_of(entry), files, tolerance

        def passed(finished: Finished) -> Cancel:
            self._verified[checked] = finished
            recorded = entry["weights"].get("revision"), entry["weights"].get("fingerprint")
            result = self._recording.use(
                request, entry, "verified", finished.margin, (finished.revision, files) == recorded
            )
            return replay(result, request, emit)

        if request.model.base_url:
            return replay(self._recording.use(request, entry, "unchecked"), request, emit)
        if checked in self._verified:
            return passed(self._verified[checked])
        return verify(self._generator(None), request, entry, tolerance, self.path.name, emit, passed)

    def _note_use(self, request: Request, entry: Json, source: Source, margin: float, same_weights: bool) -> None:
        self._keys_given[hash((request.messages, entry["text"]))] = key_of(entry["request"])
        self._journal({"event": source, "margin": margin, "same_weights": same_weights}, entry)

    def _warn_if_outdated(self, request: Request, emit: Emit) -> None:
        """Say so if the request continues a reply that the file has lost since this recorder gave it."""
        messages = request.messages
        at = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
        key = self._keys_given.get(hash((messages[:at], messages[at].text)))
        if key and (self._recording.entry(key) or {}).get("text") != messages[at].text:
            emit(
                Notice(
                    f"This follows a reply that is no longer in {self.path.name}, which was deleted or refreshed. "
                    "Run All and save, or the notebook will fail in CI."
                )
            )

    def _miss(self, request: Request, emit: Emit) -> Cancel:
        self._warn_if_outdated(request, emit)
        self._misses += 1
        contents = self._recording.file.read()
        lines = [
            f"This request is not in {self.path.name}, and {self.mode} mode generates nothing. "
            f"To record it, save the notebook and run {REFRESH}."
        ]
        if contents.orphans:
            lines.append(f"Line {min(contents.orphans)} cannot be used, as it needs a block that the file has lost.")
        if not self.path.exists():
            lines.append("The file has been deleted.")
        elif self._misses <= EXPLAINED_MISSES:
            lines.append(diff_with_nearest(self._recording.describe(request), contents.requests()))
        emit(Failed(RecordingError("\n".join(lines))))
        return lambda: None

    def _journal(self, record: Json, used: Json | None = None) -> None:
        if self._refresh:
            record |= {"file": str(self.path), "date": self.today.isoformat(), "entry": used}
        environment.write_to_journal(record)


class Behind:
    """A `Backend` that puts a sweep's store behind a recorder."""

    def __init__(self, recorder: Recorder, store: RunStore) -> None:
        self._recorder, self._store, self.capabilities = recorder, store, recorder.capabilities

    def submit(self, request: Request, emit: Emit) -> Cancel:
        return self._recorder.submit(self._store.prepare(request), emit, self._store)


def _choose_mode(asked: str | None) -> str:
    default = os.environ.get(environment.DEFAULT_MODE) or environment.process_default_mode
    override = os.environ.get(environment.MODE) or None
    for mode, source in ((asked, "The mode"), (override, environment.MODE), (default, environment.DEFAULT_MODE)):
        if mode is not None and mode not in environment.MODES:
            raise ChatError(f"{source} must be auto, replay or verify, not {mode!r}.")
    return override or asked or default
