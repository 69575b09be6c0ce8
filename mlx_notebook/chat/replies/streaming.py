"""Reading a reply while it is written, from ordinary or from asynchronous code."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from mlx_notebook.chat.replies.feed import WAITS_FOR_ITSELF, Feed, awaiting_this_tool
from mlx_notebook.protocol.errors import ChatError


async def until(feed: Feed, condition: Callable[[], bool]) -> None:
    """Wait for a condition on the feed, or for its end, while the event loop goes on."""
    if feed in awaiting_this_tool.get() and not (feed.ending or condition()):
        raise ChatError(WAITS_FOR_ITSELF)
    loop, ready = asyncio.get_running_loop(), asyncio.Event()

    def check() -> None:
        if feed.ending or condition():
            with suppress(RuntimeError):  # The loop may have closed by now.
                loop.call_soon_threadsafe(ready.set)

    feed.watch(check)
    try:
        check()
        await ready.wait()
    finally:
        feed.unwatch(check)


class Pieces:
    """An iterator, and an asynchronous one, over the pieces of an answer."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._seen = 0

    def __iter__(self) -> "Pieces":
        return self

    def __aiter__(self) -> "Pieces":
        return self

    def __next__(self) -> str:
        self._feed.wait_until(self._has_more)
        return self._take(StopIteration)

    async def __anext__(self) -> str:
        await until(self._feed, self._has_more)
        return self._take(StopAsyncIteration)

    def close(self) -> None:
        """Stop reading, as a generator's `close` does. The reply itself goes on."""
        self._feed = Feed()
        self._feed.cancel()

    def _has_more(self) -> bool:
        return self._seen < len(self._feed.text)

    def _take(self, end: type[Exception]) -> str:
        if self._has_more():
            self._seen += 1
            return self._feed.text[self._seen - 1]
        if error := self._feed.error:
            raise type(error)(str(error))
        raise end
