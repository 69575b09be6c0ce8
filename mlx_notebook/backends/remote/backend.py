"""The Backend for servers. It runs their requests on an event loop, on a thread of its own."""

import asyncio
import importlib.util
import threading
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING

from mlx_notebook.backends.remote.api_key import ApiKey
from mlx_notebook.interrupts import StateLock
from mlx_notebook.protocol.backend import Cancel, Capabilities, Emit, Feature, ServerStatus
from mlx_notebook.protocol.errors import ChatError, FaultError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Ending, Event, Failed, Started
from mlx_notebook.protocol.request import Request

if TYPE_CHECKING:
    from mlx_notebook.backends.remote.peer import Peer

_GO_LOCAL = "Leave it out, or use --base-url local."
CAPABILITIES = Capabilities(
    frozenset([Feature.RANDOM_SEED, Feature.SCORES]),  # Scores are refused later, unless the server is of our own kind.
    {
        Feature.DEFAULT_MODEL: ChatError("--base-url needs --model. Give the name that the server has for it."),
        Feature.REVISION: ChatError(f"--revision cannot be used with a server, which has its own. {_GO_LOCAL}"),
        Feature.ADAPTER: ChatError("--adapter-path cannot be used with a server. Have the server load the adapter."),
        Feature.DROP_OLDEST: ChatError(f"--overflow drop-oldest cannot be used with a server. {_GO_LOCAL}"),
    },
)


class RemoteBackend:
    """Each request goes to its model's `base_url`. Nothing is started or imported until the first one."""

    capabilities = CAPABILITIES

    def __init__(self, max_open: int) -> None:
        self.max_open = max_open  # for each server: this many rows of sweeps, and as many other requests
        self._lock = StateLock()  # It guards starting and ending the thread.
        self._running: _Loop | None = None
        self._parents_loops: list[object] = []  # Freeing one would disturb the parent's sockets, so they are kept.

    def submit(self, request: Request, emit: Emit) -> Cancel:
        with self._lock:
            if not self._running:
                if not all(map(importlib.util.find_spec, ("aiohttp", "truststore"))):
                    raise FaultError('--base-url needs the remote extra. Run `pip install "mlx-notebook[remote]"`.')
                self._running = _Loop()
            return self._running.submit(request, emit, self.max_open)

    def status(self) -> tuple[ServerStatus, ...]:
        return running.status() if (running := self._running) else ()

    def after_fork(self) -> None:
        """In a forked child, leave the loop and its connections to the parent."""
        self._parents_loops.append(self._running)
        self._running = None

    def close(self) -> None:
        """Cancel every request and end the thread. The next request starts a new one."""
        with self._lock:
            running, self._running = self._running, None
        if running:
            running.stop()


class _Loop:
    """`submit`, `status` and `stop` are for any thread. The rest belongs to its own thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._tasks: dict[object, asyncio.Task[Ending]] = {}
        self._peers: dict[tuple[str, ApiKey], Peer] = {}
        self._open: Counter[str] = Counter()  # the requests to each address
        self._slots: dict[tuple[str, bool, int], asyncio.Semaphore] = {}
        self._thread = threading.Thread(target=self._run, name="mlx_notebook remote", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_stopped())

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def status(self) -> tuple[ServerStatus, ...]:
        kinds = {url: peer.kind for (url, _), peer in self._peers.copy().items()}
        return tuple(ServerStatus(url, kind, self._open[url]) for url, kind in kinds.items())

    def submit(self, request: Request, emit: Emit, max_open: int) -> Cancel:
        ticket = object()

        def emit_while_open(event: Event) -> None:
            if ticket in self._tasks:
                emit(event)

        def start() -> None:
            self._open[str(request.model.base_url)] += 1
            emit(Started(None, 0, "", request.options.prefill))
            self._tasks[ticket] = self._loop.create_task(self._answer(request, emit_while_open, max_open))
            self._tasks[ticket].add_done_callback(end)

        def end(task: "asyncio.Task[Ending]") -> None:
            del self._tasks[ticket]
            self._open[str(request.model.base_url)] -= 1
            note = "the engine was closed" if self._stopping.is_set() else ""
            emit(Cancelled(note) if task.cancelled() else task.result())

        def cancel() -> None:
            with suppress(RuntimeError):  # The loop may have closed by now.
                self._loop.call_soon_threadsafe(lambda: ticket in self._tasks and self._tasks[ticket].cancel())

        self._loop.call_soon_threadsafe(start)
        return cancel

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)
        for peer in self._peers.values():
            await peer.connection.close()

    async def _answer(self, request: Request, emit: Emit, max_open: int) -> Ending:
        url, key = str(request.model.base_url), ApiKey.for_model(request.model)
        try:
            # The import waits until now because replaying a recording must work without aiohttp.
            from mlx_notebook.backends.remote.exchange import Exchange
            from mlx_notebook.backends.remote.peer import Peer

            peer = self._peers[url, key] = self._peers.get((url, key)) or Peer(url, key)
            async with self._slots.setdefault((url, request.background, max_open), asyncio.Semaphore(max_open)):
                # The rest of a sweep fails at once with a server that it has lost. A new run tries the server again.
                if request.background and (lost := peer.connection.liveness.loss_since(request.planned_at)):
                    raise lost
                return await Exchange(peer, request, emit).run()
        except Exception as error:
            failure = as_chat_error(error, f"Asking {url}")
            return Failed(type(failure)(key.hidden_in(str(failure))))
