"""A sweep's cells as JSON and back. Reading builds only the types listed here, so a file can run nothing.

JSON's own values stand for themselves. Any other is an object with one key, which is its type after a `$`.
"""

import base64
import importlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.values.pictures import is_picture, read_picture
from mlx_notebook.chat.values.plain_data import as_python, fields_of
from mlx_notebook.chat.values.third_party_types import import_pandas, is_from
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.images import from_url

# Each of these is written as its `str`, and read back by the function beside it.
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "$float": (float, float),
    "$date": (date, date.fromisoformat),
    "$time": (time, time.fromisoformat),
    "$decimal": (Decimal, Decimal),
    "$uuid": (UUID, UUID),
    "$path": (PurePath, Path),
}


def _pandas() -> Any:
    return import_pandas("A saved sweep that holds pandas' times or intervals")


def _timestamp(text: str, zone: str | None) -> Any:
    stamp = _pandas().Timestamp(text)
    return stamp.tz_convert(ZoneInfo(zone)) if zone else stamp


def _datetime(text: str, zone: str | None) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(ZoneInfo(zone)) if zone else moment


# Each of these is written as a list of parts, which the function takes as its arguments.
_FROM_PARTS: dict[str, Callable[..., Any]] = {
    "$tuple": lambda *items: items,
    "$set": lambda *items: set(items),
    "$frozenset": lambda *items: frozenset(items),
    "$dict": lambda *pairs: dict(pairs),
    "$lines": lambda *lines: "\n".join(lines),
    "$bytes": base64.b64decode,
    "$image": lambda url: from_url(url).to_pillow(),
    "$datetime": _datetime,
    "$timedelta": timedelta,
    "$numpy.datetime64": lambda text: importlib.import_module("numpy").datetime64(text),
    "$pandas.Timestamp": _timestamp,
    "$pandas.Timedelta": lambda text: _pandas().Timedelta(text),
    "$pandas.Period": lambda text, frequency: _pandas().Period(text, frequency),
    "$pandas.Interval": lambda left, right, closed: _pandas().Interval(left, right, closed),
}


def encode(value: Any, lost_types: set[str]) -> Any:
    """The value as JSON holds it. One of an unknown type becomes text, and its type is added to `lost_types`."""
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) is list:
        return [encode(item, lost_types) for item in value]
    if type(value) is dict and all(type(key) is str and key[:1] != "$" for key in value):
        return {key: encode(item, lost_types) for key, item in value.items()}
    value = as_python(value.value if isinstance(value, Enum) else value)
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return encode(list(value), lost_types)
    if isinstance(value, Reply):
        return value.partial_text
    if is_from(value, "pandas", "NAType", "NaTType"):
        return None
    if is_picture(value):
        with suppress(ChatError):
            return {"$image": [read_picture(value).data_url()]}
    if (fields := fields_of(value)) is not None:
        value = fields
    if isinstance(value, Mapping) and all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: encode(item, lost_types) for key, item in value.items()}
    if found := _parts(value, lost_types):
        return {found[0]: encode(found[1], lost_types)}
    for tag, (kind, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    lost_types.add(type(value).__name__)
    return _text_of(value)


def decode(value: Any) -> Any:
    """The reverse of `encode`. For a damaged value it raises whatever its type's constructor does."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), "")
    if not tag.startswith("$"):
        return {key: decode(item) for key, item in value.items()}
    return _AS_TEXT[tag][1](value[tag]) if tag in _AS_TEXT else _FROM_PARTS[tag](*decode(value[tag]))


def typed(record: Mapping[str, Any], key: str, kind: Any) -> Any:
    """The value under `key`. Raises ValueError unless it is of that type, and finite if it is a float."""
    if not isinstance(value := record[key], kind) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f'"{key}" cannot be {value!r:.40}')
    return value


def _hashable(member: Any, lost_types: set[str]) -> Any:
    """A dict's key or a set's member, as text if it would load as a dict, which cannot be either."""
    try:
        hash(decode(encode(member, set())))
    except TypeError:
        lost_types.add(type(member).__name__)
        return repr(member)
    return member


def _parts(value: Any, lost_types: set[str]) -> tuple[str, list[Any]] | None:
    if isinstance(value, tuple):
        return "$tuple", list(value)
    if isinstance(value, set | frozenset):
        members = [_hashable(member, lost_types) for member in sorted(value, key=repr)]
        return "$set" if isinstance(value, set) else "$frozenset", members
    if isinstance(value, Mapping):
        return "$dict", [[_hashable(key, lost_types), item] for key, item in value.items()]
    if isinstance(value, bytes):
        return "$bytes", [base64.b64encode(value).decode()]
    if isinstance(value, datetime):
        tag = "$pandas.Timestamp" if is_from(value, "pandas", "Timestamp") else "$datetime"
        # The zone's name is `key` in zoneinfo, and `zone` in pytz, which pandas 2 uses.
        return tag, [value.isoformat(), getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)]
    if is_from(value, "numpy", "datetime64"):
        return "$numpy.datetime64", [str(value)]
    if is_from(value, "pandas", "Timedelta"):
        return "$pandas.Timedelta", [str(value)]
    if isinstance(value, timedelta):
        return "$timedelta", [value.days, value.seconds, value.microseconds]
    if is_from(value, "pandas", "Period"):
        return "$pandas.Period", [str(value.start_time), value.freqstr]
    if is_from(value, "pandas", "Interval"):
        return "$pandas.Interval", [value.left, value.right, value.closed]
    return None


def _text_of(value: Any) -> str:
    if is_from(value, "pandas", "DataFrame", "Series"):
        return str(value.to_csv(lineterminator="\n"))
    if is_from(value, "polars", "DataFrame"):
        return str(value.to_dicts())
    return str(getattr(value, "__qualname__", value))
