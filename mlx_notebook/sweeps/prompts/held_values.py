"""The notebook's values that a template reads, as data for a frozen prompt. Only what it reads of each is kept."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import nodes

from mlx_notebook.chat.templating.render import is_template, names_in, parse
from mlx_notebook.chat.templating.values import NotData, as_list, as_output, is_table
from mlx_notebook.chat.values.plain_data import fields_of
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.rows.value_json import decode, encode

_ABSENT = object()


class Use(NamedTuple):
    path: tuple[str, ...]  # `order.items` is ("order", "items")
    is_printed: bool  # whether it stands alone in {{ }}, so that only its text matters


def uses_in(texts: Iterable[str], options: Iterable[str] = ()) -> list[Use]:
    """An option is never only printed, since a list there gives several values."""
    found = []
    for sources, are_printed in ((texts, True), (options, False)):
        for source in filter(is_template, sources):
            names = names_in(source)
            found += [use for use in _uses(parse(source), False, are_printed) if use.path[0] in names]
    return found


def held_values(variables: Mapping[str, Any], uses: list[Use], prefix: str = "") -> dict[str, Any]:
    """Raises ChatError, with its name, for a value that is not data."""
    held = {}
    for name in dict.fromkeys(use.path[0] for use in uses if use.path[0] in variables):
        within = [Use(use.path[1:], use.is_printed) for use in uses if use.path[0] == name]
        held[name] = _held(variables[name], within, f"{prefix}{name}")
    return held


def _held(value: Any, uses: list[Use], name: str) -> Any:
    if all(use.path for use in uses):
        parts = {use.path[0]: _part(value, use.path[0]) for use in uses}
        if not any(part is _ABSENT or callable(part) for part in parts.values()):
            return held_values(parts, uses, f"{name}.")
    if callable(value) or inspect.ismodule(value):
        raise ChatError(
            f"The template uses `{name}`, which is code, and a Prompt holds none. "
            "Put its results in a column or a variable, and sweep again."
        )
    lost: set[str] = set()
    data = decode(encode(_as_data(value), lost))
    if repr(data) != repr(value) and all(use.is_printed and not use.path for use in uses):
        with suppress(NotData):  # An image has no text, and is kept as an image.
            return as_output(value)
    if lost:
        raise ChatError(
            f"The template uses `{name}`, and a Prompt cannot hold a {min(lost)}. "
            "Put the text or the list that it needs in a variable, and sweep again."
        )
    return data


def _as_data(value: Any) -> Any:
    """Without the fields that a class hides, which may be secrets."""
    if is_table(value) and len(value.shape) == 2:
        value = {column: value[column] for column in value.columns}
    value = fields_of(value, hidden=False) or as_list(value)
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items()}
    return type(value)(map(_as_data, value)) if type(value) in (list, tuple) else value


def _part(value: Any, key: str) -> Any:
    if isinstance(value, Mapping) and key in value:
        return value[key]
    return value[key] if is_table(value) and key in getattr(value, "columns", ()) else getattr(value, key, _ABSENT)


def _uses(node: nodes.Node, is_printed: bool, prints: bool) -> Iterator[Use]:
    if path := _path(node):
        yield Use(path, is_printed)
    else:
        for child in node.iter_child_nodes():
            yield from _uses(child, prints and isinstance(node, nodes.Output), prints)


def _path(node: nodes.Node) -> tuple[str, ...]:
    match node:
        case nodes.Name(ctx="load"):
            return (node.name,)
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str(key))) if path := _path(node.node):
            return *path, key
    return ()
