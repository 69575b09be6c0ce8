"""Limits on a schema's size, which are checked before anything that could be slow or could overflow a stack."""

from collections.abc import Mapping
from typing import Any

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.schema_tree import Schema, children, target, walk

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 120  # llguidance's JSON parser stops at 128
MAX_PROPERTIES = 2000  # in one object
MAX_OPTIONAL_PROPERTIES = 1000  # The time to compile these grows with the square of their number.
MAX_REFERENCE_CHAIN = 200


def check_size(value: Any) -> None:
    """Refuse data that is too large or too deep, without writing it out: shared parts can make that take for ever."""
    characters, waiting = 0, [(value, 1)]
    while waiting:
        value, depth = waiting.pop()
        characters += len(value) + 2 if isinstance(value, str) else 2
        if isinstance(value, Mapping | list | tuple):
            if depth > MAX_NESTING:
                raise ChatError(f"The schema is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")
            characters += len(value)
            if characters <= MAX_CHARACTERS:
                items = [*value, *value.values()] if isinstance(value, Mapping) else value
                waiting += [(item, depth + 1) for item in items]
        if characters > MAX_CHARACTERS:
            raise ChatError(f"The schema is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten it.")


def check_structure(root: Schema) -> None:
    """Refuse an object with too many properties, and too long a chain of references."""
    _longest_chain(root, root, 0, {})
    for path, schema in walk(root):
        properties, required = schema.get("properties"), schema.get("required")
        count = len(properties) if isinstance(properties, dict) else 0
        optional = count - len(required) if isinstance(required, list) else count
        for found, limit, kind in ((count, MAX_PROPERTIES, ""), (optional, MAX_OPTIONAL_PROPERTIES, "optional ")):
            if found > limit:
                raise ChatError(
                    f"The schema has {found:,} {kind}properties{f' in {path!r}' if path else ''}, and the limit for "
                    f"one object is {limit:,}. Ask for them in several replies."
                )


def _longest_chain(root: Schema, start: Schema, followed: int, known: dict[int, int]) -> int:
    """How many references lead on from `start`, which is itself `followed` references from the root."""
    if id(start) not in known and followed <= MAX_REFERENCE_CHAIN:
        known[id(start)] = longest = 0  # A recursive schema comes back to here, and that ends its chain.
        waiting = [start]
        while waiting:
            schema = waiting.pop()
            waiting += [child for _, child in children(schema)]
            if (referred := target(root, schema)) is not None:
                longest = max(longest, 1 + _longest_chain(root, referred, followed + 1, known))
        known[id(start)] = longest
    if followed + known.get(id(start), 0) > MAX_REFERENCE_CHAIN:
        raise ChatError(f"The schema has a chain of $refs longer than the limit of {MAX_REFERENCE_CHAIN}. Flatten it.")
    return known[id(start)]
