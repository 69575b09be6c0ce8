"""What every route does first: refuse a stranger, a web page and a body that is too large."""

import json
import secrets
from typing import Any

from tornado import web

from mlx_notebook.formatting import encodable, size
from mlx_notebook.protocol.errors import one_line
from mlx_notebook.server.errors import HttpError, logger

MAX_BODY_BYTES = 32_000_000


# The body is streamed so that `prepare` runs before any of it is read.
@web.stream_request_body
class Guarded(web.RequestHandler):
    """The application's settings must have the `api_key` and the `port`."""

    def prepare(self) -> None:
        self.body = bytearray()
        headers, port = self.request.headers, self.settings["port"]
        own_hosts = (f"127.0.0.1:{port}", f"localhost:{port}")
        # A web page can reach loopback, from its own origin or through a name that it has pointed here.
        if headers.get("Host", "").lower() not in own_hosts:
            raise HttpError(403, f"This server answers only to the host {own_hosts[0]}. Use its base_url.")
        if headers.get("Origin") not in (None, *(f"http://{host}" for host in own_hosts)):
            raise HttpError(403, "This server takes no request from a web page.")
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self.settings["api_key"].encode()):
            raise HttpError(401, "The key is missing or wrong. Give the server's api_key.", code="invalid_api_key")
        length = headers.get("Content-Length", "")
        if length.isdecimal() and int(length[:20]) > MAX_BODY_BYTES:
            raise HttpError(413, f"The body is over the limit of {size(MAX_BODY_BYTES)}. Send less.")

    def data_received(self, chunk: bytes) -> None:
        self.body += chunk

    def write_json(self, value: Any) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(encodable(value)))

    def write_error(self, status_code: int, **details: Any) -> None:
        _, error, _ = details.get("exc_info", (None, None, None))
        if not isinstance(error, HttpError):
            cause = f"{type(error).__name__}: {one_line(error)}" if error and status_code >= 500 else self._reason
            error = HttpError(status_code, f"The request failed ({cause}).")
        self.log_failure(error)
        self.set_status(error.status)
        if error.status == 429:
            self.set_header("Retry-After", "1")
        self.write_json(error.to_json())

    def log_failure(self, error: HttpError) -> None:
        logger.info("%s %r: %d %r", self.request.method, self.request.path[:100], error.status, str(error))

    def log_exception(self, kind: Any, error: Any, traceback: Any) -> None:
        if not isinstance(error, HttpError | web.HTTPError):
            logger.info("A request failed unexpectedly", exc_info=error)
