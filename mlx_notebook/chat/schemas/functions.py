"""A Python function as a tool. Importing this imports pydantic, which describes and validates its arguments."""

import functools
import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Annotated, Any

import pydantic
from pydantic.fields import FieldInfo

from mlx_notebook.chat.schemas import limits
from mlx_notebook.chat.schemas.python_types import acceptable, read_type
from mlx_notebook.chat.schemas.reading import IdentityKey
from mlx_notebook.chat.schemas.rewriting import make_enforceable
from mlx_notebook.formatting import encodable
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.schema_tree import Schema, children, target, walk
from mlx_notebook.protocol.tools import ToolSpec

_MAX_INLINED = 200  # A reference stays one beyond this, since writing references out can grow without bound.


class BadArguments(Exception):
    """The message tells a model what is wrong with its call."""


@dataclass(frozen=True)
class Tool:
    """Two tools are equal if a model would see no difference between them."""

    spec: ToolSpec
    function: Callable[..., Any] = field(compare=False)
    parameters: list[Parameter] = field(compare=False)
    arguments_model: type[pydantic.BaseModel] = field(compare=False)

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
        return functools.partial(self.function, *positional, **named)


def read_tool(function: Callable[..., Any]) -> Tool:
    """Raises ChatError if the function has no name, or a parameter that JSON cannot give."""
    layers = list(_layers(function))
    # A partial has a name and a docstring of its own only if the user gave it them.
    described = next((each for each in layers if not _is_bare_partial(each)), function)
    name = getattr(described, "__name__", type(described).__name__)
    if not re.fullmatch(r"[\w-]{1,64}", name):
        raise ChatError(f"A tool needs a name of up to 64 letters, and {name!r:.80} is none. Write it with def.")
    try:
        signature = inspect.signature(function, eval_str=True)
    except Exception as error:
        raise ChatError(f"The parameters of {name} cannot be read ({one_line(error)}). Annotate them.") from None
    # The user has decided these, so the model must not get to.
    fixed = {key for each in layers if isinstance(each, functools.partial) for key in each.keywords}
    parameters = [
        each
        for each in signature.parameters.values()
        if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD) and each.name not in fixed
    ]
    key = tuple((each.name, IdentityKey(each.annotation), IdentityKey(each.default)) for each in parameters)
    spec, model = _read_signature(name, encodable(inspect.getdoc(described) or ""), key)
    return Tool(spec, function, parameters, model)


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
    limits.check_size(plain)
    limits.check_structure(enforced)
    make_enforceable(enforced)
    shown = json.dumps(_for_reading(plain), ensure_ascii=False)
    return ToolSpec(name, description, shown, json.dumps(_inlined(enforced))), model


def _describe(name: str, parameters: list[Parameter]) -> tuple[type[pydantic.BaseModel], Schema, Schema]:
    """A model of the arguments, its JSON Schema, and the stricter one to enforce."""
    try:
        # pydantic warns of each default that JSON cannot hold, and leaves it out, which is all that we need.
        with warnings.catch_warnings(action="ignore"):
            # A parameter may have a name that a field may not, such as `json` or `_id`.
            fields: dict[str, Any] = {f"field{number}": _field(each) for number, each in enumerate(parameters)}
            model = pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)
            return model, *read_type(model)[:2]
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
    return named, ... if parameter.default is Parameter.empty else parameter.default


def _for_reading(root: Schema) -> Schema:
    """The schema in the plain form that templates print. Many show only a type, and know no reference or union."""
    root = _inlined(root)
    for _, schema in walk(root):
        others = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
        if len(others) == 1:
            del schema["anyOf"]
            schema |= {**others[0], **schema, "nullable": True}
        schema.pop("title", None)
        if schema.get("additionalProperties") is False:
            del schema["additionalProperties"]
    return {"type": "object", "properties": {}, "required": []} | root


def _inlined(root: Schema) -> Schema:
    """A copy with each reference written out, apart from those of a type that contains itself."""
    copy: Schema = json.loads(json.dumps(root))
    waiting: list[tuple[Schema, tuple[str, ...]]] = [(copy, ())]
    allowance, needs_definitions = _MAX_INLINED, False
    while waiting:
        schema, within = waiting.pop()
        if allowance and (referred := target(root, schema)) and schema["$ref"] not in within:
            within, allowance = (*within, schema.pop("$ref")), allowance - 1
            schema |= json.loads(json.dumps(referred)) | schema
        needs_definitions = needs_definitions or "$ref" in schema
        waiting += [(child, within) for _, child in children(schema)]
    return {key: value for key, value in copy.items() if needs_definitions or key != "$defs"}
