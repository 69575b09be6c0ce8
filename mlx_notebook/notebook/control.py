"""The page's requests on the kernel's control channel, which is read even while a cell runs. See js/src/control.js."""

from collections.abc import Callable
from typing import Any

from mlx_notebook.notebook.views import sweep_pages
from mlx_notebook.notebook.views.live_view import streaming

MESSAGE_TYPE = "mlx_notebook_request"


def listen(kernel: Any) -> Callable[[], object]:
    """Returns a function that undoes this."""

    def receive(_stream: Any, _sender: Any, message: dict[str, Any]) -> None:
        content = message["content"]
        if work := streaming.get(content.get("stop")):
            work.cancel()
        elif "rows_of" in content:
            page = sweep_pages.answer(content["rows_of"], sweep_pages.Query(**content["query"]))
            # On this channel the answer arrives before the kernel says that it is done with the request.
            kernel.session.send(kernel.iopub_socket, "mlx_notebook_answer", page, parent=message)

    handlers = getattr(kernel, "control_handlers", {})
    handlers[MESSAGE_TYPE] = receive
    return lambda: handlers.pop(MESSAGE_TYPE, None)
