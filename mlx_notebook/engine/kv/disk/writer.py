"""Writing entries on a thread of their own, which lasts while there is something to write."""

import logging
import time

from mlx_notebook.engine.kv.disk.entry import Entry
from mlx_notebook.engine.kv.disk.folder import Folder
from mlx_notebook.protocol.errors import one_line
from mlx_notebook.worker import Worker

logger = logging.getLogger(__name__)

MAX_PENDING_BYTES = 500 * 10**6
RETRY_SECONDS = 60.0  # After a failure nothing is copied out for this long, since the next write would fail too.


class Writer:
    def __init__(self) -> None:
        self.problem = ""  # why the last write failed, for the user
        self._pending: dict[str, int] = {}  # the size of each entry that has yet to be written
        self._retry_at = 0.0
        # The interpreter waits for a thread that is not a daemon, so a short script still leaves its entries.
        self._worker = Worker("disk writer", 0, daemon=False)

    def room(self) -> int:
        """How many more bytes may wait in memory to be written."""
        return MAX_PENDING_BYTES - sum(self._pending.copy().values()) if time.monotonic() >= self._retry_at else 0

    def is_pending(self, name: str) -> bool:
        return name in self._pending

    def post(self, folder: Folder, entries: list[Entry], prompt_files: list[str]) -> None:
        """Do a `Folder.write` soon."""
        self._pending.update({entry.name: entry.nbytes for entry in entries})
        self._worker.post(self._write, folder, entries, prompt_files)

    def flush(self) -> None:
        """Wait until all that was posted has been written, or has failed."""
        self._worker.finish()

    def _write(self, folder: Folder, entries: list[Entry], prompt_files: list[str]) -> None:
        try:
            # A failure drops the later writes too, or an exit could wait for each of them to time out.
            if time.monotonic() >= self._retry_at:
                folder.write(entries, prompt_files)
                self.problem = ""
        except Exception as error:
            # A warning would be printed into whichever cell is running, and fail its comparison under nbval.
            logger.info("KV could not be written to %s", folder.path, exc_info=True)
            self.problem = f"Prompts are not being kept on disk: {one_line(error)}."
            self._retry_at = time.monotonic() + RETRY_SECONDS
        finally:
            for entry in entries:
                self._pending.pop(entry.name, None)
