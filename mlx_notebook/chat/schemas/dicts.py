"""Schemas that users give as dicts, which may be wrapped for some API, or may be no schema at all."""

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
_EXAMPLE = '{"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}'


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
        keywords = schema.keys() & _CONSTRAINING
        unknown = [key for key in schema if key not in _CONSTRAINING | _ANNOTATIONS and not key.startswith("x-")]
        if schema.get("type") == "object" and keywords <= {"type", "required"}:
            # Its fields may have been written beside "type", or under a misspelt "properties".
            is_mistake = any(isinstance(schema[key], dict) for key in unknown)
        elif unknown:
            # A field that is called "items" or "format" does not make a dict of fields a schema.
            is_mistake = not keywords & {*_GENERAL, *_RARE, "properties"} and (schema is root or not keywords)
        else:
            is_mistake = schema is root and bool(schema) and not keywords
        if is_mistake:
            subject = f"The schema of the field {path!r}" if path else "The schema"
            cause = f"{unknown[0]!r:.40} is not a JSON Schema keyword" if unknown else "it has no type"
            advice = did_you_mean(unknown[0][:40], _CONSTRAINING) if unknown else ""
            raise ChatError(f"{subject} constrains nothing: {cause}.{advice} Write it like {_EXAMPLE}.")


def add_implied_type(root: Schema) -> None:
    """Give `{"properties": ...}` and the like their type. Without one, a value of any other type would fit."""
    kinds = {_TYPE_OF_KEYWORD[key] for key in root if key in _TYPE_OF_KEYWORD}
    if len(kinds) == 1 and not root.keys() & _GENERAL:
        root["type"] = kinds.pop()
