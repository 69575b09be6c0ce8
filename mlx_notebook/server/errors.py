"""Errors as OpenAI's clients expect them."""

from typing import Any

from mlx_notebook.protocol.errors import ChatError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(ChatError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def to_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad_parameter(name: str, problem: str) -> HttpError:
    return HttpError(400, f"{name} {problem}.", name)
