"""A recording as a `Store`."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from mlx_notebook.filesystem.fingerprint import fingerprint
from mlx_notebook.protocol.errors import RecordingError, as_chat_error
from mlx_notebook.protocol.events import Failed, Source
from mlx_notebook.protocol.key import describe, key_of
from mlx_notebook.protocol.request import ModelSpec, Request
from mlx_notebook.protocol.result import Json, Result
from mlx_notebook.store.recording.file import RecordingFile
from mlx_notebook.store.recording.model_names import PortableNames
from mlx_notebook.store.store import OnStored
from mlx_notebook.worker import Worker

PAUSE_SECONDS = 2.0  # After a pause this long, the lines that were appended are sorted.


class Recording:
    def __init__(
        self,
        path: Path,
        today: date,
        mode: str,
        refresh: str | None,
        on_use: Callable[[Request, Json, Source, float, bool], None],
        expects_more: Callable[[], bool],
    ) -> None:
        """`on_use` hears of each entry that is used or kept, as in `use`. While `expects_more`, nothing is sorted."""
        self.file = RecordingFile(path, today)
        self.worker = Worker("recording", PAUSE_SECONDS, before_end=lambda: None if expects_more() else self._sort())
        self._mode, self._refresh, self._on_use = mode, refresh, on_use
        self._names = PortableNames(path)
        self._staged: dict[str, Json] = {}  # Under refresh, new entries wait here, and the file is untouched.

    def describe(self, request: Request) -> Json:
        """The request as the file has it, with names that hold on any machine."""
        described = describe(replace(request, model=self._names.of(request.model)))
        if "server" not in described or self._mode == "auto":
            return described
        # A server's address may differ in CI. So a new one stands for the only server that was asked this request.
        contents = self.file.read()
        if described["server"] in contents.servers:
            return described
        moved = (described | {"server": server} for server in contents.servers)
        found = [each for each in moved if key_of(each) in contents.entries]
        return found[0] if len(found) == 1 else described

    def key(self, request: Request) -> str:
        return key_of(self.describe(request))

    def entry(self, key: str) -> Json | None:
        return self._staged.get(key) or (None if self._refresh == "regenerate" else self.file.read().get(key))

    def prepare(self, request: Request) -> Request:
        return replace(request, today=self.file.day)

    def weights_of(self, model: ModelSpec) -> str | None:
        """None matches any entry. A replay needs no model, so it reads no files."""
        return None if self._mode == "replay" else fingerprint(model)

    def find(self, request: Request, weights: Hashable) -> Result | None:
        entry = self.entry(self.key(request))
        if entry is None or weights not in (None, entry["weights"].get("fingerprint")):
            return None
        return self.use(request, entry, "replayed")

    def use(
        self, request: Request, entry: Json, source: Source, margin: float = 0.0, same_weights: bool = True
    ) -> Result:
        """The entry's result, or a failure if its use cannot be reported."""
        try:
            self._on_use(request, entry, source, margin, same_weights)
        except RecordingError as error:
            return Result(Failed(as_chat_error(error, "Noting the reply")))
        return Result.from_json(entry).coming_from(source, margin)

    def keep(self, request: Request, weights: Hashable, result: Result, on_stored: OnStored) -> None:
        self.worker.post(self._write, request, weights, result, on_stored)

    def sort_soon(self) -> None:
        """Call it when a reply that `expects_more` waited for will not be kept."""
        self.worker.post(lambda: None)  # An empty call restarts the thread, which sorts before it ends.

    def flush(self) -> None:
        """Wait until the replies that have finished are written and the file is in order."""
        self.worker.finish()
        self._sort()

    def _write(self, request: Request, weights: Hashable, result: Result, on_stored: OnStored) -> None:
        failure = None
        try:
            entry = {"request": self.describe(request), **result.to_json()}
            entry["weights"] |= {"fingerprint": weights} if weights else {}
            if self._refresh:
                self._staged[key_of(entry["request"])] = entry
            else:
                self.file.add(entry, request.today)
            self._on_use(request, entry, "generated", 0.0, True)
        except Exception as error:
            failure = as_chat_error(error, "Recording the reply")
        on_stored(failure)

    def _sort(self) -> None:
        # An unsorted file is still a good one, and the next request reports whatever is wrong with it.
        with suppress(RecordingError):
            self.file.sort()
