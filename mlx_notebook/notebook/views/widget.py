"""The anywidget behind a live view. It holds no text: that travels as messages."""

from importlib.resources import files

import anywidget
import traitlets

STATIC = files("mlx_notebook") / "static"


class LiveWidget(anywidget.AnyWidget):
    _esm = (STATIC / "widget.js").read_text(encoding="utf-8")
    _css = (STATIC / "widget.css").read_text(encoding="utf-8")
    setup: traitlets.Dict = traitlets.Dict().tag(sync=True)

    def release(self) -> None:
        self._msg_callbacks.callbacks.clear()
        self.layout.close()
        self.close()
