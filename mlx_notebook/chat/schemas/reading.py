"""Reading the value of the `schema` option."""

import functools
import importlib.util
import json
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from mlx_notebook.chat.schemas import dicts, limits
from mlx_notebook.chat.schemas.rewriting import make_enforceable
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.protocol.errors import ChatError, one_line


@dataclass(frozen=True)
class ReadSchema:
    text: str  # the JSON Schema as it was given, or as pydantic writes it
    enforced: str | None  # the one that replies are held to, if that differs
    parser: Any  # has `model_validate_json`; None if the schema was a dict


def is_type(value: Any) -> bool:
    """Whether it is a class, a form such as `list[Model]`, an alias of one, or a pydantic TypeAdapter."""
    if isinstance(value, type | typing.NewType) or typing.get_origin(value) is not None:
        return True
    return type(value).__name__ == "TypeAliasType" or is_from(value, "pydantic", "TypeAdapter")


def read_schema(given: Any) -> ReadSchema:
    """Read a dict or a type. Raises ChatError if it is no schema, or is past a limit."""
    if isinstance(given, ReadSchema):  # A frozen prompt keeps its schema as it was read.
        return given
    if not isinstance(given, Mapping):
        return _read_type(IdentityKey(given), date.today())
    limits.check_size(given)
    return _read_dict(_as_json(dict(dicts.unwrapped(given))))


@dataclass(frozen=True, eq=False)
class IdentityKey:
    """A cache's key for one object. Types that are equal may still order their members differently."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.value is self.value


# Both of these are cached because every row of a sweep reads its schema.
@functools.lru_cache(maxsize=64)
def _read_dict(text: str) -> ReadSchema:
    root = json.loads(text)
    dicts.check_constrains(root)
    dicts.add_implied_types(root)
    dicts.allow_nulls(root)
    return _with_enforced_schema(text, root, None)


@functools.lru_cache(maxsize=64)
def _read_type(key: IdentityKey, today: date) -> ReadSchema:
    """`today` is part of the key because the schema of a past or future date depends on it."""
    given = key.value
    if hasattr(given, "model_json_schema") and not hasattr(given, "__pydantic_core_schema__"):
        # Another library's class may have pydantic's two methods.
        try:
            plain = enforced = given.model_json_schema()
        except Exception as error:
            raise _not_json(error) from None
        parser = given
    elif importlib.util.find_spec("pydantic"):
        from mlx_notebook.chat.schemas.python_types import read_type

        plain, enforced, parser = read_type(given)
    else:
        raise ChatError("A type as a schema needs pydantic. Run `pip install pydantic`, or give a JSON Schema dict.")
    limits.check_size(plain)
    return _with_enforced_schema(_as_json(plain), json.loads(_as_json(enforced)), parser)


def _with_enforced_schema(text: str, root: dict[str, Any], parser: Any) -> ReadSchema:
    limits.check_structure(root)
    make_enforceable(root)
    enforced = json.dumps(root)
    return ReadSchema(text, None if enforced == text else enforced, parser)


def _as_json(schema: Any) -> str:
    try:
        return json.dumps(schema)
    except (TypeError, ValueError) as error:
        raise _not_json(error) from None


def _not_json(error: Exception) -> ChatError:
    remedy = f"Give a pydantic model, or a dict like {dicts.EXAMPLE}."
    return ChatError(f"The schema cannot be written as JSON: {one_line(error)}. {remedy}")
