"""A Backend that answers from a recording where it can, and asks the engine or a server where it may."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from mlx_notebook.backends.recording import environment
from mlx_notebook.backends.recording.postponing import Gate, postpone
from mlx_notebook.backends.recording.verification import verify
from mlx_notebook.backends.recording.worker import Worker
from mlx_notebook.filesystem.fingerprint import fingerprint, is_quick_to_fingerprint
from mlx_notebook.protocol.backend import Backend, Cancel, Capabilities, Emit, Feature
from mlx_notebook.protocol.errors import ChatError, RecordingError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Ending, Event, Failed, Finished, Notice, Progress, Token
from mlx_notebook.protocol.request import Request
from mlx_notebook.store.recording import entry
from mlx_notebook.store.recording.contents import REFRESH
from mlx_notebook.store.recording.file import RecordingFile
from mlx_notebook.store.recording.misses import diff_with_nearest
from mlx_notebook.store.recording.model_names import PortableNames, name_on_a_server

DEFAULT_TOLERANCE = 1.0  # This is in logits. docs/recordings.md has the calibration.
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
        self._file = RecordingFile(self.path, today)
        self._names = PortableNames(self.path)
        self._refresh = os.environ.get(environment.REFRESH)
        self._staged: dict[str, entry.Json] = {}  # Under refresh, new entries wait here, and the file is untouched.
        self._generating: dict[str, Gate] = {}
        self._keys_given: dict[int, str] = {}  # Each reply's key is found by the hash of its messages and its text.
        self._misses = 0
        self._worker = Worker(self._sort, lambda: bool(self._generating))
        if self.mode != "auto" and not self.path.exists():
            raise RecordingError(
                f"{path} does not exist, and {self.mode} mode never writes. Create it with {REFRESH}, and commit it."
            )
        if self._refresh != "regenerate":  # Regenerating is how a damaged file is replaced, so it must not fail here.
            self._file.read()
        self._journal({"event": "opened"})

    @property
    def today(self) -> date:
        """The date that chat templates see, which is the day that the recording began."""
        return self._file.day

    def matches(self, other: "Recorder") -> bool:
        return (self.path, self.mode, self.today) == (other.path, other.mode, other.today)

    def flush(self) -> None:
        """Wait until the replies that have finished are written and the file is in order."""
        self._worker.finish()

    def after_fork(self) -> None:
        """In a forked child, leave to the parent what it was generating or writing."""
        self._generating = {}
        self._worker = Worker(self._sort, lambda: bool(self._generating))
        self._file.after_fork()

    def would_repeat(self, request: Request, text: str, tokens: Sequence[Token]) -> bool:
        recorded = self._recorded(entry.key_of(self._describe(request)))
        return recorded is not None and (recorded["text"], entry.tokens_of(recorded)) == (text, list(tokens))

    def submit(self, request: Request, emit: Emit) -> Cancel:
        request = replace(request, today=self.today)
        described = self._describe(request)
        recorded = self._recorded(entry.key_of(described))
        if not recorded:
            self._warn_if_outdated(request, emit)
            if self.mode != "auto":
                emit(Failed(self._miss(described)))
                return lambda: None
        if self.mode != "replay" and not is_quick_to_fingerprint(request.model):
            return self._fingerprint_first(request, emit)
        files = None if self.mode == "replay" else fingerprint(request.model)
        if recorded and self.mode == "verify" and request.model.base_url:
            self._give(request, recorded, Finished("end", source="unchecked"), emit)
            return lambda: None
        if recorded and self.mode == "verify":
            return self._verify(request, recorded, files, emit)
        if recorded and files in (None, recorded["weights"].get("fingerprint")):
            self._give(request, recorded, Finished("end", source="replayed"), emit)
            return lambda: None
        return self._generate(request, described, recorded, files, emit)

    def _describe(self, request: Request) -> entry.Json:
        adapter = request.model.adapter_path
        name = name_on_a_server(request.model.name) if request.model.base_url else self._names.of(request.model.name)
        described = entry.describe(request, name, adapter and self._names.of(adapter))
        return self._at_its_recorded_server(described) if "server" in described and self.mode != "auto" else described

    def _at_its_recorded_server(self, described: entry.Json) -> entry.Json:
        """A server's address may differ in CI. So a new one stands for the only server that was asked this request."""
        contents = self._file.read()
        if described["server"] in contents.servers:
            return described
        moved = (described | {"server": server} for server in contents.servers)
        found = [each for each in moved if entry.key_of(each) in contents.entries]
        return found[0] if len(found) == 1 else described

    def _recorded(self, key: str) -> entry.Json | None:
        return self._staged.get(key) or (None if self._refresh == "regenerate" else self._file.read().get(key))

    def _fingerprint_first(self, request: Request, emit: Emit) -> Cancel:
        gate = Gate()

        def read_files() -> None:
            ending = None
            try:
                fingerprint(request.model)
            except Exception as error:
                ending = Failed(as_chat_error(error, f"Reading {request.model.name}", "Check its files."))
            gate.set_result(ending)

        emit(Progress("load", request.model.name))
        self._worker.post(read_files)
        return postpone(gate, lambda: self.submit(request, emit), emit)

    def _generate(
        self, request: Request, described: entry.Json, outdated: entry.Json | None, files: str | None, emit: Emit
    ) -> Cancel:
        # Generated twice, one request could get two replies, and the file keeps only one. So its twins wait.
        key, gate = entry.key_of(described), Gate()
        if (first := self._generating.setdefault(key, gate)) is not gate:
            emit(Progress("queue", "the same request from another cell"))
            return postpone(first, lambda: self.submit(request, emit), emit)
        events: list[Event] = []

        def end(ending: Ending) -> None:
            del self._generating[key]
            try:
                emit(ending)
            finally:
                # A cancellation with a note, such as an unload, applies to the twins too. They would reload the model.
                gate.set_result(ending if isinstance(ending, Cancelled) and ending.note else None)

        def keep(ending: Ending) -> None:
            try:
                self._keep(request, entry.from_events(described, files, events))
            except Exception as error:
                ending = Failed(as_chat_error(error, "Recording the reply"))
            end(ending)

        def receive(event: Event) -> None:
            events.append(event)
            if isinstance(event, Finished):
                self._worker.post(lambda: keep(event))
            elif isinstance(event, Ending):
                end(event)
            else:
                emit(event)

        try:
            if self._recorded(key) == outdated:
                return self._generator(request.model.base_url).submit(request, receive)
        except BaseException:
            self._generating.pop(key, gate).set_result(None)
            raise
        # A twin was written between the look-up in `submit` and the claim above.
        self._generating.pop(key).set_result(None)
        return self.submit(request, emit)

    def _keep(self, request: Request, new: entry.Json) -> None:
        if self._refresh:
            self._staged[entry.key_of(new["request"])] = new
        else:
            self._file.add(new, request.today)
        self._note_given(request, new, {"event": "generated"})

    def _sort(self) -> None:
        # An unsorted file is still a good one, and the next request reports whatever is wrong with it.
        with suppress(RecordingError):
            self._file.sort()

    def _verify(self, request: Request, recorded: entry.Json, files: str | None, emit: Emit) -> Cancel:
        def passed(finished: Finished) -> None:
            same_weights = entry.weights(finished.revision, files) == recorded["weights"]
            self._give(request, recorded, finished, emit, same_weights)

        return verify(self._generator(None), request, recorded, self._tolerance(), self.path.name, emit, passed)

    def _give(
        self, request: Request, recorded: entry.Json, finished: Finished, emit: Emit, same_weights: bool = True
    ) -> None:
        record = {"event": finished.source, "margin": finished.margin, "same_weights": same_weights}
        try:
            self._note_given(request, recorded, record)
        except RecordingError as error:
            emit(Failed(as_chat_error(error, "Noting the reply")))
            return
        for event in entry.to_events(recorded, finished):
            emit(event)

    def _note_given(self, request: Request, given: entry.Json, record: dict[str, Any]) -> None:
        self._keys_given[hash((request.messages, given["text"]))] = entry.key_of(given["request"])
        self._journal(record, given)

    def _warn_if_outdated(self, request: Request, emit: Emit) -> None:
        """Say so if the request continues a reply that the file has lost since this recorder gave it."""
        messages = request.messages
        at = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
        key = self._keys_given.get(hash((messages[:at], messages[at].text)))
        if key and (self._recorded(key) or {}).get("text") != messages[at].text:
            emit(
                Notice(
                    f"This follows a reply that is no longer in {self.path.name}, which was deleted or refreshed. "
                    "Run All and save, or the notebook will fail in CI."
                )
            )

    def _miss(self, described: entry.Json) -> RecordingError:
        self._misses += 1
        contents = self._file.read()
        lines = [
            f"This request is not in {self.path.name}, and {self.mode} mode generates nothing. "
            f"To record it, save the notebook and run {REFRESH}."
        ]
        if contents.orphans:
            lines.append(f"Line {min(contents.orphans)} cannot be used, as it needs a block that the file has lost.")
        if not self.path.exists():
            lines.append("The file has been deleted.")
        elif self._misses <= EXPLAINED_MISSES:
            lines.append(diff_with_nearest(described, contents.requests()))
        return RecordingError("\n".join(lines))

    def _journal(self, record: dict[str, Any], used: entry.Json | None = None) -> None:
        if self._refresh:
            record |= {"file": str(self.path), "date": self.today.isoformat(), "entry": used}
        environment.write_to_journal(record)


def _choose_mode(asked: str | None) -> str:
    default = os.environ.get(environment.DEFAULT_MODE) or environment.process_default_mode
    override = os.environ.get(environment.MODE) or None
    for mode, source in ((asked, "The mode"), (override, environment.MODE), (default, environment.DEFAULT_MODE)):
        if mode is not None and mode not in environment.MODES:
            raise ChatError(f"{source} must be auto, replay or verify, not {mode!r}.")
    return override or asked or default
