"""`{% include "notes.md" %}`, which puts a file's text in a prompt. The file is never read as a template."""

import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser

from mlx_notebook.chat.templating.values import as_data
from mlx_notebook.chat.values.confinement import Included, confinement
from mlx_notebook.chat.values.held_files import path_of, read_once
from mlx_notebook.chat.values.lookups import note_file
from mlx_notebook.chat.values.pictures import holds_picture
from mlx_notebook.filesystem.files import decode_text
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import MAX_PROMPT_CHARACTERS

# Jinja handles `include` before it asks any extension, so the tag is given a name that nobody can type.
_TAG = "include text"
MAX_BYTES = 4 * MAX_PROMPT_CHARACTERS  # No character takes more than four bytes.
MAX_NOTED_FILES = 64
# A sweep notes here what its rows include, so that it can be frozen with the texts that it was run with.
included_so_far: ContextVar[Included | None] = ContextVar("included_so_far", default=None)


class IncludeAsText(Extension):
    tags = {_TAG}  # noqa: RUF012

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        opens_tag = False
        for token in stream:
            yield token._replace(value=_TAG) if opens_tag and token.test("name:include") else token
            opens_tag = token.test("block_begin")

    def parse(self, parser: Parser) -> nodes.Output:
        stream = parser.stream
        line = next(stream).lineno
        name = parser.parse_expression()
        is_optional = bool(stream.skip_if("name:ignore") and stream.expect("name:missing"))
        # `trim_blocks` takes the line break after a tag into the tag.
        ends_line = stream.current.value == "%}\n"
        call = self.call_method("_text", [name, nodes.Const(is_optional), nodes.Const(ends_line)])
        return nodes.Output([call], lineno=line)

    def _text(self, name: Any, is_optional: bool, ends_line: bool) -> str:
        text = _read(name, is_optional)
        # Without this, a file that lacks a last line break would run into the first word of the prompt's next line.
        return f"{text}\n" if ends_line and not text.endswith("\n") else text


def included_names(tree: nodes.Template) -> list[nodes.Expr]:
    """The expression that names the file, for each `include` in a parsed template."""
    return [call.args[0] for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.ExtensionAttribute)]


def _read(name: Any, is_optional: bool) -> str:
    if isinstance(name, jinja2.Undefined):
        str(name)  # This raises, and names what is undefined.
    if not (isinstance(name, str | os.PathLike) and os.fspath(name)):
        raise ChatError(f"include takes the name of one file, and got {name!r:.40}. Give it as text or as a Path.")
    name = os.fspath(name)
    if confined := confinement.get():
        if not (name in confined.included or is_optional):
            held = ", ".join(confined.included) or "none"
            raise ChatError(f"A Prompt reads no file, and does not hold {name!r:.200}. It holds {held}.")
        content = confined.included.get(name, "")
    else:
        note_file(name)
        content = read_once(("include", name, is_optional), lambda: _content(name, is_optional), len)
    if (noted := included_so_far.get()) is not None and len(noted) <= MAX_NOTED_FILES:
        noted.setdefault(name, content)
    return content if isinstance(content, str) else str(as_data(content))


def _content(name: str | os.PathLike[str], is_optional: bool) -> str | bytes:
    """The file's text, or its bytes if it is an image."""
    path = path_of(os.fspath(name))
    try:
        if not path.exists():
            if "{{" in str(name):
                raise ChatError(f"Cannot include {name}: a name is not a template. Write {{% include variable %}}.")
            if is_optional:
                return ""
            raise ChatError(f"Cannot include {name}: there is no such file. Names start from the working directory.")
        if not path.is_file():
            raise ChatError(f"Cannot include {name}: it is a folder or a device. Name a text file.")
        if path.stat().st_size > MAX_BYTES:
            raise _too_long(name)
        data = path.read_bytes()
    except OSError as error:
        raise ChatError(f"Cannot include {name}: {error.strerror}. Check the file.") from None
    if holds_picture(data):
        return data
    text = decode_text(data, Path(name), ChatError)
    if "\0" in text or text.startswith("%PDF-"):
        raise ChatError(f"Cannot include {name}: it is not a text file. Extract its text, and save that as UTF-8.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise _too_long(name)
    return text


def _too_long(name: object) -> ChatError:
    return ChatError(
        f"Cannot include {name}: a prompt's limit is {MAX_PROMPT_CHARACTERS:,} characters. Use a part of the file."
    )
