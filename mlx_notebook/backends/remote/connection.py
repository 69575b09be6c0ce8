"""Requests to one server: waiting while it is busy, and putting its failures into words.

All of this runs on the remote back end's event loop.
"""

import asyncio
import itertools
import json
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypeVar

import aiohttp

from mlx_notebook.backends.remote.api_key import ApiKey
from mlx_notebook.backends.remote.client import Client, events, seconds_to_wait
from mlx_notebook.backends.remote.dialects import Json
from mlx_notebook.backends.remote.liveness import NO_UPSTREAM, Liveness
from mlx_notebook.protocol.errors import ChatError, FaultError, one_line

BUSY = (429, 503)
BUSY_SECONDS = 60  # A request gives up once the server has been busy, and has answered nobody, for this long.
LONGEST_WAIT_SECONDS = 120
CONNECTION_ATTEMPTS = 3
BAD_REQUEST = (400, 413, 422)
PAYMENT_REQUIRED = 402
# Servers give these the status of a busy one, but no short wait would help.
_SPENT_QUOTA = re.compile(r"insufficient.(quota|balance|credit|funds)|billing_|spending.(cap|limit)", re.IGNORECASE)
OnBusy = Callable[[], None]
T = TypeVar("T")
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


class RefusedError(ChatError):
    """The server answered one request with an error."""

    url: str
    status: int
    words: str  # the server's own

    @classmethod
    def of(cls, url: str, status: int, words: str, remedy: str) -> "RefusedError":
        refusal = cls(f"The server at {url} refused the request ({status}: {words}). {remedy}")
        refusal.url, refusal.status, refusal.words = url, status, words
        return refusal

    def with_remedy(self, remedy: str) -> "RefusedError":
        return self.of(self.url, self.status, self.words, remedy)


class ServerFaultError(RefusedError, FaultError):
    """The server answered with an error that is not about the request's content, such as a 500."""


class _Busy(Exception):
    def __init__(self, status: int, words: str, seconds: float | None = None) -> None:
        self.cause, self.seconds = f"{status}: {words}", seconds


class Answer(NamedTuple):
    headers: Mapping[str, str]
    json: Any  # None if it is not JSON


