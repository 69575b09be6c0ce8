"""A tool that is given as JSON: its name, its description and the JSON Schema of its arguments."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from mlx_notebook.chat.schemas import dicts, limits
from mlx_notebook.chat.schemas.rewriting import make_enforceable
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.schema_tree import COMBINATORS, Schema, children, target, walk
from mlx_notebook.protocol.tools import ToolSpec

NAME = re.compile(r"[\w.-]{1,64}")
_MAX_INLINED = 200  # A reference stays one beyond this, since writing references out can grow without bound.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_EXAMPLE = '{"name": "add", "description": "...", "parameters": {"type": "object", "properties": {...}}}'
# Data sets such as BFCL name types as a programming language does.
_OTHER_NAMES = {
    "object": "dict hashmap",
    "array": "list tuple arraylist",
    "string": "str char",
    "integer": "int long",
    "number": "float double",
    "boolean": "bool",
}
_JSON_TYPES = {name: kind for kind, names in _OTHER_NAMES.items() for name in (kind, *names.split())}


def read_tool_schema(given: Mapping[str, Any]) -> ToolSpec:
    """It may be in OpenAI's shape, or bare, or only a schema whose title is the name. Raises ChatError otherwise."""
    limits.check_size(given)
    try:
        return _read(json.dumps(dict(given), allow_nan=False))
    except (TypeError, ValueError, AttributeError):
        raise ChatError(f"A tool's schema must be JSON, with no NaN or infinity, like {_EXAMPLE}.") from None


@functools.lru_cache(maxsize=256)  # Every row of a sweep reads its tools.
def _read(text: str) -> ToolSpec:
    tool = json.loads(text)
    tool = tool.get("function", tool)
    if "name" not in tool and "title" in tool:
        tool = {"name": tool.pop("title"), "description": tool.pop("description", ""), "parameters": tool}
    name, description = tool.get("name"), tool.get("description") or ""
    parameters: Any = next(filter(None, map(tool.get, _SCHEMA_KEYS)), {})
    if not (isinstance(name, str) and NAME.fullmatch(name) and isinstance(description, str)):
        raise ChatError(f"A tool needs a name of up to 64 letters, and {name!r:.80} is none. Write it like {_EXAMPLE}.")
    is_elsewhere = not tool.keys() & _SCHEMA_KEYS and any(isinstance(each, dict) for each in tool.values())
    if is_elsewhere or not isinstance(parameters, dict):
        raise ChatError(f'The tool {name} must have its schema under "parameters", like {_EXAMPLE}.')
    _use_json_types(parameters)
    dicts.check_constrains(parameters or {"type": "object"})
    parameters = _with_own_properties(parameters)
    if parameters["type"] != "object":
        raise ChatError(f'The parameters of {name} must be of the type "object", like {_EXAMPLE}.')
    shown = json.dumps(parameters, ensure_ascii=False)
    return ToolSpec(name, description, shown, _enforced(json.loads(shown)))


def _use_json_types(root: Schema) -> None:
    for _, schema in walk(root):
        if isinstance(kind := schema.get("type"), list):
            schema["type"] = [_JSON_TYPES.get(each.lower(), each) for each in kind]
        elif isinstance(kind, str):
            if kind.lower() in ("any", ""):
                del schema["type"]
            else:
                schema["type"] = _JSON_TYPES.get(kind.lower(), kind)


def _with_own_properties(root: Schema) -> Schema:
    """Templates and the grammars of calls look for the root's properties, which a reference or a union lacks."""
    if root.keys() & {"$ref", *COMBINATORS}:
        root = inlined(root)
        members = [each for key in COMBINATORS for each in root.get(key, ())]
        choices: dict[str, list[Schema]] = {}
        for name, own in (pair for member in members for pair in member.get("properties", {}).items()):
            if own not in choices.setdefault(name, []):
                choices[name].append(own)
        theirs = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in choices.items()}
        root["properties"] = theirs | root.get("properties", {})
    return {"type": "object", "properties": {}} | root


def _enforced(root: Schema) -> str:
    dicts.add_implied_types(root)
    dicts.allow_nulls(root)
    limits.check_structure(root)
    make_enforceable(root)
    for _, schema in walk(root):
        # The grammars of calls know a union only in the form that pydantic writes.
        if isinstance(kinds := schema.get("type"), list) and "anyOf" not in schema:
            own = {key: schema.pop(key) for key in list(schema) if key != "$defs"}
            schema["anyOf"] = [{"type": kind} if kind == "null" else own | {"type": kind} for kind in kinds]
        if "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
    # A model that may invent arguments can go on for ever.
    return json.dumps({"additionalProperties": False} | root)


def merged(inner: Schema, outer: Schema) -> Schema:
    """The keywords of both, of which the outer's count, but with the descriptions of both."""
    both = inner | outer
    if "description" in both:
        both["description"] = " ".join(
            dict.fromkeys(filter(None, (outer.get("description"), inner.get("description"))))
        )
    return both


def inlined(root: Schema) -> Schema:
    """A copy with each reference written out, apart from those of a type that contains itself."""
    copy: Schema = json.loads(json.dumps(root))
    waiting: list[tuple[Schema, tuple[str, ...]]] = [(copy, ())]
    allowance, needs_definitions = _MAX_INLINED, False
    while waiting:
        schema, within = waiting.pop()
        if allowance and (referred := target(root, schema)) and schema["$ref"] not in within:
            within, allowance = (*within, schema.pop("$ref")), allowance - 1
            schema |= merged(json.loads(json.dumps(referred)), schema)
        needs_definitions = needs_definitions or "$ref" in schema
        waiting += [(child, within) for _, child in children(schema)]
    return {key: value for key, value in copy.items() if needs_definitions or key != "$defs"}
