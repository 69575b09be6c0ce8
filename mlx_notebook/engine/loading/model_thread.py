"""One model's own thread, which fetches and reads its files and then prepares its prompts."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_notebook.engine.libraries import import_libraries
from mlx_notebook.filesystem.model_folders import Signature
from mlx_notebook.interrupts import interruptible, uninterrupted
from mlx_notebook.protocol.errors import ChatError, as_fault
from mlx_notebook.protocol.events import Progress
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.worker import Worker

if TYPE_CHECKING:
    from mlx_notebook.engine.loading.model_files import ModelFiles

POLL_SECONDS = 0.25  # how often a download checks that something still waits for it
END_SECONDS = 1.0  # how long to wait for a stopped thread, which may be in the middle of a long prompt


class ModelThread:
    """Keeps a download, a fingerprint or a long prompt from holding up the caller, the engine or another model.

    The thread calls `on_progress` as loading goes on, and loading stops if that raises. If loading fails, it calls
    `on_failure` before anything that waits for `files` can see the error. During a download it keeps calling
    `stop_if_unwanted`, and gives the download up once that has stopped the thread and returned True.
    """

    def __init__(
        self,
        spec: ModelSpec,
        signature: Signature,
        trust_remote_code: bool,
        on_progress: Callable[["ModelThread", Progress], None],
        on_failure: Callable[["ModelThread"], None],
        stop_if_unwanted: Callable[["ModelThread"], bool],
    ) -> None:
        self.spec = spec
        self.signature = signature  # of the model's local files when the thread started
        self.files: Future[ModelFiles] = Future()
        self.progress = Progress("load", spec.name)
        self.stopping = False
        self._trust_remote_code = trust_remote_code
        self._on_progress, self._on_failure = on_progress, on_failure
        self._stop_if_unwanted = stop_if_unwanted
        self._blocked_callers: set[int] = set()
        # Importing mlx-lm leaves MLX state on the thread, and the interpreter can abort at exit if that remains.
        self.worker = Worker("model", before_end=lambda: mx.clear_streams())
        self.worker.post(self._run)

    def post(self, task: Callable[[], None]) -> None:
        """Run a task once loading has succeeded or failed. Not after `stop`."""
        self.worker.post(task)

    @uninterrupted()
    def wait_for_files(self) -> "ModelFiles":
        """Block until loading has ended. A download goes on meanwhile, even if no request wants it."""
        # An interrupt in `Future.result` can leave the future locked, so the wait is on a queue.
        loaded: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.files.add_done_callback(loaded.put)
        try:
            self._blocked_callers.add(threading.get_ident())
            with interruptible():
                loaded.get()
            return self.files.result()
        finally:
            self._blocked_callers.discard(threading.get_ident())

    def stop(self) -> None:
        """End the thread after the tasks that were posted so far, without waiting for it."""
        self.stopping = True
        self.worker.stop()

    def wait_for_end(self) -> None:
        """After `stop`, wait for the thread to let go of the tokenizer, unless it is still loading one."""
        if self.files.done():
            self.worker.finish(END_SECONDS)

    def _run(self) -> None:
        try:
            self.files.set_result(self._load())
        except BaseException as error:
            self._on_failure(self)
            self.files.set_exception(as_fault(error, f"Loading {self.spec.name}", "Check its files."))

    def _load(self) -> "ModelFiles":
        # These imports take seconds, which is why this thread makes them and not the caller's.
        import_libraries("mlx_lm.utils")
        from mlx_notebook.engine.loading.download import fetch
        from mlx_notebook.engine.loading.model_files import ModelFiles

        folder = self._while_wanted(lambda: fetch(self.spec, self._trust_remote_code, self._report_bytes))
        self._report(Progress("load", self.spec.name))
        return ModelFiles(self.spec, folder, self._trust_remote_code)

    def _while_wanted(self, fetch: Callable[[], Path]) -> Path:
        """Fetch on yet another thread, which can be left behind: nothing can interrupt a wait for the network."""
        folder: Future[Path] = Future()

        def run() -> None:
            try:
                folder.set_result(fetch())
            except BaseException as error:
                folder.set_exception(error)

        threading.Thread(target=run, name="mlx_notebook download", daemon=True).start()
        while not wait([folder], POLL_SECONDS).done:
            if not self._blocked_callers and self._stop_if_unwanted(self):
                raise ChatError(f"The download of {self.spec.name} was stopped. Run it again.")
        return folder.result()

    def _report_bytes(self, done: int, total: int) -> None:
        # If the download was given up, this raises the reason, and that ends the transfer.
        if self.files.done():
            self.files.result()
        self._report(Progress("download", self.spec.name, done, total))

    def _report(self, progress: Progress) -> None:
        self.progress = progress
        self._on_progress(self, progress)
