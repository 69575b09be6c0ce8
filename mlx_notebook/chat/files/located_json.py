"""JSON and JSON Lines, read so that an error about any value can name its line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import json_source_map

from mlx_notebook.protocol.errors import ChatError

_NOT_SPACE = re.compile(r"\S")
# Finding a line is slow, so within a longer value an error gives a JSON Pointer.
_MAX_MAPPED_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Located:
    """A JSON value, with its whereabouts."""

    value: Any
    path: object
    first_line: int  # of the top-level value that it is in
    text: str  # of that top-level value
    pointer: str = ""  # its JSON Pointer from there

    def get(self, key: str) -> Any:
        """The value under a key, or None if there is none or this is no object."""
        return self.value.get(key) if isinstance(self.value, dict) else None

    def child(self, key: str | int) -> "Located":
        return replace(self, value=self.value[key], pointer=f"{self.pointer}/{key}")

    def items(self) -> list["Located"]:
        return [self.child(index) for index in range(len(self.value))]

    @contextmanager
    def errors_with_location(self) -> Iterator[None]:
        """Put its file and line before any ChatError."""
        try:
            yield
        except ChatError as error:
            raise ChatError(f"{self.path}, {self._place()}: {error}") from None

    def _place(self) -> str:
        if not self.pointer or "\n" not in self.text:
            return f"line {self.first_line}"
        if len(self.text) > _MAX_MAPPED_CHARACTERS:
            return f"at {self.pointer} from line {self.first_line}"
        return f"line {self.first_line + json_source_map.calculate(self.text)[self.pointer].value_start.line}"


def parse(text: str, path: object) -> Iterator[Located]:
    """Each top-level value: one in JSON, and many in JSON Lines. Raises ChatError where the text is neither."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while found := _NOT_SPACE.search(text, end):
        start = found.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, the parser notices that a line was cut short only when the next one begins.
            is_json_lines = text[start] == "{" and text.startswith("\n{", error.pos - 1)
            line = line if is_json_lines else error.lineno
            problem = re.sub(r"( starting)? at$", "", error.msg)
            raise ChatError(f"{path}, line {line}: not valid JSON ({problem}). Repair that line.") from None
        except ValueError:
            raise ChatError(f"{path}, line {line}: it has a number too long to read. Check the name.") from None
        yield Located(value, path, line, text[start:end])
        line += text.count("\n", start, end)
