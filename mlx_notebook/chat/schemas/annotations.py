"""A function's annotations as their author meant them: the types, and the words for a model that they carry."""

import ast
import collections.abc
import functools
import inspect
import linecache
import sys
import textwrap
import typing
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from pydantic.fields import FieldInfo

from mlx_notebook.chat.schemas.python_types import fields_of_type
from mlx_notebook.protocol.schema_tree import Schema, walk


def evaluated(annotation: Any, function: Any) -> Any:
    """The type that one of a function's annotations names, if it is text. It raises whatever evaluating that does."""
    if not isinstance(annotation, str):
        return annotation
    body = function
    if not hasattr(function, "__globals__"):
        body = function.__init__ if inspect.isclass(function) else type(function).__call__
    names = getattr(body, "__globals__", None) or vars(sys.modules[function.__module__])
    holder, found = SimpleNamespace(__annotations__={"it": annotation}), dict[str, Any]()
    while True:
        try:
            return typing.get_type_hints(holder, names, found, include_extras=True)["it"]
        except NameError as error:
            if not error.name or error.name in found or (value := _imported_for_checkers(error.name, body)) is None:
                raise
            found[error.name] = value


def _imported_for_checkers(name: str, function: Any) -> Any:
    """What the function's file imports under this name, as it may under `if TYPE_CHECKING`, or None."""
    with suppress(AttributeError, SyntaxError, ImportError):
        if statement := _import_of(name, "".join(linecache.getlines(function.__code__.co_filename))):
            scope = {"__package__": function.__globals__.get("__package__")}
            exec(statement, scope)
            return scope[name]
    # In a notebook the import may be in another cell. These names can hardly mean anything else.
    return getattr(collections.abc, name, None) or getattr(typing, name, None)


@functools.lru_cache(maxsize=64)  # Every row of a sweep reads its tools.
def _import_of(name: str, source: str) -> str | None:
    """The first statement in the source that imports this name, cut down to that name alone."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [each for each in node.names if (each.asname or each.name.partition(".")[0]) == name][:1]
            if node.names:
                return ast.unparse(node)
    return None


def notes_in(hint: Any) -> Iterator[str]:
    """The descriptions at any depth of a type, apart from those of the fields of a class."""
    if isinstance(hint, FieldInfo):
        yield from filter(None, (hint.description, hint.title and f"({hint.title})"))
        return
    for note in getattr(hint, "__metadata__", ()):
        if isinstance(text := getattr(note, "documentation", note), str):  # The first is a `Doc`.
            yield text
        elif isinstance(note, FieldInfo):
            yield from notes_in(note)
    for inner in _inner_types(hint):
        yield from notes_in(inner)


def add_notes(schema: Schema, notes: list[str]) -> None:
    """Describe the schema with those that are not yet anywhere in it."""
    for note in notes:
        if not any(f" {note} " in f" {each.get('description')} " for _, each in walk(schema)):
            schema["description"] = f"{schema.get('description', '')} {note}".strip()


def describe_fields(root: Schema, hint: Any, visited: list[Any]) -> None:
    """Give the fields of each class within a type the descriptions that pydantic leaves out."""
    if any(hint is each for each in visited):
        return
    visited.append(hint)
    properties = root.get("$defs", {}).get(getattr(hint, "__name__", None), {}).get("properties", {})
    fields, infos = fields_of_type(hint), getattr(hint, "model_fields", {})
    docstrings = _attribute_docstrings(hint) if fields else {}
    for name, field in fields.items():
        info = infos.get(name)
        if isinstance(own := properties.get(getattr(info, "alias", None) or name), dict):
            add_notes(own, [*notes_in(field), *notes_in(info), *docstrings.get(name, ())])
    for inner in (*fields.values(), *_inner_types(hint)):
        describe_fields(root, inner, visited)


def _inner_types(hint: Any) -> tuple[Any, ...]:
    if type(hint).__name__ == "TypeAliasType":
        return () if hint.__name__ in repr(hint.__value__) else (hint.__value__,)  # It may contain itself.
    if hasattr(hint, "__metadata__"):
        return (hint.__origin__,)
    return () if typing.get_origin(hint) is typing.Literal else typing.get_args(hint)


def _attribute_docstrings(kind: Any) -> dict[str, list[str]]:
    """The strings that stand on a line of their own after a field, if the class's source can be found."""
    found = {}
    with suppress(OSError, TypeError, SyntaxError):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
        for field, after in pairwise(getattr(definition, "body", ())):
            match field, after:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = [inspect.cleandoc(text)]
    return found
