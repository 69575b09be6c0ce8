"""A frozen prompt on disk: versioned JSON, in which a text has a line for each of its own, to read well in a diff."""

import json
import os
from pathlib import Path
from typing import Any

from mlx_notebook.chat.files.foreign_messages import read_foreign
from mlx_notebook.chat.files.saving import save_text
from mlx_notebook.chat.options.declarations import OF_THE_SERVER, TURN_OPTIONS
from mlx_notebook.chat.options.resolution import checked, checked_value, is_remote
from mlx_notebook.chat.schemas import limits
from mlx_notebook.chat.schemas.reading import ReadSchema, read_schema
from mlx_notebook.chat.values.confinement import confined
from mlx_notebook.formatting import size
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import to_openai
from mlx_notebook.protocol.result import Json
from mlx_notebook.store import migrations
from mlx_notebook.sweeps.prompts.examples import ExampleOptions
from mlx_notebook.sweeps.prompts.frozen import MAY_VARY, FrozenPrompt
from mlx_notebook.sweeps.rows.documents import blamed, read_document
from mlx_notebook.sweeps.rows.value_json import decode, encode, typed

MAX_BYTES = 512_000_000
_SAVED = {name: option for name, option in TURN_OPTIONS.items() if name not in (*OF_THE_SERVER, "tools")}
_ABSENT: Json = {
    "wording": None,
    "raw": False,
    "option_templates": {},
    "values": {},
    "included": {},
    "messages": [],
    "calibration": {},
    "remote": False,
    "schema": None,
    "enforced_schema": None,
    "examples": None,
}


def as_text(prompt: FrozenPrompt) -> str:
    schema = read_schema(prompt.options["schema"]) if "schema" in prompt.options else None
    options = {name: value for name, value in prompt.options.items() if name in _SAVED and name != "schema"}
    examples = prompt.examples
    content = {
        "template": prompt.template,
        "wording": prompt.wording,
        "raw": prompt.is_raw,
        "fields": prompt.fields,
        "options": {name: list(value) if type(value) is tuple else value for name, value in options.items()},
        "option_templates": prompt.option_templates,
        "remote": is_remote({"was_remote": prompt.was_remote} | prompt.options),
        "calibration": prompt.offsets,
        "values": prompt.values,
        "included": prompt.included,
        "messages": list(map(to_openai, prompt.messages)),
        "examples": examples
        and {"answer": examples.answer, "shots": examples.shots, "nearest": examples.nearest, "rows": examples.table},
    }
    document = _in_lines(encode(content, set()))
    # A schema is JSON already, and the encoding of values would hide its keys that begin with $.
    texts = {"schema": schema.text, "enforced_schema": schema.enforced} if schema else {}
    document |= {key: json.loads(text) for key, text in texts.items() if text}
    document = {key: value for key, value in document.items() if key not in _ABSENT or value != _ABSENT[key]}
    return json.dumps(migrations.header("prompt") | document, ensure_ascii=False, indent=1) + "\n"


def save(prompt: FrozenPrompt, path: str | os.PathLike[str]) -> None:
    """It replaces only a file that is empty or that `load` accepts."""
    if prompt.options.get("tools"):
        raise ChatError("This prompt was given tools, and a file holds no code. Give them to Prompt.load instead.")
    if len((text := as_text(prompt)).encode(errors="backslashreplace")) > MAX_BYTES:
        raise ChatError(f"The prompt is over the limit of {size(MAX_BYTES)} for a file. Give it fewer examples.")
    save_text(path, text, "saved prompt", load)


def load(path: str | os.PathLike[str]) -> FrozenPrompt:
    """It compiles no template, and reads no other file."""
    if (file := Path(path).expanduser()).is_file() and file.stat().st_size > MAX_BYTES:
        raise ChatError(f"{path} is over the limit of {size(MAX_BYTES)} for a prompt. Check the name.")
    document = _ABSENT | read_document(path, "prompt")
    with blamed(path):
        if unknown := document.keys() - {*_ABSENT, "format", "version", "template", "fields", "options"}:
            raise KeyError(min(unknown))
        schema, enforced = document.pop("schema"), document.pop("enforced_schema")
        content = decode(document)
        options = _options(typed(content, "options", dict))
        return FrozenPrompt(
            template=typed(content, "template", str),
            fields=list(dict.fromkeys(typed(content, "fields", list))),
            options=options if schema is None else options | {"schema": _schema(schema, enforced)},
            wording=typed(content, "wording", str | None),
            is_raw=typed(content, "raw", bool),
            option_templates=_option_templates(typed(content, "option_templates", dict)),
            values=typed(content, "values", dict),
            included=_each(content, "included", str | bytes),
            messages=tuple(read_foreign(each, notify=lambda _: None) for each in typed(content, "messages", list)),
            examples=content["examples"] and _examples(typed(content, "examples", dict)),
            offsets=_each(content, "calibration", int | float),
            was_remote=typed(content, "remote", bool),
        )


def _in_lines(value: Any) -> Any:
    if isinstance(value, dict):
        is_tagged_text = any(key.startswith("$") and isinstance(item, str) for key, item in value.items())
        return value if is_tagged_text else {key: _in_lines(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_in_lines, value))
    return {"$lines": value.split("\n")} if isinstance(value, str) and "\n" in value else value


def _each(content: Json, key: str, kind: Any) -> Json:
    return {name: typed(content[key], name, kind) for name in typed(content, key, dict)}


def _options(options: Json) -> Json:
    typed(options, "model", str)
    with confined({}, {}):  # An image that is given by its name would otherwise be read.
        return checked(options, _SAVED)


def _option_templates(templates: Json) -> Json:
    if names := templates.keys() - MAY_VARY:
        raise ValueError(f'"{min(names)}" cannot be a template')
    return templates


def _schema(schema: Json, enforced: Json | None) -> ReadSchema:
    for each in (schema, enforced or schema):
        limits.check_size(each)
        limits.check_structure(each)
    return ReadSchema(json.dumps(schema), None if enforced is None else json.dumps(enforced), None)


def _examples(content: Json) -> ExampleOptions:
    shots = None if content["shots"] is None else checked_value("shots", content["shots"])
    if not ((rows := typed(content, "rows", list)) and all(isinstance(row, dict) for row in rows)):
        raise ValueError("its examples are not rows")
    return ExampleOptions(rows, typed(content, "answer", str), shots, typed(content, "nearest", bool))
