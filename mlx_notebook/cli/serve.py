"""`mlx-notebook serve`: the endpoint as a process."""

import logging
import signal

from mlx_notebook.backends.remote.api_key import KEY_VARIABLE, ApiKey
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.server.errors import logger
from mlx_notebook.server.server import Server


def serve(port: int, model: str | None) -> None:
    """Answer requests until the process is interrupted or terminated."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logger.setLevel(logging.INFO)
    default_runtime.configure({"model": model})
    given_key = ApiKey(KEY_VARIABLE).read()
    server = Server(default_runtime, port, given_key)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(f"Listening at {server.base_url}")
        print(f"The key is in {KEY_VARIABLE}." if given_key else f"The key is {server.api_key}", flush=True)
        while True:
            signal.pause()
    finally:
        server.close()
