"""Awaiting an async tool from a thread that blocks."""

import asyncio
import concurrent.futures
import functools
import os
import queue
import threading
from collections.abc import Awaitable
from typing import Any

from mlx_notebook.chat.replies.feed import Feed, awaiting_this_tool


def wait_for(awaitable: Awaitable[Any], turn_feed: Feed) -> Any:
    """Wait for it on another thread's loop, since a kernel's own is busy with the cell. It ends with its turn."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except (SystemExit, KeyboardInterrupt) as error:  # Raised from a task, either would stop the loop.
            return None, error

    future = asyncio.run_coroutine_threadsafe(outcome(), _loop(os.getpid(), len(awaiting_this_tool.get())))
    turn_feed.when_done(future.cancel)  # type: ignore[arg-type]
    # An interrupt in `Future.result` can leave the future locked, so the wait is on a queue.
    done: queue.SimpleQueue[concurrent.futures.Future[Any]] = queue.SimpleQueue()
    future.add_done_callback(done.put)
    value, error = done.get().result()
    if error:
        raise error
    return value


@functools.cache
def _loop(process: int, depth: int) -> asyncio.AbstractEventLoop:
    """Calls share a loop, so that a tool can keep an asynchronous client between them.

    A forked process needs its own, as it lacks the thread. So does a turn that a tool asks for, at each `depth` of
    nesting, since that tool may block its loop while it waits.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mlx_notebook async tools", daemon=True).start()
    return loop
