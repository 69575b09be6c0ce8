"""The syntaxes that write each argument by itself, in a notation of their own."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mlx_notebook.engine.text.tools.lark import Lark, any_of
from mlx_notebook.engine.text.tools.syntax import MAX_CALLS, Call, CallSyntax, Tools, as_json
from mlx_notebook.protocol.schema_tree import DEFINITIONS, Schema

_JSON_TYPES = {
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    type(None): ("null",),
    list: ("array",),
    dict: ("object",),
}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}


def _properties(schema: Schema) -> Iterator[tuple[str, Schema, bool]]:
    """Each property's name, its schema with the definitions that it may refer to, and whether it is required."""
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    for name, own in schema.get("properties", {}).items():
        yield name, (own if isinstance(own, dict) else {}) | definitions, name in schema.get("required", ())


def _alternatives(schema: Schema) -> list[Schema]:
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    return [each | definitions for each in schema.get("anyOf", [schema])]


def _listed_texts(schema: Schema) -> list[str]:
    """The only texts that a string may be, or none if it may be others."""
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def _not_text(lark: Lark, schema: Schema) -> str:
    """A value as JSON, or in Python's words for it."""
    return any_of([lark.json(schema), *map(lark.text, _PYTHON_WORDS.get(str(schema.get("type")), ()))])


class Pythonic(CallSyntax):
    """LFM2 writes a Python list of calls. mlx-lm reads it as literals, and runs none of it."""

    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema]) -> str:
        call = lark.rule(any_of(self.body(lark, name, schema) for name, schema in schemas.items()))
        calls = f'"[" {call} (", " {call}){{0,{MAX_CALLS - 1}}} "]"'
        return f"{lark.text(self.opening)} {calls} {lark.text(self.closing)}"

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        members = [
            (f"{lark.text(f'{key}=')} {any_of(self._value(lark, each) for each in _alternatives(own))}", is_required)
            for key, own, is_required in _properties(schema)
        ]
        return f'{lark.text(f"{name}(")} {lark.members(members, ", ")} ")"'

    def parse_body(self, body: str, tools: Tools) -> Call | list[Call]:
        # JSON may escape a slash, and Python would keep that backslash.
        return super().parse_body(re.sub(r"(\\\\)|\\(/)", r"\1\2", body), tools)

    def write(self, calls: Sequence[Call], marker: Callable[[str], str]) -> str:
        def spelt(call: Call) -> str:
            pairs = (f"{key}={_as_python(value)}" for key, value in call["arguments"].items())
            return f"{call['name']}({', '.join(pairs)})"

        return f"{marker(self.opening)}[{', '.join(map(spelt, calls))}]{marker(self.closing)}"

    def _value(self, lark: Lark, schema: Schema) -> str:
        if schema.get("type") != "string":
            return _not_text(lark, schema)
        in_single_quotes = [lark.text(repr(text)) for text in _listed_texts(schema)] or [r"/'([^'\\\n]|\\[\\'nt])*'/"]
        return any_of([lark.json(schema), *in_single_quotes])


