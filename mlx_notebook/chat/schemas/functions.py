"""A Python function as a tool. Importing this imports pydantic, which describes and validates its arguments."""

import functools
import inspect
import json
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Annotated, Any, cast

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

from mlx_notebook.chat.schemas import limits
from mlx_notebook.chat.schemas.annotations import add_notes, describe_fields, evaluated, notes_in
from mlx_notebook.chat.schemas.python_types import acceptable, fields_of_type, read_type
from mlx_notebook.chat.schemas.reading import IdentityKey
from mlx_notebook.chat.schemas.rewriting import make_enforceable
from mlx_notebook.chat.schemas.tool_schemas import NAME, inlined, merged
from mlx_notebook.formatting import encodable
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.schema_tree import Schema, walk
from mlx_notebook.protocol.tools import ToolSpec

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class BadArguments(Exception):
    """The message tells a model what is wrong with its call."""


@dataclass(frozen=True)
class Tool:
    """Two tools are equal if a model would see no difference between them."""

    spec: ToolSpec
    function: Callable[..., Any] | None = field(default=None, compare=False)  # None if it is only a schema
    parameters: Sequence[Parameter] = field(default=(), compare=False)
    arguments_model: type[pydantic.BaseModel] = field(default=pydantic.BaseModel, compare=False)

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call, with its JSON arguments validated and converted. Raises BadArguments if they do not fit."""
        try:
            given = self.arguments_model.model_validate_json(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise BadArguments(f"The arguments are not valid. {'; '.join(problems)}.") from None
        positional, named = [], {}
        for parameter, (name, value) in zip(self.parameters, given, strict=True):
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            # pydantic copies a default, and the function should get its own.
            elif name in given.model_fields_set or isinstance(parameter.default, FieldInfo):
                named[parameter.name] = value
        return functools.partial(cast(Callable[..., Any], self.function), *positional, **named)


def read_tool(function: Callable[..., Any]) -> Tool:
    """Raises ChatError if the function has no name, or a parameter that JSON cannot give."""
    layers = list(_layers(function))
    # A partial has a name and a docstring of its own only if the user gave it them.
    described = next((each for each in layers if not _is_bare_partial(each)), function)
    name = getattr(described, "__name__", type(described).__name__)
    if not NAME.fullmatch(name):
        raise ChatError(f"A tool needs a name of up to 64 letters, and {name!r:.80} is none. Write it with def.")
    # The user has decided these, so the model must not get to.
    fixed = {key for each in layers if isinstance(each, functools.partial) for key in each.keywords}
    try:
        signature = inspect.signature(function)
        shown = (
            each for each in signature.parameters.values() if each.kind not in _VARIADIC and each.name not in fixed
        )
        parameters = [each for each in (_evaluated(each, layers[-1]) for each in shown) if each]
    except Exception as error:
        problem = f"The parameters of {name} cannot be read ({one_line(error)})"
        raise ChatError(f"{problem}. Annotate them, and import each type where the function can reach it.") from None
    key = tuple((each.name, IdentityKey(each.annotation), IdentityKey(each.default)) for each in parameters)
    spec, model = _read_signature(name, encodable(_description(described, signature, layers[-1])), key)
    return Tool(spec, function, parameters, model)


def _evaluated(parameter: Parameter, function: Any) -> Parameter | None:
    """None for one such as `database: Connection = db`, which has a default and which no model could write."""
    parameter = parameter.replace(annotation=evaluated(parameter.annotation, function))
    may_be_left_out = parameter.default is not Parameter.empty and parameter.kind is not Parameter.POSITIONAL_ONLY
    return None if may_be_left_out and not _can_be_written(IdentityKey(parameter.annotation)) else parameter


@functools.lru_cache(maxsize=256)
def _can_be_written(hint: IdentityKey) -> bool:
    """A class of the user's own with one bad field counts as writable, so that the error for that field is seen."""
    with suppress(ChatError):
        return bool(_describe("tool", [Parameter("it", Parameter.KEYWORD_ONLY, annotation=hint.value)]))
    return any(fields_of_type(each) or list(notes_in(each)) for each in (hint.value, *typing.get_args(hint.value)))


def _description(described: Any, signature: inspect.Signature, innermost: Any) -> str:
    """The docstring, that of an object's `__call__` or a class's `__init__`, and any words on the result's type."""
    method = vars(described).get("__init__") if inspect.isclass(described) else type(described).__call__
    texts = [inspect.getdoc(described), inspect.isfunction(method) and inspect.cleandoc(method.__doc__ or "")]
    if "Annotated" in str(signature.return_annotation):
        with suppress(Exception):  # The result's type may be one that only a type checker can find.
            texts += [f"Returns: {note}" for note in notes_in(evaluated(signature.return_annotation, innermost))]
    return "\n\n".join(dict.fromkeys(text for text in texts if text))


