"""Checks for options' values.

A check returns the value converted, and accepts text from a command line as well. For a bad value it raises
ValueError with words that complete "It must be ...".
"""

import importlib.util
import itertools
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from mlx_notebook.chat.schemas.reading import ReadSchema, is_type
from mlx_notebook.chat.values.pictures import holds_picture, read_picture
from mlx_notebook.chat.values.plain_data import as_python
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.filesystem.model_folders import pin_to_working_directory
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import MAX_IMAGES, Image

Check = Callable[[Any], Any]
LOCAL = "local"  # This value of `base_url` means the local engine.
MAX_SEED = 2**63 - 1
MAX_AMONG = 1000
MAX_TOOLS = 128
MAX_CHOICES = 20_000
MAX_CHOICE_CHARACTERS = 500_000
MAX_REGEX_CHARACTERS = 200_000


def check_value(label: str, value: Any, check: Check) -> Any:
    """The converted value. Raises a ChatError that calls it `label`."""
    try:
        return check(value)
    except ValueError as error:
        raise ChatError(f"{label} must be {error}, not {value!r:.80}.") from None


def number(low: float, high: float = math.inf, *, above: bool = False, whole: bool = False) -> Check:
    """A check for a number from `low` to `high`. With `above`, `low` itself is refused."""
    kind = "a whole number" if whole else "a number"
    bounds = f"above {low}" if above else f"of {low} or more"
    if high < MAX_SEED:
        bounds = f"above {low} and at most {high}" if above else f"from {low} to {high}"

    def check(value: Any) -> float:
        if isinstance(value, str):
            value = _parse_number(value)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        in_range = is_number and low <= value <= min(high, MAX_SEED) and not (above and value == low)
        if not in_range or (whole and value != int(value)):
            raise ValueError(f"{kind} {bounds}")
        return int(value) if whole else float(value)

    return check


def _parse_number(text: str) -> float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a name or a path")
    return os.fspath(value)


def name_or_folder(value: Any) -> str:
    return pin_to_working_directory(name(value))


def base_url(value: Any) -> str:
    """Raises a ChatError of its own, which does not quote the value, since that may hold a key."""
    if value == LOCAL:
        return LOCAL
    url = value.strip().rstrip("/") if isinstance(value, str) else ""
    if not set("@?#").isdisjoint(url):
        raise ChatError("base_url cannot hold a user, a password or a query. Remove it; a key goes by --api-key-env.")
    if route := re.search("/(chat/completions|completions|responses)$", url):
        raise ChatError(f"base_url must end before the route. Remove its {route[0]}.")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.split() == [url]:
            return url
    raise ChatError(f"base_url must be an address such as http://localhost:8000/v1, or {LOCAL}.")


def variable_name(value: Any) -> str:
    """Raises a ChatError of its own, which does not quote the value, since that may be the key itself."""
    if not (isinstance(value, str) and value.isascii() and value.isidentifier()):
        raise ChatError("api_key_env takes the name of an environment variable, such as OPENAI_API_KEY, and not a key.")
    return value


def switch(value: Any) -> bool:
    if not (isinstance(value, bool) or is_from(value, "numpy", "bool")):
        raise ValueError("True or False")
    return bool(value)


def one_of(allowed: tuple[str, ...]) -> Check:
    def check(value: Any) -> str:
        if value not in allowed:
            raise ValueError(f"{', '.join(allowed[:-1])} or {allowed[-1]}")
        return str(value)

    return check


def identifier(value: Any) -> str:
    if not text(value).isidentifier():
        raise ValueError("an identifier, such as my_chat")
    return str(value)


def texts(value: Any) -> tuple[str, ...]:
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) and item for item in values):
        raise ValueError("text that is not empty")
    # A set's own order differs from one process to the next, and the order is part of a recording's key.
    return tuple(map(str, sorted(values) if isinstance(value, set | frozenset) else values))


def _some_texts(value: Any) -> tuple[str, ...]:
    if not (given := texts(value)):
        raise ValueError("at least one text")
    return given


def choices(value: Any) -> tuple[str, ...]:
    """The texts as they were given. A repeated one stays, since it is part of a recording's key, and costs nothing."""
    given = _some_texts(value)
    if len(different := set(given)) > MAX_CHOICES:
        raise ValueError(f"at most {MAX_CHOICES:,} different texts")
    if sum(map(len, different)) > MAX_CHOICE_CHARACTERS:
        raise ValueError(f"at most {MAX_CHOICE_CHARACTERS:,} characters in all")
    return given


