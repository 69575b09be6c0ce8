"""Telling a slow server from one that has gone, so that all its requests can fail soon and with one cause."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from mlx_notebook.backends.remote.client import Client
from mlx_notebook.protocol.errors import ServerLostError, one_line

QUIET_SECONDS = 20  # After this long without a word on any reply, the server is asked whether it is still there.
PROBE_SECONDS = 20
NO_UPSTREAM = (502, 504)  # These come from a proxy whose server has gone.
_TIMED_OUT = "it timed out"


@dataclass(frozen=True)
class Loss:
    at: float
    message: str


class Liveness:
    """All times are on `time.monotonic`'s clock."""

    def __init__(self, url: str, client: Client) -> None:
        self.heard_at = 0.0  # when the server last sent a piece of any reply
        self._url, self._client = url, client
        self._loss: Loss | None = None
        self._deadlines: set[asyncio.Timeout] = set()  # one for each open request
        self._left_at = 0.0  # when a request last ended
        self._probe: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None

    @property
    def idle_seconds(self) -> float:
        return 0 if self._deadlines else time.monotonic() - self._left_at

    def lose(self, problem: str, remedy: str) -> ServerLostError:
        """Note that no request would succeed now, and give the error that says why."""
        self._loss = Loss(time.monotonic(), f"The server at {self._url} {problem}. {remedy}, then run this again.")
        return ServerLostError(self._loss.message)

    def loss_since(self, moment: float) -> ServerLostError | None:
        return ServerLostError(self._loss.message) if self._loss and self._loss.at >= moment else None

    async def probe(self) -> ServerLostError | None:
        """Ask whether the server is still there. Requests that fail together share one answer."""
        asked_at = time.monotonic()
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._ask_for_models())
        await asyncio.shield(self._probe)
        return self.loss_since(asked_at)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Hold one request open. If the server falls silent, it raises ServerLostError or else TimeoutError."""
        began_at = time.monotonic()
        if not self._watch or self._watch.done():
            self._watch = asyncio.create_task(self._watch_for_silence())
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError as error:
            raise self.loss_since(began_at) or error from None
        finally:
            self._deadlines.discard(deadline)
            self._left_at = time.monotonic()

    async def _watch_for_silence(self) -> None:
        """A machine that is switched off closes no connection, so its replies would wait for ever."""
        while True:
            heard_at = self.heard_at
            await asyncio.sleep(QUIET_SECONDS)
            if not self._deadlines:
                return
            if self.heard_at == heard_at and await self.probe():
                for deadline in self._deadlines:
                    if not deadline.expired():
                        deadline.reschedule(0)

    async def _ask_for_models(self) -> None:
        heard_at = self.heard_at
        try:
            async with asyncio.timeout(PROBE_SECONDS), await self._client.send(f"{self._url}/models") as response:
                if response.status not in NO_UPSTREAM:
                    return
                cause = str(response.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            # A server that is too loaded to answer this may still be sending its replies.
            if (cause := _root_cause(error)) == _TIMED_OUT and self.heard_at != heard_at:
                return
        self.lose(f"does not answer ({cause})", "Start it or check --base-url")


def _root_cause(error: BaseException) -> str:
    while (cause := error.__cause__) and not isinstance(error, TimeoutError):
        error = cause
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return _TIMED_OUT if isinstance(error, TimeoutError) else one_line(error, 120)
