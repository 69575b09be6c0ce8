"""Keeping an interrupt from landing in the middle of a change.

Python runs a signal's handler on the main thread, between any two calls, and the handler may raise. No amount of
try/finally makes a change of several steps safe from that. So the signal is held until the change is whole.
"""

import inspect
import os
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

# Time limits are commonly made from an alarm whose handler raises, which cuts in just as an interrupt does.
SIGNALS = (signal.SIGINT, signal.SIGALRM)
# If a signal has been held this long, the next one gets through, so that a stalled disk cannot trap the user.
PATIENCE_SECONDS = 3.0


class _Hold:
    """A signal handler that notes each signal, to give it to the real handler later."""

    def __init__(self) -> None:
        self.handlers = {number: handler for number in SIGNALS if callable(handler := signal.getsignal(number))}
        self.held_since: dict[int, float] = {}
        self.is_on = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if not self.is_on or now - self.held_since.setdefault(number, now) > PATIENCE_SECONDS:
            self.held_since.pop(number, None)
            self.handlers[signal.Signals(number)](number, frame)

    def deliver(self) -> None:
        for number in list(self.held_since):
            self(number, inspect.currentframe())


class _ThisThread(threading.local):
    hold: _Hold | None = None  # Only the main thread ever has one.


_this_thread = _ThisThread()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Within it an interrupt is held, and raised at its end. It nests, and also serves as a decorator.

    Keep it to quick changes of shared state. Users' own functions belong outside it, and a wait that may be long
    belongs outside it or in `interruptible`.
    """
    if _this_thread.hold or threading.current_thread() is not threading.main_thread():
        yield
        return
    hold = _Hold()
    try:
        for number in hold.handlers:
            signal.signal(number, hold)
        _this_thread.hold = hold
        yield
    finally:
        _this_thread.hold = None
        try:
            for number, handler in reversed(hold.handlers.items()):
                signal.signal(number, handler)
        finally:
            hold.is_on = False  # If a signal cut the loop short, the handlers that are left pass signals straight on.
        hold.deliver()


@contextmanager
def interruptible() -> Iterator[None]:
    """Within it an interrupt is raised at once, and so is one that an `uninterrupted` block around it has held."""
    if not (hold := _this_thread.hold):
        yield
        return
    try:
        _this_thread.hold, hold.is_on = None, False
        hold.deliver()
        yield
    finally:
        _this_thread.hold, hold.is_on = hold, True


def brief_interrupt(text: str) -> KeyboardInterrupt:
    """An interrupt that IPython shows as this one line, with no traceback."""
    interrupt = KeyboardInterrupt(text)
    interrupt._render_traceback_ = lambda: [f"KeyboardInterrupt: {text}"]  # type: ignore[attr-defined]
    return interrupt


def interrupt_is_held() -> bool:
    """Whether this thread will be interrupted when its `uninterrupted` block ends, so long work should stop."""
    return _this_thread.hold is not None and signal.SIGINT in _this_thread.hold.held_since


class StateLock:
    """A re-entrant lock whose holder is `uninterrupted`. A forked child finds it free."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._entered: list[AbstractContextManager[None] | None] = []
        _state_locks.add(self)

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread() or _this_thread.hold:
            self._lock.acquire()  # No interrupt can land here, and a large sweep comes this way often.
            self._entered.append(None)
            return
        block = self._held()
        block.__enter__()
        self._entered.append(block)

    def __exit__(self, *error: Any) -> None:
        if block := self._entered.pop():
            block.__exit__(*error)
        else:
            self._lock.release()

    @contextmanager
    def _held(self) -> Iterator[None]:
        with uninterrupted(), self._lock:
            yield


_state_locks: weakref.WeakSet[StateLock] = weakref.WeakSet()


def _after_fork() -> None:
    """In a forked child, give up the locks and the hold of the threads that did not come along."""
    for lock in _state_locks:
        lock._lock = threading.RLock()
    for handler in map(signal.getsignal, SIGNALS):
        if isinstance(handler, _Hold) and handler is not _this_thread.hold:
            handler.is_on = False


os.register_at_fork(after_in_child=_after_fork)
