"""Schemas that users give as Python types. Importing this imports pydantic, which does the work."""

import dataclasses
import sys
import typing
from collections.abc import Mapping
from contextlib import suppress
from types import UnionType
from typing import Any

import typing_extensions
from pydantic import BaseModel, TypeAdapter

from mlx_notebook.chat.schemas.generator import EnforceableSchema
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.schema_tree import Schema, walk


@dataclasses.dataclass(frozen=True)
class Adapted:
    """Gives any type the method by which a pydantic model parses a reply."""

    given: Any
    adapter: TypeAdapter[Any] = dataclasses.field(compare=False)

    def model_validate_json(self, text: str) -> Any:
        return self.adapter.validate_json(text)


def read_type(given: Any) -> tuple[Schema, Schema, Any]:
    """A type's JSON Schema, the stricter one to enforce, and what parses a reply. Raises ChatError if it has none."""
    try:
        if isinstance(given, type) and issubclass(given, BaseModel):
            return given.model_json_schema(), _enforced_for_model(given), given
        adapter = given if isinstance(given, TypeAdapter) else TypeAdapter(acceptable(given))
        plain, enforced = adapter.json_schema(), adapter.json_schema(schema_generator=EnforceableSchema)
    except RecursionError:
        raise ChatError("The schema's types are nested too deeply for pydantic. Flatten them.") from None
    except Exception as error:
        field = ".".join(_faulty_field(given, []))
        cause = one_line(ValueError(str(error).partition("\n")[0].partition(". ")[0]))
        place = f" for the field {field!r}" if field else ""
        raise ChatError(
            f"The schema cannot be written as JSON{place}: {cause}. Use a type that JSON can hold."
        ) from None
    for _, schema in walk(enforced):
        if "properties" in schema:
            # Validation would drop any other property, and a small model that may invent them never stops.
            schema.setdefault("additionalProperties", False)
    return plain, enforced, Adapted(given, adapter)


def _enforced_for_model(model: type[BaseModel]) -> Schema:
    try:
        return model.model_json_schema(schema_generator=EnforceableSchema)
    except TypeError:
        # A model may override the method with one that takes no generator.
        return model.model_json_schema()


def acceptable(hint: Any, within: tuple[Any, ...] = ()) -> Any:
    """The type with each `typing.TypedDict` as typing_extensions' own, which pydantic demands before Python 3.12."""
    if sys.version_info >= (3, 12) or hint in within:
        return hint
    if typing.is_typeddict(hint):
        fields = {
            name: (typing.Required if name in hint.__required_keys__ else typing.NotRequired)[
                acceptable(field, (*within, hint))
            ]
            for name, field in typing.get_type_hints(hint, include_extras=True).items()
        }
        copy = typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[misc]
        for name in ("__doc__", "__pydantic_config__"):
            if hasattr(hint, name):
                setattr(copy, name, getattr(hint, name))
        return copy
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    changed = tuple(acceptable(each, within) for each in arguments)
    if origin in (typing.Required, typing.NotRequired):
        return changed[0]
    if all(new is old for new, old in zip(changed, arguments, strict=True)):
        return hint
    return (typing.Union if origin is UnionType else origin)[changed]


def _faulty_field(hint: Any, visited: list[Any]) -> list[str]:
    """The path to the first field within a type that has no JSON Schema, since pydantic's errors do not name it."""
    if hint in visited:
        return []
    visited.append(hint)
    for name, field in fields_of_type(hint).items():
        try:
            TypeAdapter(acceptable(field)).json_schema()
        except Exception:
            if field not in visited and not any(each in visited for each in typing.get_args(field)):
                return [name, *_faulty_field(field, visited)]
    return next(filter(None, (_faulty_field(each, visited) for each in typing.get_args(hint))), [])


def fields_of_type(hint: Any) -> Mapping[str, Any]:
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return {name: field.rebuild_annotation() for name, field in hint.model_fields.items()}
    if dataclasses.is_dataclass(hint) or typing_extensions.is_typeddict(hint):
        with suppress(NameError):  # pydantic's own error names a type that is not defined.
            return typing.get_type_hints(hint, include_extras=True)
    return {}
