"""Handing clients' requests to the router, as many at a time as there is room for."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from mlx_notebook.backends.recording.environment import warn_in_journal
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.formatting import clip, inert
from mlx_notebook.protocol.errors import RecordingError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Failed
from mlx_notebook.protocol.key import describe, key_of
from mlx_notebook.protocol.request import Request
from mlx_notebook.server.errors import HttpError
from mlx_notebook.server.models import find_model
from mlx_notebook.server.parameters import MAX_OPEN_REPLIES, Asked, read_parameters

REMEMBERED_REQUESTS = 10_000


class Gateway:
    """Any thread may call it. Its methods may take a while, so they stay off the server's event loop."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.Lock()
        self._open: set[Feed] = set()
        self._samples_drawn: OrderedDict[str, int] = OrderedDict()  # for each request, by its key

    def read(self, body: Mapping[str, Any], is_chat: bool) -> Asked:
        return read_parameters(body, is_chat, find_model(self.runtime, body.get("model")), self.runtime.router.today)

    def send(self, asked: Asked, feeds: list[Feed]) -> str:
        """Start a reply on each feed, and return a name that no other request gets, but that a rerun repeats.

        Cancelling a feed stops its reply. Raises HttpError if there is no room.
        """
        key = key_of(describe(asked.request))  # It leaves out the date, which starting a recording may change.
        with self._lock:
            self._open = {feed for feed in self._open if not feed.ending}
            if len(self._open) + len(feeds) > MAX_OPEN_REPLIES:
                raise HttpError(429, f"{MAX_OPEN_REPLIES} replies are already open. Try again in a moment.")
            self._open.update(feeds)
            drawn = self._count_samples(key, asked.choices)
        # With no seed, a repeat of a request takes the next one. So it gets a new sample, which a rerun repeats.
        options = asked.request.options
        first_seed = options.seed if asked.has_seed or not options.temp else drawn
        for request, feed in zip(asked.requests(first_seed), feeds, strict=True):
            if self.runtime.router.recorder:
                feed.when_done(functools.partial(_tell_ci_if_lost, request, feed))
            try:
                feed.on_cancel(self.runtime.router.route().submit(request, feed.push))
            except Exception as error:
                feed.push(Failed(as_chat_error(error, "Sending the request")))
        return f"{key} {drawn}"

    def restart_seeds(self) -> None:
        with self._lock:
            self._samples_drawn.clear()

    def _count_samples(self, key: str, more: int) -> int:
        """Returns how many this request had before."""
        drawn = self._samples_drawn.pop(key, 0)
        self._samples_drawn[key] = drawn + more
        if len(self._samples_drawn) > REMEMBERED_REQUESTS:
            self._samples_drawn.popitem(last=False)
        return drawn


def _tell_ci_if_lost(request: Request, feed: Feed) -> None:
    """A client may catch an error, or hang up on purpose, so no cell need fail to show what the recording lacks."""
    if isinstance(feed.ending, Cancelled):
        problem = "It was stopped before its end, so it is not recorded and will miss in CI. Read the whole reply."
    elif isinstance(feed.error, RecordingError):
        problem = str(feed.error).partition("\n")[0]
    else:
        return
    opening = clip(" ".join(request.messages[-1].shown.split()), 60)
    warn_in_journal(inert(f"A client's request that begins {opening!r}: {problem}"))
