"""Running one call, and putting what came of it into words for the model."""

import asyncio
import concurrent.futures
import functools
import inspect
import json
import os
import queue
import threading
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlx_notebook.chat.feed import Feed
from mlx_notebook.chat.templating.values import NotData, as_data
from mlx_notebook.chat.tool_use import ToolUse
from mlx_notebook.formatting import encodable
from mlx_notebook.protocol.errors import RecordingError

if TYPE_CHECKING:
    from mlx_notebook.chat.schemas.functions import Tool

MAX_RESULT_CHARACTERS = 10_000


def run_call(use: ToolUse, arguments: str, tools: Mapping[str, "Tool"], turn_feed: Feed) -> ToolUse:
    """The call with its result. It raises only for an interrupt, or a tool's own request that a recording refused."""
    from mlx_notebook.chat.schemas.functions import BadArguments

    try:
        if use.name not in tools:
            raise BadArguments(f"There is no tool {use.name!r:.80}. The tools are {', '.join(tools)}.")
        value = tools[use.name].bind(arguments)()
        if inspect.isawaitable(value):
            value = _await(value, turn_feed)
        return replace(use, result=_cut(_as_text(value)))
    except (KeyboardInterrupt, RecordingError):
        raise
    except BadArguments as error:
        problem = str(error)
    except NotData as error:
        problem = f"The tool ran, but its result, of type {type(error.value).__name__}, cannot be given as text."
    except BaseException as error:
        problem = f"{type(error).__name__}: {error}".removesuffix(": ")
    return replace(use, result=f"Error: {_cut(problem)}", error=_cut(problem))


def _as_text(value: Any) -> str:
    from pydantic_core import to_jsonable_python

    data = as_data(value)
    # `as_data` gives a set as a list of its own kind, in an order that is the same in every process.
    data = data if isinstance(data, str) else to_jsonable_python(data, fallback=str)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _cut(text: str) -> str:
    if len(text) > MAX_RESULT_CHARACTERS:
        note = f"[This result was cut to its first {MAX_RESULT_CHARACTERS:,} of {len(text):,} characters.]"
        text = f"{text[:MAX_RESULT_CHARACTERS]}\n{note}"
    return str(encodable(text))


def _await(awaitable: Awaitable[Any], turn_feed: Feed) -> Any:
    """Wait for it on another thread's loop, since a kernel's own is busy with the cell. It ends with its turn."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await awaitable, None
        except (SystemExit, KeyboardInterrupt) as error:  # Raised from a task, either would stop the loop.
            return None, error

    future = asyncio.run_coroutine_threadsafe(outcome(), _loop(os.getpid()))
    turn_feed.when_done(future.cancel)  # type: ignore[arg-type]
    # An interrupt in `Future.result` can leave the future locked, so the wait is on a queue.
    done: queue.SimpleQueue[concurrent.futures.Future[Any]] = queue.SimpleQueue()
    future.add_done_callback(done.put)
    value, error = done.get().result()
    if error:
        raise error
    return value


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop serves all of a process's calls, so that a tool can keep an asynchronous client between them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mlx_notebook async tools", daemon=True).start()
    return loop
