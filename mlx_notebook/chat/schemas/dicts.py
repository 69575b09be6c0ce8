"""Schemas that users give as dicts, which may be wrapped for some API, or may be no schema at all."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any

from mlx_notebook.protocol.errors import ChatError, did_you_mean
from mlx_notebook.protocol.schema_tree import COMBINATORS, DEFINITIONS, Schema, walk

# OpenAI's, Anthropic's and MCP's requests hold a schema under these keys, beside a name and the like.
_WRAPPED_IN = ("schema", "json_schema", "input_schema", "inputSchema", "parameters", "function", "format")
_BESIDE_WRAPPED = {"name", "strict", "description", "title", "type"}
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function")

_KEYWORDS_BY_TYPE = {
    "object": "properties required additionalProperties patternProperties propertyNames minProperties maxProperties",
    "array": "items prefixItems minItems maxItems uniqueItems",
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_TYPE_OF_KEYWORD = {keyword: kind for kind, keywords in _KEYWORDS_BY_TYPE.items() for keyword in keywords.split()}
# Each of these constrains a value of any type.
_GENERAL = {"type", "enum", "const", "$ref", "$dynamicRef", "not", "if", *COMBINATORS}
# llguidance refuses these itself.
_RARE = {"contains", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
_CONSTRAINING = {*_GENERAL, *_RARE, *_TYPE_OF_KEYWORD}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$comment", *DEFINITIONS),
    *("title", "description", "default", "example", "examples", "deprecated", "nullable", "readOnly", "writeOnly"),
    *("contentMediaType", "contentEncoding", "contentSchema", "discriminator"),
}
_TYPE_NAMES = (*_KEYWORDS_BY_TYPE, "integer", "boolean", "str", "int", "float", "bool", "list", "dict")
# These are other validators' words for keywords. What "min" and "max" bound depends on the type.
_SYNONYMS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum", "regex": "pattern"}
_BOUND_SUFFIXES = {"string": "Length", "array": "Items", "object": "Properties"}
EXAMPLE = '{"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}'


def unwrapped(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema inside a wrapper such as `{"name", "strict", "schema"}`, or else the dict itself."""
    if given == {"type": "json_object"}:
        return {"type": "object"}
    inner = [key for key in given if key not in _BESIDE_WRAPPED]
    is_wrapper = len(inner) == 1 and inner[0] in _WRAPPED_IN and given.get("type") in _WRAPPER_TYPES
    return unwrapped(given[inner[0]]) if is_wrapper and isinstance(given[inner[0]], Mapping) else given


def check_constrains(root: Schema) -> None:
    """Refuse a dict that was meant to constrain, and does not: JSON Schema ignores every key that it does not know."""
    for path, schema in walk(root):
        subject = f"The schema of the field {path!r}" if path else "The schema"
        unknown = [key for key in schema if key not in _CONSTRAINING | _ANNOTATIONS and not key.startswith("x-")]
        if _constrains_nothing(schema, unknown, is_root=schema is root):
            cause = f"{unknown[0]!r:.40} is not a JSON Schema keyword" if unknown else "it has no type"
            advice = did_you_mean(unknown[0][:40], _CONSTRAINING) if unknown else ""
            raise ChatError(f"{subject} constrains nothing: {cause}.{advice} Write it like {EXAMPLE}.")
        for key in unknown:
            synonym = _synonym_of(key, schema)
            if keyword := (synonym not in schema and synonym) or _keyword_like(key):
                raise ChatError(f"{subject} has {key!r:.40}, which would be ignored. Did you mean {keyword}?")
        _check_fields_are_schemas(path, schema.get("properties"))


def _check_fields_are_schemas(path: str, properties: Any) -> None:
    for name, field in properties.items() if isinstance(properties, dict) else ():
        if not isinstance(field, dict | bool):
            named = f"{path}.{name}".removeprefix(".")
            raise ChatError(f"The field {named!r:.200} is {field!r:.40}, which is no schema. Write it like {EXAMPLE}.")


def _constrains_nothing(schema: Schema, unknown: list[str], is_root: bool) -> bool:
    keywords = schema.keys() & _CONSTRAINING
    if schema.get("type") == "object" and keywords <= {"type", "required"}:
        # Its fields may stand beside "type", as in {"type": "object", "age": "int"}, or under a misspelt "properties".
        return any(isinstance(schema[key], dict) or schema[key] in _TYPE_NAMES for key in unknown)
    if not unknown:
        # It may have only annotations, as {"title": "Order"} has. For a field, that is how pydantic writes Any.
        return is_root and bool(schema) and not keywords
    if keywords & {*_GENERAL, *_RARE, "properties"}:
        return False
    # It is a dict of fields, such as {"age": "int"}. At the root, a field called "items" does not make it a schema.
    return is_root or not keywords


def _synonym_of(key: str, schema: Schema) -> str:
    """The keyword that a key such as "min" or "choices" stands for in this schema, or nothing."""
    if key in ("min", "max"):
        return key + _BOUND_SUFFIXES.get(str(schema.get("type")), "imum")
    if key in ("options", "choices") and isinstance(schema[key], list):
        return "enum"
    return _SYNONYMS.get(key, "")


@functools.lru_cache(maxsize=1024)
def _keyword_like(key: str) -> str:
    """The keyword that a key such as "enums" or "max_length" nearly spells, or nothing."""
    by_lower_case = {keyword.lower(): keyword for keyword in _CONSTRAINING}
    close = difflib.get_close_matches(key[:40].lower().replace("_", ""), by_lower_case, n=1, cutoff=0.85)
    return by_lower_case[close[0]] if close else ""


def add_implied_types(root: Schema) -> None:
    """Give `{"properties": ...}` and the like their type. Without one, a value of any other type would fit."""
    # A member of a combinator only adds to the schema that holds it, whose other types must stay allowed.
    members: set[int] = set()
    for _, schema in walk(root):
        members.update(id(each) for key in COMBINATORS if isinstance(schema.get(key), list) for each in schema[key])
        kinds = {_TYPE_OF_KEYWORD[key] for key in schema if key in _TYPE_OF_KEYWORD}
        if len(kinds) == 1 and not schema.keys() & _GENERAL and id(schema) not in members:
            schema["type"] = kinds.pop()


def allow_nulls(root: Schema) -> None:
    """Say in JSON Schema what OpenAPI's `"nullable": true` means."""
    for _, schema in walk(root):
        if schema.get("nullable") is True:
            if isinstance(schema.get("type"), str) and not schema.keys() & (_GENERAL - {"type"}):
                schema["type"] = list(dict.fromkeys([schema["type"], "null"]))
            elif keywords := [key for key in schema if key in _CONSTRAINING]:
                inner = {key: schema.pop(key) for key in keywords}
                schema["anyOf"] = [inner, {"type": "null"}]
