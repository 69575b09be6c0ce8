"""The values that a template reads, as data for a frozen prompt. Only the parts that it reads are kept."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mlx_notebook.chat.templating.values import NotData, as_list, as_output, is_table
from mlx_notebook.chat.values.plain_data import fields_of
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.prompts.uses import EVERY_ITEM, Use
from mlx_notebook.sweeps.rows.value_json import decode, encode

_ABSENT = object()
_REMEDY = "Put just the text, the list or the dict that it needs in a variable, and sweep again."


def held_values(variables: Mapping[Any, Any], uses: list[Use]) -> dict[Any, Any]:
    """Raises ChatError, with its name, for a value that is not data."""
    return {name: _held(variables[name], within, name) for name, within in _by_step(uses).items() if name in variables}


def _by_step(uses: list[Use]) -> dict[Any, list[Use]]:
    steps = defaultdict(list)
    for use in (use for use in uses if use.path):
        steps[use.path[0]].append(Use(use.path[1:], use.need))
    return steps


def _held(value: Any, uses: list[Use], name: str) -> Any:
    if type(value) in (str, int, bool, type(None)):
        return value
    needs = {use.need for use in uses if not use.path}
    if needs <= {"size"} and (parts := _parts_read(value, _by_step(uses), bool(needs), name)) is not None:
        return parts
    if callable(value) or inspect.ismodule(value):
        raise ChatError(
            f"The template uses `{name}`, which is code, and a Prompt holds none. "
            "Put its results in a column or a variable, and sweep again."
        )
    lost: set[str] = set()
    data = decode(encode(_as_data(value, lost), lost))
    if repr(data) != repr(value) and needs == {"text"} and not _by_step(uses):
        with suppress(NotData):  # An image has no text, and is kept as an image.
            return as_output(value)
    if lost:
        raise ChatError(f"The template uses all of `{name}`, and a Prompt cannot hold a {min(lost)}. {_REMEDY}")
    return data


def _parts_read(value: Any, steps: dict[Any, list[Use]], needs_size: bool, name: str) -> Any:
    """A list or a dict with None for whatever is not read. It is None itself if the value has to be kept whole."""
    every = steps.pop(EVERY_ITEM, [])
    if isinstance(value, list | tuple) and all(type(step) is int for step in steps):
        uses = (every + steps.get(at, []) + steps.get(at - len(value), []) for at in range(len(value)))
        return [_held(item, own, f"{name}[…]") if own else None for item, own in zip(value, uses, strict=True)]
    parts = {step: _part(value, step) for step in steps}
    if any(map(callable, parts.values())) or not (isinstance(value, Mapping) or (parts and not every)):
        return None
    keys = dict.fromkeys(value) if isinstance(value, Mapping) and (every or needs_size) else {}
    return keys | {
        step: _held(part, steps[step], f"{name}.{step}") for step, part in parts.items() if part is not _ABSENT
    }


def _part(value: Any, step: Any) -> Any:
    if isinstance(value, Mapping) and step in value:
        return value[step]
    if type(step) is int or (is_table(value) and step in getattr(value, "columns", ())):
        with suppress(LookupError, TypeError):
            return value[step]
    return getattr(value, str(step), _ABSENT)


def _as_data(value: Any, lost: set[str]) -> Any:
    """Without the fields that a class hides, which may be secrets."""
    is_plain_dict = isinstance(value, dict) and not hasattr(value, "__missing__")
    if (is_table(value) and len(value.shape) == 2) or (isinstance(value, Mapping) and not is_plain_dict):
        lost.add(type(value).__name__)
        return None
    value = fields_of(value, hidden=False) or as_list(value)
    if isinstance(value, dict):
        return {key: _as_data(item, lost) for key, item in value.items()}
    return type(value)(_as_data(item, lost) for item in value) if type(value) in (list, tuple) else value
