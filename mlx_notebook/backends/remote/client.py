"""The openai client, set up for a server that is not OpenAI's."""

import functools
from collections.abc import Callable
from typing import Any

import httpx2
import openai

from mlx_notebook.backends.remote.api_key import ApiKey, is_loopback

BUSY = (429, 503)
CONNECT_SECONDS = 5
_OWN_HEADERS = {"host", "accept", "content-type", "content-length", "user-agent"}


def make_client(url: str, key: ApiKey, on_retry: Callable[[int | None], None]) -> openai.AsyncOpenAI:
    """It retries a busy server or a lost connection until its task is cancelled.

    `on_retry` is called before each wait, with the status, which is None for a lost connection.
    """
    hooks: dict[str, list[Any]] = {"request": [functools.partial(_set_headers, key)], "response": [_retry_only_if_busy]}
    mounts = {f"all://{httpx2.URL(url).netloc.decode()}": None} if is_loopback(url) else {}  # None is no proxy.
    return openai.AsyncOpenAI(
        base_url=url,
        api_key="unused",
        # With hundreds of requests open, aiohttp takes a third of the processor time that openai's default does.
        http_client=openai.DefaultAioHttpClient(follow_redirects=False, event_hooks=hooks, mounts=mounts),
        timeout=openai.Timeout(None, connect=CONNECT_SECONDS),
        max_retries=10**6,
        on_retry=lambda retry: on_retry(retry.status_code),
    )


async def _set_headers(key: ApiKey, request: httpx2.Request) -> None:
    """Send our key and nothing else. openai adds headers from OPENAI_* variables, which are meant for OpenAI."""
    for name in set(request.headers) - _OWN_HEADERS:
        del request.headers[name]
    if secret := key.read():
        request.headers["authorization"] = f"Bearer {secret}"


async def _retry_only_if_busy(response: httpx2.Response) -> None:
    """openai would retry any 5xx, and llama-server gives 500 for a request that it can never answer."""
    if response.status_code not in BUSY:
        response.headers["x-should-retry"] = "false"