def _as_python(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else as_json(value)


class _BareValues(CallSyntax):
    """Text stands between tags with no quotes, so only the schema says whether 12 is text or a number."""

    value_pattern: str  # Its three groups are the tag before a value, the value, and the tag after it.

    def value(self, lark: Lark, schema: Schema, closing: str) -> str:
        """A value and the tag that closes it."""
        alternatives = _alternatives(schema)
        if not schema.keys() & {"type", "anyOf", "$ref", "enum"} or any(
            each.get("type") == "string" and not _listed_texts(each) for each in alternatives
        ):
            return lark.text_until(closing)
        values = (
            any_of(map(lark.text, _listed_texts(each))) if each.get("type") == "string" else _not_text(lark, each)
            for each in alternatives
        )
        return f"{any_of(values)} {lark.text(closing)}"

    def parse(self, text: str, tools: Tools) -> list[Call]:
        # mlx-lm's parsers strip white space from a text, and misread None and values of no stated type. Between two
        # null characters a value is left as it is, and is then read here.
        calls = super().parse(re.sub(self.value_pattern, "\\1\0\\2\0\\3", text, flags=re.DOTALL), [])
        schemas = {tool["function"]["name"]: tool["function"]["parameters"].get("properties", {}) for tool in tools}
        for call in calls:
            own = schemas.get(call["name"], {})
            for key, value in call["arguments"].items():
                if isinstance(value, str) and value.startswith("\0"):
                    call["arguments"][key] = _by_type(value[1:-1], own.get(key, {}))
        return calls


def _by_type(text: str, schema: Schema) -> Any:
    """The value that the text spells, unless the schema allows text and not that kind of value."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
    allowed = {each.get("type") for each in _alternatives(schema)} | ({"null"} if schema.get("nullable") else set())
    return text if "string" in allowed and allowed.isdisjoint(_JSON_TYPES.get(type(value), ())) else value


class QwenXml(_BareValues):
    """Qwen 3.5 and later, Qwen3-Coder and Nemotron 3."""

    opening, closing = "<tool_call>", "</tool_call>"
    value_pattern = r"(<parameter=[^>]*>\n?)(.*?)(\n?</parameter>)"

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        members = []
        for key, own, is_required in _properties(schema):
            start, value = lark.text(f"<parameter={key}>\n"), self.value(lark, own, "\n</parameter>\n")
            members.append((f"{start} {value}", is_required))
        start, end = lark.text(f"\n<function={name}>\n"), lark.text("</function>\n")
        return f"{start} {lark.members(members, '')} {end}"


class Glm(_BareValues):
    """GLM 4.5 and later. From 4.7 there are no line breaks between the tags."""

    opening, closing, step_end = "<tool_call>", "</tool_call>", "<|observation|>"
    inner_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    value_pattern = "(<arg_value>)(.*?)(</arg_value>)"

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        members = []
        for key, own, is_required in _properties(schema):
            label, value = lark.text(f"<arg_key>{key}</arg_key>"), self.value(lark, own, "</arg_value>")
            members.append((f'{label} "\\n"? {lark.text("<arg_value>")} {value} "\\n"?', is_required))
        return f'{lark.text(name)} "\\n"? {lark.members(members, "")}'


class Gemma(CallSyntax):
    """Gemma 4 writes objects with bare keys in alphabetical order, and has a token for quoting text."""

    QUOTE = '<|"|>'
    opening, closing, step_end = "<|tool_call>", "<tool_call|>", "<|tool_response>"
    inner_markers = (QUOTE,)

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.text(f'call:{name}')} {self._value(lark, schema)}"

    def _value(self, lark: Lark, schema: Schema) -> str:
        if "anyOf" in schema:
            return any_of(self._value(lark, each) for each in _alternatives(schema))
        match schema.get("type"):
            case "string":
                listed = [lark.text(f"{text}{self.QUOTE}") for text in _listed_texts(schema)]
                return f"{lark.text(self.QUOTE)} {any_of(listed or [lark.text_until(self.QUOTE)])}"
            case "integer" | "number" | "boolean" | "null":
                return lark.json(schema)
            case "array" if isinstance(schema.get("items"), dict):
                item = lark.rule(self._value(lark, schema["items"]))
                return f'"[" ({item} ("," {item})*)? "]"'
            case "object" if "properties" in schema:
                members = [
                    (f"{lark.text(f'{key}:')} {self._value(lark, own)}", is_required)
                    for key, own, is_required in sorted(_properties(schema), key=lambda each: each[0].lower())
                ]
                return f'"{{" {lark.members(members, ",")} "}}"'
        scalars = [self._value(lark, {"type": kind}) for kind in ("string", "number", "boolean", "null")]
        containers = '"[" (anything ("," anything)*)? "]"', r'"{" (/\w+:/ anything ("," /\w+:/ anything)*)? "}"'
        return lark.rule(any_of([*scalars, *containers]), name="anything")