def among(value: Any) -> tuple[str, ...]:
    """Each text once, so that a table's column of labels can be given as it is."""
    different = tuple(dict.fromkeys(_some_texts(value)))
    if len(different) > MAX_AMONG:
        raise ValueError(f"at most {MAX_AMONG:,} different texts")
    try:
        "".join(different).encode()
    except UnicodeEncodeError:
        raise ValueError("valid Unicode") from None
    return different


def seed(value: Any) -> int | str:
    try:
        return value if isinstance(value, str) and value == "random" else number(0, MAX_SEED, whole=True)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or random") from None


def template_args(value: Any) -> dict[str, Any]:
    try:
        if not isinstance(value, Mapping):
            value = dict(map(_key_and_value, texts(value)))
        return dict(json.loads(json.dumps(dict(value), allow_nan=False, default=_from_numpy)))
    except (TypeError, ValueError):
        raise ValueError("KEY=VALUE, with a value that JSON can hold") from None


def _from_numpy(value: Any) -> Any:
    if not is_from(value, "numpy", "generic", "ndarray"):
        raise TypeError(value)
    return value.tolist()


def _key_and_value(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not (equals and key.isidentifier()):
        raise ValueError(pair)
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def schema(value: Any) -> Any:
    if not (isinstance(value, Mapping | ReadSchema) or is_type(value)):
        raise ValueError("a JSON Schema dict, or a type such as a pydantic model or a dataclass")
    return value


def tools(value: Any) -> tuple[Any, ...]:
    """Each function or schema as a `Tool`. Raises ChatError for one that cannot be a tool, or for two with one name."""
    if not importlib.util.find_spec("pydantic"):
        raise ChatError("Tools need pydantic. Run `pip install pydantic`.")
    from mlx_notebook.chat.schemas.functions import Tool, read_tool
    from mlx_notebook.chat.schemas.tool_schemas import read_tool_schema

    def is_one(item: Any) -> bool:
        return callable(item) or isinstance(item, Mapping)

    def parsed(item: Any) -> Any:
        with suppress(ValueError):  # A table often holds schemas as JSON text.
            return json.loads(item) if isinstance(item, str) else item
        return item

    given = _flattened(map(parsed, _flattened(value, is_one, MAX_TOOLS, "functions")), is_one, MAX_TOOLS, "functions")
    # An empty cell of a sweep is a variant with no tool.
    given = [item for item in given if not (item is None or (isinstance(item, str) and not item))]
    if not all(callable(item) or isinstance(item, Tool | Mapping) for item in given):
        raise ValueError("Python functions, with no parentheses or quotes, or their JSON Schemas")
    by_name: dict[str, Tool] = {}
    for item in given:
        tool = Tool(read_tool_schema(as_python(dict(item)))) if isinstance(item, Mapping) else item
        tool = tool if isinstance(tool, Tool) else read_tool(tool)
        if (first := by_name.setdefault(tool.spec.name, tool)) != tool or first.function != tool.function:
            raise ChatError(f"Two tools are named {tool.spec.name}. Rename one.")
    # A set's own order differs from one process to the next, and the order is part of a recording's key.
    return tuple(by_name[name] for name in (sorted(by_name) if isinstance(value, set | frozenset) else by_name))


def images(value: Any) -> tuple[Image, ...]:
    def is_one(item: Any) -> bool:
        is_pixels = is_from(item, "numpy", "ndarray") and item.dtype != object
        return holds_picture(item) or is_pixels or isinstance(item, Mapping)

    return tuple(map(read_picture, _flattened(value, is_one, MAX_IMAGES, "images")))


def _flattened(value: Any, is_one: Callable[[Any], bool], most: int, noun: str) -> list[Any]:
    """The items of a list that may hold lists, as a repeated flag gives it. Anything else is one item."""
    if is_one(value) or isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    items = [item for each in itertools.islice(value, most + 1) for item in _flattened(each, is_one, most, noun)]
    if len(items) > most:
        raise ValueError(f"at most {most} {noun}")
    return items


def regex(value: Any) -> str:
    if len(text(value)) > MAX_REGEX_CHARACTERS:
        raise ValueError(f"at most {MAX_REGEX_CHARACTERS:,} characters long")
    return str(value)
