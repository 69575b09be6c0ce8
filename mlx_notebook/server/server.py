"""The endpoint, as users hold it."""

import asyncio
import os
import secrets
import threading
from contextlib import suppress

from tornado import httpserver, netutil, web

from mlx_notebook.chat.options.checks import check_value, number
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.interrupts import StateLock
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.server.gateway import Gateway
from mlx_notebook.server.guard import MAX_BODY_BYTES
from mlx_notebook.server.routes import routes

BACKLOG = 1024  # how many connections may wait to be accepted


class Server:
    """It has a thread of its own, so it answers while a cell is running."""

    def __init__(self, runtime: Runtime, port: int, api_key: str | None = None) -> None:
        """Port 0 takes any that is free. Raises ChatError if it cannot listen."""
        port = _checked_port(port)
        try:
            self._sockets = netutil.bind_sockets(port, "127.0.0.1", backlog=BACKLOG)
        except OSError as error:
            raise ChatError(f"Cannot listen on port {port}: {error.strerror}. Choose another.") from None
        self._port: int = self._sockets[0].getsockname()[1]
        self.base_url = f"http://127.0.0.1:{self._port}/v1"
        self.api_key = api_key or secrets.token_urlsafe(24)
        self._gateway = Gateway(runtime)
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="mlx_notebook server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop listening, and cancel the requests that are open. Closing it again does nothing."""
        with suppress(RuntimeError):  # The loop has already closed.
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def __repr__(self) -> str:
        # The port and the key differ in every run, and this may be saved in a notebook.
        return f"<Server, {'listening' if self._thread.is_alive() else 'closed'}>"

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        settings = {"port": self._port, "api_key": self.api_key, "log_function": lambda _: None}
        application = web.Application(routes(self._gateway), **settings)  # type: ignore[arg-type]
        listener = httpserver.HTTPServer(application, max_body_size=MAX_BODY_BYTES)
        listener.add_sockets(self._sockets)
        await self._closing.wait()
        listener.stop()
        await listener.close_all_connections()
        # A closed connection has cancelled its replies, so each handler is about to end.
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


_started: list[Server] = []
_lock = StateLock()
os.register_at_fork(after_in_child=_started.clear)


def start_once(runtime: Runtime, port: int) -> Server:
    """A server that is listening on that port, or on any for port 0. Running a cell again thus starts no second one."""
    port = _checked_port(port)
    with _lock:
        _started[:] = [server for server in _started if server._thread.is_alive()]
        if not (server := next((each for each in _started if port in (0, each._port)), None)):
            _started.append(server := Server(runtime, port))
        server._gateway.restart_seeds()  # A second Run All then draws the samples that a new kernel would.
        return server


def _checked_port(port: object) -> int:
    return int(check_value("The port", port, number(0, 65535, whole=True)))


def close_all() -> None:
    for server in list(_started):
        server.close()
