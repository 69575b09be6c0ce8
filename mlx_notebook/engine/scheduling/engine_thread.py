"""The one thread that owns MLX. Everything else reaches the scheduler by posting to it."""

import gc
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

import mlx.core as mx
from mlx_lm.utils import maybe_set_recommended_wired_limit

from mlx_notebook.engine.scheduling.scheduler import Scheduler
from mlx_notebook.protocol.backend import EngineSettings
from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Failed

Command = Callable[[Scheduler], object]
STALL_POLL_SECONDS = 0.25


class Worker:
    def __init__(self, settings: EngineSettings) -> None:
        self._scheduler = Scheduler(settings)
        self.status = self._scheduler.status()  # replaced whole, so any thread may read it
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="mlx_notebook engine", daemon=True)
        self._thread.start()

    def post(self, command: Command) -> None:
        self._inbox.put(command)

    def call(self, command: Command) -> None:
        """Run a command between two steps, and wait for it."""
        done = threading.Event()
        self.post(command)
        self.post(lambda _: done.set())
        while not done.wait(0.5) and self._thread.is_alive():
            pass

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while (command := self._inbox.get()) and self._work(command):
                pass
        finally:
            self._scheduler.models.clear()
            del self._scheduler
            gc.collect()
            mx.synchronize()
            mx.clear_cache()
            mx.clear_streams()  # without this the interpreter can abort at exit

    def _work(self, command: Command) -> bool:
        """Run until there is nothing to do. False when told to close."""
        # On Metal, wired weights are not paged out between steps. An idle kernel gives that up.
        wired_before = maybe_set_recommended_wired_limit()
        try:
            self._guard(command)
            busy = True
            while self._scheduler.waiting or self._scheduler.running:
                with suppress(queue.Empty):
                    message = self._inbox.get(block=not busy, timeout=STALL_POLL_SECONDS)
                    while message:
                        self._guard(message)
                        message = self._inbox.get_nowait()
                    return False
                busy = bool(self._guard(Scheduler.step))
            return True
        finally:
            with suppress(RuntimeError):  # the error of a pass that has already failed its rows
                mx.synchronize()
            if self._inbox.empty():
                mx.clear_cache()
            if wired_before is not None:
                mx.set_wired_limit(wired_before)

    def _guard(self, command: Command) -> object:
        try:
            return command(self._scheduler)
        except BaseException as error:
            # The scheduler's own state is in doubt. Answer every caller, and start afresh.
            broken, self._scheduler = self._scheduler, Scheduler(self._scheduler.settings)
            for row in (*broken.waiting, *broken.running):
                row.release()
                row.emit(Failed(as_chat_error(error, "The engine")))
            return None
        finally:
            self.status = self._scheduler.status()
