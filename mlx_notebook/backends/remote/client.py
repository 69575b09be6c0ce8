"""The openai client, set up for a server that is not OpenAI's."""

from collections.abc import Callable
from typing import Any

import httpx2
import openai

from mlx_notebook.backends.remote.api_key import api_key

BUSY = (429, 503)
CONNECT_SECONDS = 5
_OWN_HEADERS = {"host", "accept", "content-type", "content-length", "user-agent"}
_WITHOUT_PROXY = dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]"))


def make_client(url: str, on_retry: Callable[[int | None], None]) -> openai.AsyncOpenAI:
    """It retries a busy server or a lost connection until its task is cancelled.

    `on_retry` is called before each wait, with the status, which is None for a lost connection.
    """
    hooks: dict[str, list[Any]] = {"request": [_set_headers], "response": [_retry_only_if_busy]}
    return openai.AsyncOpenAI(
        base_url=url,
        api_key="unused",
        # With hundreds of requests open, aiohttp takes a third of the processor time that openai's default does.
        http_client=openai.DefaultAioHttpClient(follow_redirects=False, event_hooks=hooks, mounts=_WITHOUT_PROXY),
        timeout=openai.Timeout(None, connect=CONNECT_SECONDS),
        max_retries=10**6,
        on_retry=lambda retry: on_retry(retry.status_code),
    )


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
