"""Talking to one server: finding out what it is, waiting while it is busy, and noticing that it has gone.

All of this runs on the remote back end's event loop.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import httpx2
import openai

from mlx_notebook.backends.remote.api_key import KEY_VARIABLE, api_key, without_key
from mlx_notebook.backends.remote.dialects import MLX_LM, UNKNOWN, Json, Profile, profile_from
from mlx_notebook.protocol.errors import ChatError, one_line

BUSY = (429, 503)
BUSY_SECONDS = 60  # A request gives up once the server has been busy, and has answered nobody, for this long.
CONNECTION_ATTEMPTS = 3
QUIET_SECONDS = 20  # After this long without a word on any reply, the server is asked whether it is still there.
PROBE_SECONDS = 20
PROFILE_SECONDS = 3  # A server that has been left alone for longer may have been restarted with another model.
_TIMED_OUT = "it timed out"
_OWN_HEADERS = {"host", "accept", "content-type", "content-length", "user-agent"}
# openai calls one function before every retry. This leads from there to the request that is being retried.
_before_retry: ContextVar[Callable[[Any], None]] = ContextVar("before_retry")


class ServerLostError(ChatError):
    """No request would succeed now, so the rest of a sweep need not be tried."""


class RefusedError(ChatError):
    """The server answered one request with an error."""


class Server:
    def __init__(self, url: str) -> None:
        self.url = url
        self.loss: tuple[float, ServerLostError] | None = None  # when and how, until the server answers again
        self.compiling = asyncio.Lock()
        self._heard_at = self._active_at = 0.0  # when it last sent a chunk, and when a request last began or ended
        self._deadlines: set[asyncio.Timeout] = set()  # one for each open request, to end it if the server is lost
        self._profile: asyncio.Task[Profile] | None = None
        self._probe: asyncio.Task[ServerLostError | None] | None = None
        self._watch: asyncio.Task[None] | None = None
        # With hundreds of requests open, aiohttp takes a third of the processor time that openai's default does.
        hooks: dict[str, list[Any]] = {"request": [_set_headers], "response": [_retry_only_if_busy]}
        self._client = openai.AsyncOpenAI(
            base_url=url,
            api_key="unused",
            http_client=openai.DefaultAioHttpClient(follow_redirects=False, event_hooks=hooks),
            timeout=openai.Timeout(None, connect=5),
            max_retries=10**6,  # The limit is in `_retrying`, since it depends on the cause.
            on_retry=lambda retry: _before_retry.get()(retry),
        )

    async def close(self) -> None:
        await self._client.close()

    async def profile(self, on_busy: Callable[[], None]) -> Profile:
        """Raises ChatError if the server cannot be reached."""
        task = self._profile
        is_old = not self._deadlines and time.monotonic() - self._active_at > PROFILE_SECONDS
        if task is None or (task.done() and (is_old or task.exception())):
            task = self._profile = asyncio.create_task(self._identify(on_busy))
            # If every request that waits for it is stopped, asyncio would log its error as never read.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(task)

    @asynccontextmanager
    async def stream(self, path: str, body: Json, on_busy: Callable[[], None]) -> AsyncIterator[AsyncIterator[Json]]:
        """A reply's chunks. Leaving the block hangs up. Every failure of the server is raised as a ChatError."""

        async def chunks() -> AsyncIterator[Json]:
            async for chunk in stream:
                self._heard_at, self.loss = time.monotonic(), None
                yield chunk

        async with self._explaining(), self._retrying(on_busy):
            kind = openai.AsyncStream[Any]
            stream = await self._client.post(
                f"{self.url}/{path}", body=body, cast_to=object, stream=True, stream_cls=kind
            )
            async with stream:
                yield chunks()

    async def explain_cut(self, problem: str) -> ChatError:
        """Why a reply broke off. If the server has died, every reply is given that one cause."""
        return await self._check() or ChatError(f"The server at {self.url} {problem}. Run it again.")

    async def _identify(self, on_busy: Callable[[], None]) -> Profile:
        with suppress(RefusedError):  # Not every server lists its models.
            async with self._explaining(), self._retrying(on_busy):
                response = await self._client.get("models", cast_to=httpx2.Response)
                profile = profile_from(_json_in(response))
                # mlx_lm.server does not name itself. It is the one on Python's own HTTP server with this route.
                if profile.dialect is UNKNOWN and response.headers.get("server", "").startswith("BaseHTTP"):
                    health = await self._client.get(f"{self.url.removesuffix('/v1')}/health", cast_to=httpx2.Response)
                    profile.dialect = MLX_LM if _json_in(health) == {"status": "ok"} else UNKNOWN
                return profile
        return Profile(UNKNOWN)

    @asynccontextmanager
    async def _retrying(self, on_busy: Callable[[], None]) -> AsyncIterator[None]:
        """Decide how long openai may retry the request within. Raises TimeoutError or ServerLostError at the end."""
        began_at = self._active_at = time.monotonic()
        lost_connections = 0

        def before_retry(retry: Any) -> None:
            nonlocal lost_connections
            if retry.status_code in BUSY:
                on_busy()
                # A count of tries would not do: while others get through, one row can be unlucky any number of times.
                if time.monotonic() - max(began_at, self._heard_at) > BUSY_SECONDS:
                    self._lose(f"has been busy for {BUSY_SECONDS} s ({retry.status_code})", "Wait for it")
                    deadline.reschedule(0)
            elif (lost_connections := lost_connections + 1) >= CONNECTION_ATTEMPTS:
                deadline.reschedule(0)

        if not self._watch or self._watch.done():
            self._watch = asyncio.create_task(self._watch_for_silence())
        token = _before_retry.set(before_retry)
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                yield
        except TimeoutError:
            if self.loss and self.loss[0] >= began_at:
                raise ServerLostError(str(self.loss[1])) from None
            raise
        finally:
            _before_retry.reset(token)
            self._deadlines.discard(deadline)
            self._active_at = time.monotonic()

    @asynccontextmanager
    async def _explaining(self) -> AsyncIterator[None]:
        try:
            yield
        except (openai.APIConnectionError, TimeoutError):
            raise await self.explain_cut("cut the connection") from None
        except openai.APIStatusError as error:
            if error.status_code == 401:
                # Its own words are left out, since some servers quote a part of the key.
                fault = "does not accept the key" if api_key() else "needs a key"
                raise self._lose(f"{fault} (401)", f"Put the right one in {KEY_VARIABLE}") from None
            if error.status_code in BUSY:
                raise self._lose(f"is busy, and asks for a long wait ({error.status_code})", "Wait for it") from None
            if error.status_code in (502, 504) and (lost := await self._check()):
                raise lost from None
            remedy = "Check --base-url, which usually ends in /v1, and --model." if error.status_code < 500 else ""
            remedy = remedy if error.status_code in (404, 405) or error.status_code < 400 else "See its log."
            raise RefusedError(
                f"The server at {self.url} refused the request ({error.status_code}: {_words(error)}). {remedy}"
            ) from None
        except openai.APIError as error:
            raise await self.explain_cut(f"failed during the reply ({_words(error)})") from None
        except ValueError:
            raise await self.explain_cut("cut the reply off, or sent something that is not JSON") from None

    async def _watch_for_silence(self) -> None:
        """A machine that is switched off closes no connection, so its replies would wait for ever."""
        while True:
            heard_at = self._heard_at
            await asyncio.sleep(QUIET_SECONDS)
            if not self._deadlines:
                return
            if self._heard_at == heard_at and await self._check():
                for deadline in self._deadlines:
                    if not deadline.expired():
                        deadline.reschedule(0)

    async def _check(self) -> ServerLostError | None:
        """Ask whether the server is still there. Requests that fail together share one answer."""
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._ask_if_there())
        lost = await asyncio.shield(self._probe)
        return lost and ServerLostError(str(lost))

    async def _ask_if_there(self) -> ServerLostError | None:
        heard_at = self._heard_at
        try:
            await self._client.get("models", cast_to=bytes, options={"max_retries": 0, "timeout": PROBE_SECONDS})
            return None
        except openai.APIStatusError as error:
            # These two come from a proxy whose server has gone.
            if error.status_code not in (502, 504):
                return None
            cause = str(error.status_code)
        except openai.APIConnectionError as error:
            # A server that is too loaded to answer this may still be sending its replies.
            if (cause := _root_cause(error)) == _TIMED_OUT and self._heard_at != heard_at:
                return None
        return self._lose(f"does not answer ({cause})", "Start it or check --base-url")

    def _lose(self, problem: str, remedy: str) -> ServerLostError:
        error = ServerLostError(f"The server at {self.url} {problem}. {remedy}, then run this again.")
        self.loss = time.monotonic(), error
        if self._profile and self._profile.done():
            self._profile = None
        return ServerLostError(str(error))


async def _set_headers(request: httpx2.Request) -> None:
    """Send our key and nothing else. openai adds headers from OPENAI_* variables, which are meant for OpenAI."""
    for name in set(request.headers) - _OWN_HEADERS:
        del request.headers[name]
    if key := api_key():
        request.headers["authorization"] = f"Bearer {key}"


async def _retry_only_if_busy(response: httpx2.Response) -> None:
    """openai would retry any 5xx, and llama-server gives 500 for a request that it can never answer."""
    if response.status_code not in BUSY:
        response.headers["x-should-retry"] = "false"


def _json_in(response: httpx2.Response) -> Any:
    with suppress(ValueError):
        return response.json()


def _words(error: openai.APIError) -> str:
    said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
    return one_line(ValueError(without_key(str(said or error.message))))


def _root_cause(error: BaseException) -> str:
    """openai's own class is no guide, since on aiohttp it calls a refused connection a timeout."""
    while (cause := error.__cause__) and not isinstance(error, TimeoutError):
        error = cause
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return _TIMED_OUT if isinstance(error, TimeoutError) else one_line(error, 120)
