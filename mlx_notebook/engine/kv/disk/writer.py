"""Writing entries on a thread of their own, which lasts while there is something to write."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass

from mlx_notebook.engine.kv.disk.entry import Entry
from mlx_notebook.engine.kv.disk.folder import Folder
from mlx_notebook.protocol.errors import one_line

logger = logging.getLogger(__name__)

MAX_PENDING_BYTES = 500 * 10**6
RETRY_SECONDS = 60.0  # After a failure nothing is copied out for this long, since the next write would fail too.


@dataclass
class _Job:
    folder: Folder
    entries: list[Entry]
    prompt_files: list[str]


class Writer:
    def __init__(self) -> None:
        self.problem = ""  # why the last write failed, for the user
        self._lock = threading.Lock()  # It guards the three fields below.
        self._jobs: deque[_Job] = deque()  # the first is being written
        self._pending: dict[str, int] = {}  # the size of each of their entries
        self._thread: threading.Thread | None = None
        self._retry_at = 0.0

    def room(self) -> int:
        """How many more bytes may wait in memory to be written."""
        with self._lock:
            return MAX_PENDING_BYTES - sum(self._pending.values()) if time.monotonic() >= self._retry_at else 0

    def is_pending(self, name: str) -> bool:
        with self._lock:
            return name in self._pending

    def post(self, folder: Folder, entries: list[Entry], prompt_files: list[str]) -> None:
        """Do a `Folder.write` soon. Raises RuntimeError if the interpreter will no longer start a thread."""
        with self._lock:
            if not self._jobs:
                # The interpreter waits for a thread that is not a daemon, so a short script still leaves its entries.
                thread = threading.Thread(target=self._run, name="mlx_notebook disk writer", daemon=False)
                thread.start()
                self._thread = thread
            self._jobs.append(_Job(folder, entries, prompt_files))
            self._pending |= {entry.name: entry.nbytes for entry in entries}

    def flush(self) -> None:
        """Wait until all that was posted has been written, or has failed."""
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        with self._lock:
            job: _Job | None = self._jobs[0]
        while job:
            has_failed = not self._write(job)
            with self._lock:
                # A failure drops the later jobs too, or an exit could wait for each of them to time out.
                for _ in range(len(self._jobs) if has_failed else 1):
                    for entry in self._jobs.popleft().entries:
                        del self._pending[entry.name]
                job = self._jobs[0] if self._jobs else None

    def _write(self, job: _Job) -> bool:
        try:
            job.folder.write(job.entries, job.prompt_files)
        except Exception as error:
            # A warning would be printed into whichever cell is running, and fail its comparison under nbval.
            logger.info("KV could not be written to %s", job.folder.path, exc_info=True)
            self.problem = f"Prompts are not being kept on disk: {one_line(error)}."
            self._retry_at = time.monotonic() + RETRY_SECONDS
            return False
        self.problem = ""
        return True