def _layers(function: Any) -> Iterator[Any]:
    """The function, and then each one that it wraps, as a decorator or a partial does."""
    for _ in range(100):  # A wrapper may claim to wrap itself.
        yield function
        function = function.func if isinstance(function, functools.partial) else getattr(function, "__wrapped__", None)
        if function is None:
            return


def _is_bare_partial(function: Any) -> bool:
    """Whether it is a partial, or a decorator around one, that has no name."""
    is_wrapper = isinstance(function, functools.partial) or hasattr(function, "__wrapped__")
    return is_wrapper and not hasattr(function, "__name__")


@functools.lru_cache(maxsize=64)
def _read_signature(
    name: str, description: str, signature: tuple[tuple[str, IdentityKey, IdentityKey], ...]
) -> tuple[ToolSpec, type[pydantic.BaseModel]]:
    """Given each parameter's name, type and default. It is cached because every row of a sweep reads its tools."""
    parameters = [
        Parameter(key, Parameter.KEYWORD_ONLY, annotation=hint.value, default=default.value)
        for key, hint, default in signature
    ]
    model, plain, enforced = _describe(name, parameters)
    for each, info in zip(parameters, model.model_fields.values(), strict=True):
        own = plain["properties"].get(str(info.validation_alias), {})  # It may have an alias, or be hidden.
        add_notes(own, [*notes_in(each.annotation), *notes_in(each.default)])
        describe_fields(plain, each.annotation, [])
    limits.check_size(plain)
    limits.check_structure(enforced)
    make_enforceable(enforced)
    shown = json.dumps(_for_reading(plain), ensure_ascii=False)
    return ToolSpec(name, description, shown, json.dumps(inlined(enforced))), model


def _describe(name: str, parameters: list[Parameter]) -> tuple[type[pydantic.BaseModel], Schema, Schema]:
    """A model of the arguments, its JSON Schema, and the stricter one to enforce."""
    try:
        # pydantic warns of a default within a class that JSON cannot hold, and leaves it out, as we would.
        with warnings.catch_warnings(action="ignore"):
            # A parameter may have a name that a field may not, such as `json` or `_id`.
            fields: dict[str, Any] = {f"field{number}": _field(each) for number, each in enumerate(parameters)}
            model = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
            plain, enforced, _ = read_type(model)
        for _, schema in (*walk(plain), *walk(enforced)):
            if not _fits_json(schema.get("default")):
                del schema["default"]
        return model, plain, enforced
    except Exception:
        for parameter in parameters if len(parameters) > 1 else ():
            _describe(name, [parameter])
        raise ChatError(
            f"The tool {name} takes {', '.join(map(str, parameters))}, which a model cannot write as JSON. "
            "Use a plain type or a pydantic model, or fix its value by name with functools.partial."
        ) from None


def _field(parameter: Parameter) -> tuple[Any, Any]:
    hint = Any if parameter.annotation is Parameter.empty else acceptable(parameter.annotation)
    notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
    extra: dict[str, Any] = {"description": " ".join(notes)} if notes else {}
    named = Annotated[hint, pydantic.Field(validation_alias=parameter.name, **extra)]  # type: ignore[valid-type]
    if (default := parameter.default) is Parameter.empty:
        return named, ...
    # pydantic would copy this default for each call, and it may be a large table or an open connection.
    is_plain = isinstance(default, FieldInfo) or _fits_json(default)
    return named, default if is_plain else pydantic.Field(default_factory=lambda: default)


def _fits_json(value: Any) -> bool:
    with suppress(ValueError, TypeError):
        # Writing an iterator out would use it up.
        return not isinstance(value, Iterator) and bool(
            json.dumps(pydantic_core.to_jsonable_python(value), allow_nan=False)
        )
    return False


def _for_reading(root: Schema) -> Schema:
    """The schema in the plain form that templates print. Many show only a type, and know no reference or union."""
    root = inlined(root)
    for _, schema in walk(root):
        others = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
        if len(others) == 1:
            del schema["anyOf"]
            schema |= merged(others[0], schema) | {"nullable": True}
        schema.pop("title", None)
        if schema.get("additionalProperties") is False:
            del schema["additionalProperties"]
    return {"type": "object", "properties": {}, "required": []} | root
