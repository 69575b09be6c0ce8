"""Errors as OpenAI's clients expect them."""

import logging
import re
from typing import Any

from mlx_notebook.protocol.errors import ChatError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# The engine's errors speak to a notebook's user. These are its words for the same things in a request.
_IN_A_REQUEST = {
    ", or undo or reset the session": ", or send fewer messages",
    "--schema": "response_format",
    "--temp": "temperature",
    "--max-tokens": "max_tokens",
    **{f"--{name}": f"structured_outputs.{name}" for name in ("regex", "choice", "among")},
    "--template-arg": "chat_template_kwargs",
    "--prefill": "continue_final_message",
    "--require-tool": "tool_choice",
    "--tool": "tools",
}
_OF_A_NOTEBOOK = re.compile(r"%chat|%%chat|%config|\bmn\.|--base-url|--overflow")

# Nothing at the level INFO is printed unless someone asks for it, so no line lands in a cell's output.
logger = logging.getLogger("mlx_notebook.server")


def for_a_client(message: str) -> str:
    """An error without the remedies that only a notebook has, and with parameters in place of flags."""
    cause, *remedies = re.split(r"(?<=\.) (?=[A-Z])", message)
    message = " ".join([cause, *(each for each in remedies if not _OF_A_NOTEBOOK.search(each))])
    return re.sub(
        "|".join(f"{words}(?![\\w-])" for words in _IN_A_REQUEST), lambda found: _IN_A_REQUEST[found[0]], message
    )


class HttpError(ChatError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad_parameter(name: str, problem: str) -> HttpError:
    return HttpError(400, f"{name} {problem}.", name)
