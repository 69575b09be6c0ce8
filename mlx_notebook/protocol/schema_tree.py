"""Walking a JSON Schema, and naming the field that each of its parts describes."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
DEFINITIONS = ("$defs", "definitions")
COMBINATORS = ("anyOf", "oneOf", "allOf")
# These keywords hold a schema for each name, and those after them a schema or a list of schemas.
_BY_NAME = ("properties", "patternProperties")
_UNNAMED = (*COMBINATORS, "items", "prefixItems", "additionalItems", "additionalProperties")


def children(schema: Schema) -> Iterator[tuple[str | None, Schema]]:
    """The schemas written directly inside this one, each with its name if it is a property's."""
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            yield from ((name, child) for name, child in value.items() if isinstance(child, dict))
        elif keyword in _UNNAMED:
            listed = value if isinstance(value, list) else [value]
            yield from ((None, child) for child in listed if isinstance(child, dict))


def without_children(schema: Schema) -> Schema:
    """What a schema demands by its own keywords, with no inner schema and no reference."""
    return {key: value for key, value in schema.items() if key not in (*_BY_NAME, *_UNNAMED, *DEFINITIONS, "$ref")}


def target(root: Schema, schema: Schema) -> Schema | None:
    """What the schema's `$ref` points at, if it is a JSON Pointer to a schema within `root`."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    found: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def walk(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each schema that the root uses, once, with a field's path such as `order.total`. The root's path is empty.

    The caller may change a schema that it is given, and the walk then follows the changed one.
    """
    waiting = [("", root)]
    seen: dict[int, Schema] = {}  # Holding each schema keeps its id from being reused.
    while waiting:
        path, schema = waiting.pop()
        if id(schema) in seen:
            continue
        seen[id(schema)] = schema
        yield path, schema
        for name, child in reversed(list(children(schema))):
            waiting.append((path if name is None else f"{path}.{name}"[-200:].removeprefix("."), child))
        if (referred := target(root, schema)) is not None:
            waiting.append((path, referred))
