"""All that is known of one reply so far. A back end writes to it, from any thread, and anyone reads."""

import functools
import logging
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import cast

from mlx_notebook.chat.replies.tool_use import ToolUse
from mlx_notebook.interrupts import brief_interrupt, interruptible, uninterrupted
from mlx_notebook.protocol.backend import Cancel
from mlx_notebook.protocol.errors import ChatError, FaultError
from mlx_notebook.protocol.events import (
    UNREPORTED,
    Called,
    Cancelled,
    Counted,
    Delta,
    Ending,
    Event,
    Failed,
    Finished,
    Notice,
    Progress,
    Started,
    Token,
    Usage,
)
from mlx_notebook.protocol.messages import ToolCall
from mlx_notebook.protocol.result import Result
from mlx_notebook.protocol.shared_ids import shared_ids
from mlx_notebook.worker import Worker

Callback = Callable[[], None]
ONLY_THE_WAIT_ENDED = "The wait has ended, but the reply goes on. To stop it, call its cancel(), or run `%chat stop`."
LEFT_TO_THE_PARENT = (
    "This was still running at os.fork, and only the parent process gets it. Wait for it before forking."
)
WAITS_FOR_ITSELF = (
    "A tool cannot wait for the turn that called it, or for one that follows it, nor a check for its own sweep. "
    "Use mn.complete, or another Session."
)
# While a tool or a check runs, these are the feeds of the turns and sweeps that cannot end before it returns.
awaiting_this_tool: ContextVar[tuple["Feed", ...]] = ContextVar("awaiting_this_tool", default=())
# What follows a reply, such as sending the next turn, runs here. So the threads that deliver tokens only deliver.
follow_ups = Worker("follow-ups")
_local = threading.local()
# One lock guards every feed. An interrupt could leave a Condition held, since its methods are written in Python.
_lock = threading.RLock()
_unended: "weakref.WeakSet[Feed]" = weakref.WeakSet()


