"""One model's own thread, which fetches and reads its files and then prepares its prompts."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Progress
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.storage.model_folders import Signature

if TYPE_CHECKING:
    from mlx_notebook.engine.loading.model_files import ModelFiles


class ModelThread:
    """Keeps a download, a fingerprint or a long prompt from holding up the caller, the engine or another model.

    The thread calls `on_progress` as loading goes on, and loading stops if that raises. If loading fails, it calls
    `on_failure` before anything that waits for `files` can see the error.
    """

    def __init__(
        self,
        spec: ModelSpec,
        signature: Signature,
        trust_remote_code: bool,
        on_progress: Callable[["ModelThread", Progress], None],
        on_failure: Callable[["ModelThread"], None],
    ) -> None:
        self.spec = spec
        self.signature = signature  # of the model's local files when the thread started
        self.files: Future[ModelFiles] = Future()
        self.progress = Progress("load", spec.name)
        self.stopping = False
        self._trust_remote_code = trust_remote_code
        self._on_progress, self._on_failure = on_progress, on_failure
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="mlx_notebook model", daemon=True)
        self.thread.start()

    def post(self, task: Callable[[], None]) -> None:
        """Run a task, which must not raise, once loading has succeeded or failed. Not after `stop`."""
        self._tasks.put(task)

    def stop(self) -> None:
        """End the thread after the tasks that were posted so far, without waiting for it."""
        self.stopping = True
        self._tasks.put(None)

    def _run(self) -> None:
        try:
            self.files.set_result(self._load())
        except BaseException as error:
            self._on_failure(self)
            self.files.set_exception(as_chat_error(error, f"Loading {self.spec.name}", "Check its files."))
        while task := self._tasks.get():
            task()
            # An idle thread should not keep the last request, with its whole prompt, alive.
            del task

    def _load(self) -> "ModelFiles":
        # These imports take seconds, which is why this thread makes them and not the caller's.
        from mlx_notebook.engine.loading.download import fetch
        from mlx_notebook.engine.loading.model_files import ModelFiles

        # These libraries' warnings would land in some cell's output, where nbval would compare them.
        for library in ("transformers", "huggingface_hub"):
            logging.getLogger(library).setLevel(logging.ERROR)
        name = self.spec.name
        folder = fetch(
            self.spec, self._trust_remote_code, lambda *sizes: self._report(Progress("download", name, *sizes))
        )
        self._report(Progress("load", name))
        return ModelFiles(self.spec, folder, self._trust_remote_code)

    def _report(self, progress: Progress) -> None:
        self.progress = progress
        self._on_progress(self, progress)
