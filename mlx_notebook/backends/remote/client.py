"""HTTP to one server, with our own key and nothing else."""

import asyncio
import email.utils
import json
import os
import ssl
import time
import urllib.request
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import truststore

from mlx_notebook.backends.remote.api_key import ApiKey, is_loopback

CONNECT_SECONDS = 5


class Client:
    """It follows no redirect and keeps no cookie. Make it and call it on one event loop."""

    def __init__(self, url: str, key: ApiKey) -> None:
        self._key, self._proxy = key, _proxy_for(url)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_certificates() if url.startswith("https") else True),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(self, url: str, body: bytes | None = None) -> aiohttp.ClientResponse:
        """Get, or with a body post. It returns once the headers have come, and the caller releases the response."""
        headers = {"Accept": "application/json"} | ({"Content-Type": "application/json"} if body else {})
        if secret := self._key.read():
            headers["Authorization"] = f"Bearer {secret}"
        request = self._session.post if body else self._session.get
        return await request(url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False)


async def events(response: aiohttp.ClientResponse) -> AsyncGenerator[Any, None]:
    """The JSON of each server-sent event, up to `[DONE]`. Raises ValueError for one that is not JSON."""
    rest = b""
    data: list[bytes] = []
    while not response.content.at_eof() or rest or data:
        # The stream's end also ends its last event.
        lines = (rest + (await response.content.readany() or b"\n\n")).splitlines(keepends=True)
        rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif not line.strip():
                text, data = b"".join(data).strip(), []
                if text.startswith(b"[DONE]"):
                    await _read_to_end(response)
                    return
                if text:
                    yield json.loads(text.decode())


def seconds_to_wait(headers: Mapping[str, str]) -> float | None:
    """What a busy server asks for, in milliseconds, in seconds or as a date."""
    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) / scale
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


async def _read_to_end(response: aiohttp.ClientResponse) -> None:
    """Only then can the connection serve another request. A server that keeps it open is not waited for."""
    if not response.content.is_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(1):
                await response.content.wait_eof()


def _proxy_for(url: str) -> str | None:
    # aiohttp's own `trust_env` would also send the passwords in ~/.netrc.
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    if is_loopback(url) or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _certificates() -> ssl.SSLContext:
    """Those that the environment names, or else the system's, which Python on a Mac does not find by itself."""
    is_named = os.environ.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}
    return ssl.create_default_context() if is_named else truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
