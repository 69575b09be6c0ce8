"""The one thread that touches MLX arrays. Other threads reach the scheduler by posting commands to it."""

import gc
import logging
import queue
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress

import mlx.core as mx

from mlx_notebook.engine.loading.device import wired_memory
from mlx_notebook.engine.scheduling.scheduler import Scheduler
from mlx_notebook.interrupts import interruptible
from mlx_notebook.protocol.backend import EngineSettings
from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Failed

logger = logging.getLogger(__name__)

Command = Callable[[Scheduler], object]
STALL_POLL_SECONDS = 0.25  # how often to try again while every row is waiting for free memory
IDLE_SECONDS = 0.1  # A script, or Run All, sends its next request sooner than this.


class EngineThread:
    def __init__(self, settings: EngineSettings, on_idle: Callable[[], None]) -> None:
        """It calls `on_idle` whenever it has had nothing to do for a moment."""
        self._on_idle = on_idle
        self._scheduler = Scheduler(settings)
        self.status = self._scheduler.status()  # It is immutable and replaced whole, so any thread may read it.
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._has_ended = False
        self._thread = threading.Thread(target=self._run, name="mlx_notebook engine", daemon=True)
        self._thread.start()

    def post(self, command: Command) -> None:
        """Run a command between two steps."""
        self._inbox.put(command)

    def call(self, command: Command) -> None:
        """Run a command between two steps, and wait until it has run or the thread has ended."""
        done: queue.SimpleQueue[None] = queue.SimpleQueue()  # An interrupt could leave an Event locked.
        self.post(command)
        self.post(lambda _: done.put(None))
        while not self._has_ended:
            with suppress(queue.Empty), interruptible():
                done.get(timeout=0.5)
                return

    def close(self) -> None:
        """Free every model, and wait for the thread to end."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while (command := self._next_command()) and self._work(command):
                pass
        finally:
            self._has_ended = True
            self._scheduler.disk.close()
            self._scheduler.models.clear()
            del self._scheduler
            gc.collect()
            mx.synchronize()
            mx.clear_cache()
            # The interpreter can abort at exit if a thread that has ended still has MLX streams.
            mx.clear_streams()

    def _next_command(self) -> Command | None:
        with suppress(queue.Empty):
            return self._inbox.get(timeout=IDLE_SECONDS)
        self._on_idle()
        while self._inbox.empty() and self._guard(Scheduler.compute_ahead):
            pass
        return self._inbox.get()

    def _work(self, command: Command) -> bool:
        """Run a command, then step until no row is left. Returns False if told to close meanwhile."""
        self._guard(command)
        # Memory stays wired only while there are rows, so that an idle kernel does not hold on to it.
        wires = self._scheduler.settings.wire_memory and self._scheduler.waiting
        with wired_memory() if wires else nullcontext():
            try:
                busy = True
                while self._scheduler.waiting or self._scheduler.running:
                    if not self._run_posted(wait=not busy):
                        return False
                    busy = bool(self._guard(Scheduler.step))
                return True
            finally:
                self._drain_device()

    def _run_posted(self, wait: bool) -> bool:
        """Run every command in the inbox, waiting briefly for a first if asked. Returns False if told to close."""
        while True:
            try:
                command = self._inbox.get(block=wait, timeout=STALL_POLL_SECONDS)
            except queue.Empty:
                return True
            if command is None:
                return False
            self._guard(command)
            wait = False

    def _drain_device(self) -> None:
        try:
            mx.synchronize()
        except RuntimeError:
            # No row is running, so there is no request left to report the error to.
            logger.exception("A pass failed after its requests had ended")
        if self._inbox.empty():
            mx.clear_cache()

    def _guard(self, command: Command) -> object:
        try:
            return command(self._scheduler)
        except BaseException as error:
            # The scheduler's own state is now in doubt, so fail every request and start again with a new one.
            logger.exception("The scheduler failed, and has been restarted with no model loaded and nothing cached")
            broken, self._scheduler = self._scheduler, Scheduler(self._scheduler.settings)
            for row in (*broken.waiting, *broken.running):
                row.release()
                row.emit(Failed(as_chat_error(error, "The engine")))
            return None
        finally:
            self.status = self._scheduler.status()
