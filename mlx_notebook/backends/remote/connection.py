"""HTTP requests to one server: waiting while it is busy, and putting its failures into words.

All of this runs on the remote back end's event loop.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

import httpx2
import openai

from mlx_notebook.backends.remote.api_key import ApiKey
from mlx_notebook.backends.remote.client import BUSY, make_client
from mlx_notebook.backends.remote.dialects import Json
from mlx_notebook.backends.remote.liveness import NO_UPSTREAM, Liveness
from mlx_notebook.protocol.errors import ChatError, FaultError, one_line

BUSY_SECONDS = 60  # A request gives up once the server has been busy, and has answered nobody, for this long.
CONNECTION_ATTEMPTS = 3
BAD_REQUEST = (400, 413, 422)
OnBusy = Callable[[], None]
# The client calls one function before every retry. This leads from there to the request that is being retried.
_before_retry: ContextVar[Callable[[int | None], None]] = ContextVar("before_retry")


class RefusedError(ChatError):
    """The server answered one request with an error."""

    status: int


class ServerFaultError(RefusedError, FaultError):
    """The server answered with an error that is not about the request's content, such as a 500."""


class Connection:
    """Every failure of the server is raised as a ChatError."""

    def __init__(self, url: str, key: ApiKey) -> None:
        self.url, self.key = url, key
        self._client = make_client(url, key, lambda status: _before_retry.get()(status))
        self.liveness = Liveness(url, self._client)

    async def close(self) -> None:
        await self._client.close()

    async def get(self, url: str, on_busy: OnBusy) -> httpx2.Response:
        async with self._explaining(), self._retrying(on_busy):
            return await self._client.get(url, cast_to=httpx2.Response)

    async def post(self, path: str, body: Json, on_busy: OnBusy) -> Any:
        async with self._explaining(), self._retrying(on_busy):
            return await self._client.post(f"{self.url}/{path}", body=body, cast_to=object)

    @asynccontextmanager
    async def stream(self, path: str, body: Json, on_busy: OnBusy) -> AsyncIterator[AsyncIterator[Json]]:
        """A reply's chunks. Leaving the block hangs up."""

        async def chunks() -> AsyncIterator[Json]:
            chunk = first
            while chunk is not None:
                self.liveness.heard_at = time.monotonic()
                yield chunk
                chunk = await anext(stream, None)

        async with self._explaining(), self._retrying(on_busy):
            stream, first = await self._open(path, body)
            async with stream:
                yield chunks()

    async def explain_cut(self, problem: str) -> ChatError:
        """Why a reply broke off. If the server has died, every reply is given that one cause."""
        own = FaultError(f"The server at {self.url} {problem}. See its log, and run this again.")
        return await self.liveness.probe() or own

    async def _open(self, path: str, body: Json) -> tuple[openai.AsyncStream[Any], Json | None]:
        """A stream and its first chunk. Some servers accept a request, and only then say that they are busy."""
        while True:
            kind = openai.AsyncStream[Any]
            stream = await self._client.post(
                f"{self.url}/{path}", body=body, cast_to=object, stream=True, stream_cls=kind
            )
            try:
                return stream, await anext(stream, None)
            except openai.APIError as error:
                if str(error.code) not in map(str, BUSY):
                    raise
                _before_retry.get()(int(str(error.code)))
            await asyncio.sleep(random.uniform(0.5, 1.5))

    @asynccontextmanager
    async def _retrying(self, on_busy: OnBusy) -> AsyncIterator[None]:
        """Decide how long the request within may be retried."""
        began_at, lost_connections = time.monotonic(), 0

        def before_retry(status: int | None) -> None:
            nonlocal lost_connections
            if status in BUSY:
                on_busy()
                # A count of tries would not do: while others get through, one row can be unlucky any number of times.
                if time.monotonic() - max(began_at, self.liveness.heard_at) > BUSY_SECONDS:
                    self.liveness.lose(f"has been busy for {BUSY_SECONDS} s ({status})", "Wait for it")
                    deadline.reschedule(0)
            elif (lost_connections := lost_connections + 1) >= CONNECTION_ATTEMPTS:
                deadline.reschedule(0)

        token = _before_retry.set(before_retry)
        try:
            async with self.liveness.watching() as deadline:
                yield
        finally:
            _before_retry.reset(token)

    @asynccontextmanager
    async def _explaining(self) -> AsyncIterator[None]:
        try:
            yield
        except (openai.APIConnectionError, TimeoutError):
            raise await self.explain_cut("cut the connection") from None
        except openai.APIStatusError as error:
            raise await self._explain_status(error) from None
        except openai.APIError as error:
            raise await self.explain_cut(f"failed during the reply ({self._words(error)})") from None
        except ValueError:
            raise await self.explain_cut("cut the reply off, or sent something that is not JSON") from None

    async def _explain_status(self, error: openai.APIStatusError) -> ChatError:
        status = error.status_code
        if status == 401:
            # Its own words are left out, since some servers quote a part of the key.
            fault = "does not accept the key" if self.key.read() else "needs a key"
            return self.liveness.lose(f"{fault} (401)", self.key.remedy)
        if status in BUSY:
            return self.liveness.lose(f"is busy, and asks for a wait of over two minutes ({status})", "Wait for it")
        if status in NO_UPSTREAM and (lost := await self.liveness.probe()):
            return lost
        remedy = "See its log, and check --base-url and --model."
        if status == 403:
            remedy = f"It may want another key. {self.key.remedy}."
        kind = RefusedError if status in BAD_REQUEST else ServerFaultError
        refusal = kind(f"The server at {self.url} refused the request ({status}: {self._words(error)}). {remedy}")
        refusal.status = status
        return refusal

    def _words(self, error: openai.APIError) -> str:
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        return one_line(ValueError(self.key.hidden_in(str(said or error.message))))
