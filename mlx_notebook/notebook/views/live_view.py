"""The kernel's side of a live view: the widget that shows a reply or a sweep until its saved output replaces it."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakValueDictionary

from mlx_notebook.chat.pending import Work
from mlx_notebook.formatting import encodable
from mlx_notebook.notebook.views.pump import pump

FIRST_KEYFRAME_SECONDS = 0.2
WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"

# These views have ended, but their page has not said that it shows the saved output. Without the JupyterLab
# extension a reloaded page never will, and closing the widget would blank the reply, so the latest few stay open.
_lingering: deque["LiveView"] = deque()
MAX_LINGERING = 16
streaming: WeakValueDictionary[str | None, Work] = WeakValueDictionary()  # by the id of its output


class Stream(Protocol):
    """The messages that bring a page up to date with one reply or sweep."""

    kind: str
    heading: str

    @property
    def work(self) -> Work: ...

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back whenever there is something new to send."""

    def setup(self) -> dict[str, Any]:
        """What the page needs before the first delta."""

    def delta(self, last: bool) -> dict[str, Any]:
        """What is new since the last call."""

    def whole(self) -> dict[str, Any]:
        """All the deltas so far as one, for a page that starts empty."""

    def ending(self) -> dict[str, Any]: ...


class Host(Protocol):
    """The output that a live view is in."""

    id: str | None
    lock: Any

    def in_cell(self, function: Callable[..., object], *args: Any) -> None: ...

    def replace_live_view(self) -> None: ...


class LiveView:
    """Numbers the deltas, and sends a keyframe, which holds everything, to a page that has missed some."""

    def __init__(self, output: Host, stream: Stream) -> None:
        self._output, self._stream = output, stream
        streaming[output.id] = stream.work
        self._widget: Any = None
        self._number = 0
        self._asked = self._heard = self._ended = self._released = False
        self._opened_at = time.monotonic()
        self._keyframe_after = FIRST_KEYFRAME_SECONDS

    def open(self) -> dict[str, Any]:
        """Make its widget, in place of any earlier one, and return the data of an output that shows it."""
        from mlx_notebook.notebook.views.widget import LiveWidget  # A headless run never pays for importing ipywidgets.

        if self._widget:
            self._widget.release()
        self._widget = LiveWidget(encodable({"id": self._output.id, "kind": self._stream.kind, **self._stream.setup()}))
        self._widget.on_msg(self._receive)
        return {WIDGET_TYPE: {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}}

    def flush(self) -> int:
        """Send what is new, and return how many messages that took."""
        with self._output.lock:
            if self._released or (self._ended and not self._asked):
                return 0
            done = self._stream.work.done
            message = {} if self._ended else self._stream.delta(last=done)
            if self._keyframe_is_due(done):
                message = {"keyframe": True, **self._stream.whole()}
            if done:
                message["ending"] = self._stream.ending()
            if message:
                self._number += 1
                self._output.in_cell(self._widget.send, {"number": self._number, **encodable(message)})
            if self._ended or not done:
                return bool(message)
            self._ended = True
            self._output.replace_live_view()
        self._linger()
        return 4  # That is the ending, the saved output, and the closing of the widget and of its layout.

    def release(self) -> None:
        with self._output.lock:
            if not self._released:
                self._released = True
                self._output.in_cell(self._widget.release)

    def _keyframe_is_due(self, done: bool) -> bool:
        asked, self._asked = self._asked, False
        # While a cell blocks the kernel, the page's request for a keyframe cannot arrive, so send some unasked.
        # Doubling the wait between them keeps their total size in proportion to the reply.
        age = time.monotonic() - self._opened_at
        if not self._heard and not done and age >= self._keyframe_after:
            self._keyframe_after = 2 * age
            return True
        return asked

    def _linger(self) -> None:
        if not self._heard:
            self.release()
            return
        _lingering.append(self)
        while len(_lingering) > MAX_LINGERING:
            _lingering.popleft().release()

    def _receive(self, _widget: Any, message: Any, _buffers: Any) -> None:
        kind = message.get("type") if isinstance(message, dict) else None
        if kind == "stop":
            self._stream.work.cancel()
        elif kind == "catch_up":
            self._asked = self._heard = True
            pump.wake(self)
        elif kind == "replaced" and self._ended:
            self.release()
            if self in list(_lingering):
                _lingering.remove(self)
