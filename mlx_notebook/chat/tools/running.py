"""Running one call, and putting what came of it into words for the model."""

import inspect
import json
from collections.abc import Mapping, Sequence, Set, ValuesView
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.tool_use import ToolUse, with_traceback
from mlx_notebook.chat.templating.values import NotData, as_data, as_list, is_missing, is_table
from mlx_notebook.chat.tools.async_calls import wait_for
from mlx_notebook.chat.values.pictures import holds_picture
from mlx_notebook.chat.values.plain_data import fields_of
from mlx_notebook.chat.values.tracebacks import describe_error
from mlx_notebook.formatting import encodable
from mlx_notebook.protocol.errors import RecordingError

if TYPE_CHECKING:
    from mlx_notebook.chat.schemas.functions import Tool

MAX_RESULT_CHARACTERS = 10_000


class _NotText(Exception):
    """Its message is the name of the result's type."""


def run_call(use: ToolUse, arguments: str, tools: Mapping[str, "Tool"], turn_feed: Feed) -> ToolUse:
    """The call with its result. It raises only for an interrupt, or a tool's own request that a recording refused."""
    from mlx_notebook.chat.schemas.functions import BadArguments

    traceback = ""
    try:
        if use.name not in tools:
            raise BadArguments(f"There is no tool {use.name!r:.80}. The tools are {', '.join(tools)}.")
        value = tools[use.name].bind(arguments)()
        if inspect.isawaitable(value):
            value = wait_for(value, turn_feed)
        return replace(use, result=_cut(_as_text(value)))
    except (KeyboardInterrupt, RecordingError):
        raise
    except BadArguments as error:
        problem = str(error)
    except _NotText as error:
        problem = f"The tool ran, but its result, of type {error}, cannot be given as text."
    except BaseException as error:
        problem = f"{type(error).__name__}: {error}".removesuffix(": ")
        traceback = describe_error(error)
    return with_traceback(replace(use, result=f"Error: {_cut(problem)}", error=_cut(problem)), traceback)


def _as_text(value: Any) -> str:
    try:
        data = _as_json(value)
    except (NotData, TypeError, ValueError, RecursionError):
        raise _NotText(type(value).__name__) from None
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _as_json(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    if is_missing(value):
        return None
    if holds_picture(value):
        raise NotData(value, "is an image")
    # pydantic alone knows which fields of its models are excluded, and how the rest are written.
    if serializer := getattr(type(value), "__pydantic_serializer__", None):
        try:
            data: Any = to_jsonable_python(value, fallback=_as_json)
        except (TypeError, ValueError):
            data = _as_json(serializer.to_python(value, warnings=False))  # It takes pandas' NaT for a date, and fails.
    elif isinstance(value, bytes | bytearray):
        data = value
    elif (fields := value if isinstance(value, Mapping) else fields_of(value, hidden=False)) is not None:
        data = {_as_key(key): _as_json(item) for key, item in fields.items()}
    elif isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, str):
        data = list(map(_as_json, sorted(value, key=repr) if isinstance(value, set | frozenset) else value))
    elif not is_table(value) and isinstance(items := as_list(value), list):
        data = _as_json(items)
    else:
        data = as_data(value)
    return to_jsonable_python(data, fallback=str, inf_nan_mode="null")


def _as_key(key: Any) -> str:
    """The keys of a grouped table's `to_dict` may be dates, tuples or missing."""
    parts = map(_as_json, key if isinstance(key, tuple) else [key])
    return ",".join(part if isinstance(part, str) else json.dumps(part) for part in parts)


def _cut(text: str) -> str:
    if len(text) > MAX_RESULT_CHARACTERS:
        note = f"[This result was cut to its first {MAX_RESULT_CHARACTERS:,} of {len(text):,} characters.]"
        text = f"{text[:MAX_RESULT_CHARACTERS]}\n{note}"
    return str(encodable(text))
