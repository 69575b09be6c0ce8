"""Saying in keywords that llguidance enforces what a schema says in others.

For a schema that llguidance accepts as it is, a rewrite should rule out only replies that are invalid. A valid reply
that was recorded, or saved in a notebook, then stays the model's reply. There is one exception: a member of a tagged
union must write its tag even where it is used outside the union.
"""

from typing import Any

from mlx_notebook.chat.schemas.patterns import FORMATS, anchored
from mlx_notebook.protocol.schema_tree import Schema, target, walk

# These formats say what a string is for. Any string has them.
_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")


def make_enforceable(root: Schema) -> None:
    """Rewrite a schema in place. What has no rewrite stays, for llguidance to refuse."""
    for _, schema in walk(root):
        _rewrite_format(schema)
        _rewrite_property_names(root, schema)
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        discriminator = schema.get("discriminator")
        if isinstance(discriminator, dict) and isinstance(tag := discriminator.get("propertyName"), str):
            _require_tag(root, schema, tag)
            del schema["discriminator"]  # llguidance refuses a recursive union that has a key which it does not know.


def add_pattern(schema: Schema, pattern: str) -> None:
    """Make a string match this whole pattern too."""
    if "pattern" not in schema:
        schema["pattern"] = anchored(pattern)
    elif isinstance(others := schema.setdefault("allOf", []), list):
        others.append({"pattern": anchored(pattern)})


def _rewrite_format(schema: Schema) -> None:
    if not isinstance(format := schema.get("format"), str):
        return
    if format in FORMATS:
        add_pattern(schema, FORMATS[format])
    elif format == "ipvanyaddress" and "anyOf" not in schema:
        schema["anyOf"] = [{"format": "ipv4"}, {"format": "ipv6"}]
    elif format not in _FREE_FORMATS:
        return
    del schema["format"]


def _rewrite_property_names(root: Schema, schema: Schema) -> None:
    """Turn a rule for a dict's keys into the properties that it allows."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or "properties" in schema or "patternProperties" in schema:
        return
    rule = {key: value for key, value in (target(root, names) or names).items() if key not in ("title", "description")}
    if rule.get("type") == "string":
        del rule["type"]
    _rewrite_format(rule)
    values = schema.get("additionalProperties", True)
    listed = [rule["const"]] if rule.keys() == {"const"} else rule.get("enum") if rule.keys() == {"enum"} else None
    if isinstance(listed, list) and all(isinstance(name, str) for name in listed):
        schema |= {"properties": dict.fromkeys(listed, values), "additionalProperties": False}
    elif rule and rule.keys() <= {"minLength", "maxLength"}:
        pattern = anchored(f".{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}")
        schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    elif rule.keys() == {"pattern"} and isinstance(rule["pattern"], str):
        schema |= {"patternProperties": {rule["pattern"]: values}, "additionalProperties": False}
    elif rule:
        return
    del schema["propertyNames"]


def _require_tag(root: Schema, union: Schema, tag: str) -> None:
    """A tag that has a default is optional by the schema, but nothing can tell the members apart without it."""
    waiting: list[Any] = [union]
    seen = set()
    while waiting:
        member = waiting.pop()
        if not isinstance(member, dict) or id(member) in seen:
            continue
        seen.add(id(member))
        properties, required = member.get("properties"), member.get("required", [])
        if isinstance(properties, dict) and tag in properties and isinstance(required, list) and tag not in required:
            member["required"] = [*required, tag]
        waiting.append(target(root, member))
        waiting += [each for key in ("oneOf", "anyOf") if isinstance(member.get(key), list) for each in member[key]]
