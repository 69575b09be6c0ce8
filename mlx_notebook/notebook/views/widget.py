"""The anywidget behind a live view. It holds no text: that travels as messages."""

import logging
import uuid
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets

STATIC = files("mlx_notebook") / "static"
_ID_PREFIX = "mlxn-"


class LiveWidget(anywidget.AnyWidget):
    _esm = (STATIC / "widget.js").read_text(encoding="utf-8")
    _css = (STATIC / "widget.css").read_text(encoding="utf-8")
    setup: traitlets.Dict = traitlets.Dict().tag(sync=True)

    def __init__(self, setup: dict[str, Any]) -> None:
        super().__init__(model_id=_new_id(), layout=ipywidgets.Layout(model_id=_new_id()), setup=setup)

    def release(self) -> None:
        self._msg_callbacks.callbacks.clear()
        self.layout.close()
        self.close()


def _new_id() -> str:
    return _ID_PREFIX + uuid.uuid4().hex


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(f"No such comm: {_ID_PREFIX}")


# A page's message can cross with the closing of its view. That is harmless, but the warning would go to stderr, and so
# into the output of some other cell.
logging.getLogger("Comm").addFilter(_is_worth_logging)