class Connection:
    """Every failure of the server is raised as a ChatError."""

    def __init__(self, url: str, key: ApiKey) -> None:
        self.url, self.key = url, key
        self._client = Client(url, key)
        self.liveness = Liveness(url, self._client)

    async def close(self) -> None:
        await self._client.close()

    async def get(self, url: str, on_busy: OnBusy) -> Answer:
        return await self._request(url, None, _whole, on_busy)

    async def post(self, path: str, body: Json, on_busy: OnBusy) -> Any:
        return (await self._request(f"{self.url}/{path}", body, _whole, on_busy)).json

    async def stream(self, path: str, body: Json, on_busy: OnBusy, take: Callable[[Json], bool]) -> None:
        """Give each of a reply's chunks to `take`, and hang up if that returns True."""

        async def read(response: aiohttp.ClientResponse) -> None:
            is_first = True
            async with aclosing(events(response)) as chunks:
                async for chunk in chunks:
                    if error := chunk.get("error"):
                        # Some servers accept a request, and only then say that they are busy.
                        if is_first and isinstance(error, dict) and str(error.get("code")) in map(str, BUSY):
                            raise self._busy_or_spent(int(error["code"]), error, None)
                        raise await self.explain_cut(f"failed during the reply ({self._words(error)})")
                    is_first, self.liveness.heard_at = False, time.monotonic()
                    if take(chunk):
                        return

        await self._request(f"{self.url}/{path}", body, read, on_busy)

    async def explain_cut(self, problem: str) -> ChatError:
        """Why a reply broke off. If the server has died, every reply is given that one cause."""
        own = FaultError(f"The server at {self.url} {problem}. Run this again, or see its log if you can.")
        return await self.liveness.probe() or own

    async def _request(
        self, url: str, body: Json | None, read: Callable[[aiohttp.ClientResponse], Awaitable[T]], on_busy: OnBusy
    ) -> T:
        content, began_at = None if body is None else _encoded(body), time.monotonic()
        attempts = itertools.count()
        try:
            async with self.liveness.watching():
                while True:
                    try:
                        async with await self._connected(url, content) as response:
                            if response.status >= 300:
                                raise await self._explain_status(response)
                            return await read(response)
                    except _Busy as busy:
                        on_busy()
                        await asyncio.sleep(self._wait_for(busy, next(attempts), began_at))
        except (aiohttp.ClientError, TimeoutError):
            raise await self.explain_cut("cut the connection") from None
        except ValueError:
            raise await self.explain_cut("cut the reply off, or sent something that is not JSON") from None

    async def _connected(self, url: str, content: bytes | None) -> aiohttp.ClientResponse:
        for attempt in range(CONNECTION_ATTEMPTS - 1):
            with suppress(aiohttp.ClientConnectionError):
                return await self._client.send(url, content)
            await asyncio.sleep(_backoff(attempt))
        return await self._client.send(url, content)

    def _wait_for(self, busy: _Busy, attempt: int, began_at: float) -> float:
        """The seconds until the next try. Raises ServerLostError if there should be none."""
        if busy.seconds and busy.seconds > LONGEST_WAIT_SECONDS:
            raise self.liveness.lose(f"is busy, and asks for a wait of over two minutes ({busy.cause})", "Wait for it")
        # A count of tries would not do: while others get through, one row can be unlucky any number of times.
        if time.monotonic() - max(began_at, self.liveness.heard_at) > BUSY_SECONDS:
            raise self.liveness.lose(f"has been busy for {BUSY_SECONDS} s ({busy.cause})", "Wait for it")
        return busy.seconds if busy.seconds and busy.seconds > 0 else _backoff(attempt)

    async def _explain_status(self, response: aiohttp.ClientResponse) -> Exception:
        status = response.status
        said = (await _whole(response)).json or await response.text(errors="replace") or response.reason
        if status in (*BUSY, PAYMENT_REQUIRED):
            return self._busy_or_spent(status, said, seconds_to_wait(response.headers))
        if status == 401:
            # Its own words are left out, since some servers quote a part of the key.
            fault = "does not accept the key" if self.key.read() else "needs a key"
            return self.liveness.lose(f"{fault} (401)", self.key.remedy)
        if status in NO_UPSTREAM and (lost := await self.liveness.probe()):
            return lost
        remedy = "Change what it objects to." if status in BAD_REQUEST else "Check --base-url and --model, and any log."
        if status == 403:
            remedy = f"It may want another key. {self.key.remedy}."
        kind = RefusedError if status in BAD_REQUEST else ServerFaultError
        return kind.of(self.url, status, self._words(said), remedy)

    def _busy_or_spent(self, status: int, said: Any, seconds: float | None) -> Exception:
        is_daily = not seconds and re.search("per.?day", str(said), re.IGNORECASE)  # A rolling limit names its wait.
        if status == PAYMENT_REQUIRED or _SPENT_QUOTA.search(str(said)) or is_daily:
            problem = f"says that the account's quota is spent ({status}: {self._words(said)})"
            return self.liveness.lose(problem, "See to its plan or its balance")
        return _Busy(status, self._words(said), seconds)

    def _words(self, said: Any) -> str:
        return one_line(ValueError(self.key.hidden_in(_cause_in(said))))


def _cause_in(said: Any) -> str:
    """The words of an error, however it is wrapped. A gateway gives those of the server behind it as `raw`."""
    if isinstance(said, list):
        return "; ".join(map(_cause_in, said))
    if not isinstance(said, dict) or not (key := next(filter(said.get, ("error", "message", "detail", "msg")), None)):
        return str(said)
    metadata, place = said.get("metadata"), said.get("loc") or said.get("param")
    behind = metadata.get("raw") if isinstance(metadata, dict) else None
    words = _cause_in(said[key]) + (f": {_cause_in(behind)}" if behind else "")
    field = ".".join(map(str, place)) if isinstance(place, list) else str(place or "")
    return words if field in words else f"{field}: {words}"


def _encoded(body: Json) -> bytes:
    try:
        return _encode(body).encode()
    except ValueError as error:
        problem = "a lone surrogate" if isinstance(error, UnicodeError) else "NaN or infinity"
        raise ChatError(f"The request was not sent, as it holds {problem}, which JSON cannot. Remove that.") from None


async def _whole(response: aiohttp.ClientResponse) -> Answer:
    content = await response.read()
    with suppress(ValueError):
        return Answer(response.headers, json.loads(content))
    return Answer(response.headers, None)


def _backoff(attempt: int) -> float:
    return min(0.5 * 2.0 ** min(attempt, 4), 8) * random.uniform(0.75, 1)
