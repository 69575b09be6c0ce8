"""The server's key. It is read from the environment for each request, and kept nowhere."""

import os

from mlx_notebook.protocol.errors import ChatError

KEY_VARIABLE = "MLX_NOTEBOOK_API_KEY"


def api_key() -> str:
    """The key, or nothing if none is set."""
    return os.environ.get(KEY_VARIABLE, "").strip()


def check_api_key() -> None:
    """Raise ChatError for a key that no header can hold, since an HTTP library would quote it in its own error."""
    if not (api_key().isascii() and api_key().isprintable()):
        raise ChatError(f"{KEY_VARIABLE} has a line break or a character beyond ASCII. Set it again.")


def without_key(text: str) -> str:
    """Words from a server, which may have quoted the request's headers."""
    # A shorter key is only a placeholder, such as "1", and replacing it would garble the rest.
    return text.replace(api_key(), f"[{KEY_VARIABLE}]") if len(api_key()) >= 6 else text
