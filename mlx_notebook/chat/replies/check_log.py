"""What a sweep's check and scores do with replies while they grade one row."""

import threading
from contextvars import ContextVar

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.errors import FaultError
from mlx_notebook.protocol.events import Cancelled


class CheckLog:
    """Replies and turns report to it through `current_check`, since a check may reach them by any route."""

    def __init__(self, sweep_stopped: threading.Event) -> None:
        self.fault: FaultError | None = None  # of a reply that was read
        self.read_stopped_reply = False
        self._sweep_stopped = sweep_stopped
        self._requests: list[Feed] = []

    @property
    def was_stopped(self) -> bool:
        """Whether the row's grades rest on a reply that was stopped, and so mean nothing."""
        lost_request = any(isinstance(feed.ending, Cancelled) for feed in self._requests)
        return self.read_stopped_reply or (lost_request and self._sweep_stopped.is_set())

    def add_request(self, feed: Feed) -> None:
        """Note a request that is about to be sent. It is cancelled instead if the sweep has been stopped."""
        self._requests.append(feed)
        if self._sweep_stopped.is_set():
            self.cancel_requests()

    def cancel_requests(self) -> None:
        for feed in list(self._requests):
            feed.cancel("the sweep that asked for it was stopped")


current_check: ContextVar[CheckLog | None] = ContextVar("current_check", default=None)
