"""One place in a cell's output: a live view first, if anyone is watching, then the saved bundle."""

import contextvars
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from mlx_notebook.chat.pending import Work
from mlx_notebook.notebook.views.html import Bundle
from mlx_notebook.notebook.views.pump import pump

MakeBundle = Callable[[bool], Bundle]  # told whether the output is stale
WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
FIRST_KEYFRAME_SECONDS = 0.2

# Finished views whose page has not said that it shows the saved output. After a page reload it never
# will, and closing the widget would blank the reply, so the latest few stay open.
_lingering: deque["LiveView"] = deque()
MAX_LINGERING = 16


class Stream(Protocol):
    kind: str
    heading: str

    @property
    def work(self) -> Work: ...
    @property
    def done(self) -> bool: ...
    def watch(self, callback: Callable[[], None]) -> None: ...
    def setup(self) -> dict[str, Any]: ...
    def delta(self, last: bool) -> dict[str, Any]: ...
    def whole(self) -> dict[str, Any]: ...
    def ending(self) -> dict[str, Any]: ...


class Output:
    def __init__(self, shell: Any, make_bundle: MakeBundle, updatable: bool) -> None:
        self._publisher = shell.display_pub
        self._make_bundle = make_bundle
        self._id = uuid.uuid4().hex if updatable else None
        # ipykernel finds the cell that a message belongs to in a context variable.
        self._context = contextvars.copy_context()
        self.lock = threading.RLock()
        self._view: LiveView | None = None
        self._stale = False

    def show(self) -> None:
        bundle = self._make_bundle(False)
        self._publish(bundle.data, bundle.metadata)

    def stream(self, stream: Stream, blocking: bool) -> None:
        view = self._view = LiveView(self, stream, blocking)
        unfinished = f"{stream.heading}\n[This was saved before it finished. Run the cell again.]"
        self._publish({"text/plain": unfinished, WIDGET_TYPE: view.reference}, {})
        stream.watch(lambda: pump.wake(view))
        pump.wake(view)

    def finish(self) -> None:
        """Send the final output now, while the cell that blocked for it is still running."""
        if view := self._view:
            view.flush()

    def mark_stale(self) -> None:
        with self.lock:
            self._stale = True
            if self._id and not self._view:
                self.replace()

    def replace(self) -> None:
        self._view, bundle = None, self._make_bundle(self._stale)
        self.in_cell(self._publish, bundle.data, bundle.metadata, update=True)

    def in_cell(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        self._context.copy().run(function, *args, **kwargs)

    def _publish(self, data: Mapping[str, Any], metadata: dict[str, Any], update: bool = False) -> None:
        tagged = {"transient": {"display_id": self._id}, "update": update} if self._id else {}
        self._publisher.publish(dict(data), metadata, **tagged)


class LiveView:
    """Numbers the deltas, and sends a keyframe, which holds everything, to a page that has missed some."""

    def __init__(self, output: Output, stream: Stream, blocking: bool) -> None:
        from mlx_notebook.notebook.views.widget import LiveWidget  # headless runs never pay for importing ipywidgets

        self._output, self._stream = output, stream
        self._widget = LiveWidget(setup={"kind": stream.kind, "blocking": blocking, **stream.setup()})
        self._widget.on_msg(self._receive)
        self.reference = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        self._number = 0
        self._asked = self._heard = self._ended = self._released = False
        self._opened_at = time.monotonic()
        self._keyframe_after = FIRST_KEYFRAME_SECONDS

    def flush(self) -> int:
        with self._output.lock:
            if self._released or (self._ended and not self._asked):
                return 0
            done = self._stream.done
            message = {} if self._ended else self._stream.delta(last=done)
            if self._keyframe_is_due(done):
                message = {"keyframe": True, **self._stream.whole()}
            if done:
                message["ending"] = self._stream.ending()
            if message:
                self._number += 1
                self._output.in_cell(self._widget.send, {"number": self._number, **message})
            if self._ended or not done:
                return bool(message)
            self._ended = True
            self._output.replace()
        self._linger()
        return 4  # the ending, the saved output, and the closing of the widget and of its layout

    def release(self) -> None:
        with self._output.lock:
            if not self._released:
                self._released = True
                self._output.in_cell(self._widget.release)

    def _keyframe_is_due(self, done: bool) -> bool:
        asked, self._asked = self._asked, False
        # While a cell blocks the kernel, a page's request cannot arrive. Doubling keeps the cost linear.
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
