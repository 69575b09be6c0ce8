"""Reading a prompt's entries on a thread of their own, for as long as that beats computing them."""

import threading
import time
from collections import deque

from mlx_notebook.engine.kv.disk.entry import Entry
from mlx_notebook.engine.kv.disk.folder import Folder

HEAD_START_SECONDS = 1.0  # how far reading may fall behind computing, which allows for a disk that has to wake


class Reader:
    """Reads entries in order, and stops at the first that is missing or damaged."""

    def __init__(self, folder: Folder, names: list[str], prompt_files: list[str]) -> None:
        """`prompt_files` names all the files of the prompt, which count as used whether or not they have to be read."""
        self._arrived: deque[Entry] = deque()
        self._deadline = time.monotonic() + HEAD_START_SECONDS
        self._is_stopped = False
        arguments = folder, names, prompt_files
        self._thread = threading.Thread(target=self._run, args=arguments, name="mlx_notebook disk reader", daemon=True)
        self._thread.start()

    @property
    def has_news(self) -> bool:
        return bool(self._arrived) or not self._thread.is_alive() or time.monotonic() > self._deadline

    def take(self, wait: float) -> tuple[list[Entry], bool]:
        """The entries that have arrived since the last call, and whether they are the last. It waits up to `wait`."""
        self._thread.join(wait)
        if not self._thread.is_alive() or time.monotonic() > self._deadline:
            self.stop()
        return [self._arrived.popleft() for _ in range(len(self._arrived))], self._is_stopped

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self, folder: Folder, names: list[str], prompt_files: list[str]) -> None:
        # This comes first so that another process does not evict them during the read.
        folder.mark_used(prompt_files)
        for index, name in enumerate(names):
            if self._is_stopped:
                return
            if not (entry := folder.read(name)):
                # Whatever damaged this one may have damaged the rest. They are about to be computed again anyway.
                folder.discard(names[index:])
                return
            self._deadline += entry.seconds
            self._arrived.append(entry)