class Feed:
    def __init__(self, is_remote: bool = False) -> None:
        self.is_remote = is_remote  # whether a server answers it
        self._waiters: list[queue.SimpleQueue[None]] = []
        # These lists only grow, so a reader needs just the count of what it has seen.
        self.text: list[str] = []
        self.thinking: list[str] = []
        self.tokens: list[Token] = []

        self.calls: tuple[ToolCall, ...] = ()  # those that one request ended in
        # These are the calls that a turn has run, each with how many pieces of text came before it.
        self.tool_uses: list[tuple[int, ToolUse]] = []
        self.prompt_ids: Sequence[int] = ()
        self.cached_tokens = 0
        self.reported: list[Usage] = []  # what a server has said of each request
        self.cache_note = self.lead = self.notice = ""
        self.progress: Progress | None = None
        self.ending: Ending | None = None
        self.began_at = time.perf_counter()
        self.first_token_at = self.last_token_at = 0.0
        self.timed_deltas = 0  # one for each token, or for each piece that a server sends
        self.seconds_between_steps = 0.0
        self.has_stored_step = False  # whether any of it came from a store, and so took no time
        self._is_between_steps = False
        self._watchers: list[Callback] = []
        self._when_done: list[Callback] = []
        _unended.add(self)

    @property
    def finished(self) -> bool:
        return isinstance(self.ending, Finished)

    @property
    def lost(self) -> bool:
        """Whether it was cancelled or failed, and so stays out of the history."""
        return isinstance(self.ending, Cancelled | Failed)

    @property
    def error(self) -> ChatError | None:
        return self.ending.error if isinstance(self.ending, Failed) else None

    @property
    def is_reused(self) -> bool:
        """Whether it came from a store, and was not generated now."""
        return isinstance(self.ending, Finished) and self.ending.source != "generated"

    @property
    def result(self) -> Result:
        """The whole reply. It waits for the end."""
        ending, usage = self.wait(), self.usage if self.is_remote else None
        text, thinking = "".join(self.text), "".join(self.thinking)
        return Result(ending, text, thinking, tuple(self.tokens), self.calls, self.prompt_ids, usage)

    @property
    def usage(self) -> Usage:
        """The counts so far: those of the last prompt, and the tokens of every step."""
        if not self.is_remote:
            return Usage(len(self.prompt_ids), self.cached_tokens, len(self.tokens))
        if not self.reported:
            return UNREPORTED
        written = [usage.completion_tokens for usage in self.reported]
        return replace(self.reported[-1], completion_tokens=None if None in written else sum(filter(None, written)))

    def push(self, event: Event | ToolUse) -> None:
        """Take an event, and call those who listen. On the main thread, call it only while `uninterrupted`."""
        self._push(event, follows_up_here=threading.current_thread() is threading.main_thread())

    def restart_clock(self) -> None:
        self.began_at = time.perf_counter()

    def on_cancel(self, cancel: Cancel) -> None:
        """Take the function that stops the back end. It is called if the reply is lost, or already has been."""
        self.when_done(lambda: cancel() if self.lost else None)

    @uninterrupted()
    def cancel(self, note: str = "") -> None:
        """End the reply now, however long the back end takes to notice."""
        self._push(Cancelled(note), follows_up_here=True)

    def watch(self, callback: Callback) -> None:
        """Call after each event, on whichever thread brought it. The callback must be quick."""
        with _lock:
            if not self.ending:
                self._watchers = [*self._watchers, callback]

    def unwatch(self, callback: Callback) -> None:
        with _lock:
            self._watchers = [each for each in self._watchers if each is not callback]

    def when_done(self, callback: Callback) -> None:
        """Call once it has ended: at once if it is cancelled or the main thread ends it, else on `follow_ups`."""
        with _lock:
            if not self.ending:
                self._when_done.append(callback)
                return
        _call_in_order([callback])

    def wait(self) -> Ending:
        self.wait_until(lambda: False)
        return cast(Ending, self.ending)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the feed, or for its end. An interrupt ends only the wait, and says so."""
        try:
            while True:
                with _lock:
                    if self.ending or condition():
                        return
                    if self in awaiting_this_tool.get():
                        raise ChatError(WAITS_FOR_ITSELF)
                    next_event: queue.SimpleQueue[None] = queue.SimpleQueue()
                    self._waiters.append(next_event)
                with interruptible():
                    next_event.get()
        except KeyboardInterrupt:
            raise brief_interrupt(ONLY_THE_WAIT_ENDED) from None

    def _push(self, event: Event | ToolUse, follows_up_here: bool) -> None:
        with _lock:
            if self.ending:
                return
            self._apply(event)
            watchers, when_done = self._watchers, self._when_done if self.ending else []
            if self.ending:
                self._watchers, self._when_done = [], []
            wakings = [functools.partial(waiter.put, None) for waiter in self._waiters]
            self._waiters = []
        for watcher in watchers:
            _call_logged(watcher)
        if not when_done:
            for wake in wakings:
                wake()
        elif follows_up_here:
            _call_in_order([*when_done, *wakings])
        else:
            # Waiters wake last, so that they find the next turn sent, or cancelled with this one.
            follow_ups.post(_call_in_order, [*when_done, *wakings])

    def _apply(self, event: Event | ToolUse) -> None:
        if isinstance(event, Delta):
            if event.text:
                self.text.append(event.text)
            if event.thinking:
                self.thinking.append(event.thinking)
            if event.token:
                self.tokens.append(event.token)
            # A server's tokens come all at its end, if at all, so there it is the pieces of text that are timed.
            if (event.token is None) if self.is_remote else event.token:
                now = time.perf_counter()
                self.timed_deltas += 1
                if self._is_between_steps:
                    self.seconds_between_steps += now - self.last_token_at
                self.last_token_at, self._is_between_steps = now, False
                self.first_token_at = self.first_token_at or self.last_token_at
                self.progress = None
        elif isinstance(event, Progress):
            self.progress = event
        elif isinstance(event, Started):
            self.prompt_ids = shared_ids(event.prompt_ids or ())
            self.has_stored_step |= event.is_stored
            self.reported += [UNREPORTED] if self.is_remote else []
            self.cached_tokens, self.cache_note, self.lead = event.cached_tokens, event.cache_note, event.lead
        elif isinstance(event, Counted):
            self.reported[-1] = event.usage
        elif isinstance(event, Called):
            self.calls = event.calls
        elif isinstance(event, ToolUse):
            # A call is reported when it starts, and again with its result.
            if event.result is None:
                self.tool_uses.append((len(self.text), event))
            else:
                self.tool_uses[-1] = len(self.text), event
            self._is_between_steps = True
        elif isinstance(event, Notice):
            self.notice = f"{self.notice} {event.text}".strip()
        else:
            self.ending, self.progress = event, None
            _unended.discard(self)


def _call_logged(callback: Callback) -> None:
    try:
        callback()
    except Exception:
        logging.getLogger("mlx_notebook").exception("A reply's callback failed")


def _call_in_order(callbacks: list[Callback]) -> None:
    """Run callbacks from a queue. One may end another feed, and a long chain of nested calls would overflow."""
    if (queued := getattr(_local, "queued", None)) is not None:
        queued.extend(callbacks)
        return
    queued = _local.queued = deque(callbacks)
    interrupt = None
    try:
        while queued:
            try:
                _call_logged(queued.popleft())
            except KeyboardInterrupt as error:
                interrupt = error  # It broke out of a callback that had stalled. Other replies depend on the rest.
    finally:
        _local.queued = None
    if interrupt:
        raise interrupt


def _fail_inherited_feeds() -> None:
    """In a forked child, no thread is left to end them. Their listeners are not called, as they act for the parent."""
    global _lock
    _lock = threading.RLock()
    for feed in list(_unended):
        feed._apply(Failed(FaultError(LEFT_TO_THE_PARENT)))


os.register_at_fork(after_in_child=_fail_inherited_feeds)
