"""The syntaxes in which a call's arguments are one JSON object."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

from mlx_notebook.engine.text.tools.lark import Lark, any_of
from mlx_notebook.engine.text.tools.syntax import MAX_CALLS, Call, CallSyntax, Tools, as_json
from mlx_notebook.protocol.schema_tree import Schema


def _object(lark: Lark, name: str, schema: Schema, key: str = "arguments", more: str = "") -> str:
    start = lark.text(f'{{"name": "{name}", "{key}": ')
    return f'{start} {lark.json(schema)} {more} "}}"'


def _list_of(lark: Lark, calls: list[str]) -> str:
    call = lark.rule(any_of(calls))
    return f'"[" {call} (", " {call}){{0,{MAX_CALLS - 1}}} "]"'


class Hermes(CallSyntax):
    """Qwen 2.5 and 3, Granite 4, and every model whose template ignores tools."""

    opening, closing = "<tool_call>", "</tool_call>"
    inner_markers = ("<tool_response>", "</tool_response>")  # Its templates write these around a result.

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'"\\n"? {_object(lark, name, schema)} "\\n"?'

    def write(self, calls: Sequence[Call], marker: Callable[[str], str]) -> str:
        return "\n".join(f"{marker(self.opening)}\n{as_json(call)}\n{marker(self.closing)}" for call in calls)


class Granite(CallSyntax):
    """Granite 3."""

    opening = "<|tool_call|>"

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema]) -> str:
        return f"{lark.text(self.opening)} {_list_of(lark, [_object(lark, *each) for each in schemas.items()])}"

    def write(self, calls: Sequence[Call], marker: Callable[[str], str]) -> str:
        return marker(self.opening) + as_json(calls)


class MistralList(CallSyntax):
    """Mistral's models up to Nemo, which also make up an id."""

    opening = "[TOOL_CALLS]"

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema]) -> str:
        own_id = '(/, "id": "[A-Za-z0-9]{9}"/)?'
        calls = [_object(lark, name, schema, more=own_id) for name, schema in schemas.items()]
        return f'{lark.text(self.opening)} " "? {_list_of(lark, calls)}'


class MistralArgs(CallSyntax):
    """Mistral's later models."""

    opening, inner_markers = "[TOOL_CALLS]", ("[ARGS]",)

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.text(f'{name}[ARGS]')} {lark.json(schema)}"


class Llama(CallSyntax):
    """Llama 3.1 to 3.3 mostly leave the marker out, so a call is told from a JSON answer only after its name."""

    opening, step_end = "<|python_tag|>", "<|eom_id|>"
    bare_opening = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[\w.-]{1,64}",\s*"parameters":\s*\{'

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema]) -> str:
        names = (
            " ".join([lark.text(f'"name": "{name}", "parameters":'), '" "', lark.json(schema)])
            for name, schema in schemas.items()
        )
        kind = lark.optional('"type": "function", ')
        call = lark.rule(f'"{{" {kind} {any_of(names)} "}}"')
        return f'{lark.optional(self.opening)} {call} (("; " | "\\n") {call}){{0,{MAX_CALLS - 1}}}'

    def parse_body(self, body: str, tools: Tools) -> list[Call]:
        calls = []
        while body := body.lstrip("; \n"):
            call, end = json.JSONDecoder().raw_decode(body)
            calls.append({"name": call["name"], "arguments": call["parameters"]})
            body = body[end:]
        return calls


class Harmony(CallSyntax):
    """gpt-oss addresses a message to one tool, before or after naming its channel."""

    opening, step_end, after_reasoning = "to=functions.", "<|call|>", "<|start|>assistant"
    inner_markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    stray = ("<|start|>assistant", "<|channel|>commentary", "<|channel|>final")

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema]) -> str:
        words = any_of(map(lark.text, ("<|channel|>", "commentary", "<|constrain|>", "json", " ")))
        after_name = any_of(map(lark.text, ("<|channel|>", "<|constrain|>", " ")))
        header = lark.rule(f"({after_name} {words}{{0,5}})? {lark.text('<|message|>')}")
        calls = (f"{lark.text(name)} {header} {lark.json(schema)}" for name, schema in schemas.items())
        return f"{lark.text(self.opening)} {any_of(calls)}"

    def parse_body(self, body: str, tools: Tools) -> Call:
        header, _, arguments = body.partition("<|message|>")
        return {"name": re.split(r"[ <]", header)[0], "arguments": json.loads(arguments)}
