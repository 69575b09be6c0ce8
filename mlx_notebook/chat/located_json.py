"""JSON or JSON Lines, with each object knowing its line, so that errors can name it."""

import bisect
import json
import json.decoder
import json.scanner
import re
from typing import Any

_SPACE = re.compile(r"\s*")


class Located(dict[str, Any]):
    line = 1


def parse_values(text: str) -> list[Any]:
    """Every value in the text: one for JSON, many for JSON Lines. Raises JSONDecodeError."""
    line_ends = [match.start() for match in re.finditer("\n", text)]

    def parse_object(text_and_start: tuple[str, int], *args: Any) -> tuple[Located, int]:
        pairs, end = json.decoder.JSONObject(text_and_start, *args)  # type: ignore[attr-defined]
        located = Located(pairs)
        located.line = bisect.bisect_left(line_ends, text_and_start[1]) + 1
        return located, end

    decoder: Any = json.JSONDecoder()
    decoder.parse_object = parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    values: list[Any] = []
    at = 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            value, at = decoder.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            # In JSON Lines, a line that is cut short is noticed only on the next.
            line_end = text.find("\n", space.end())
            starts_anew = text[error.pos : error.pos + 1] == "{" and text[error.pos - 1 : error.pos] == "\n"
            if text[space.end()] == "{" and 0 <= line_end < error.pos and (values or starts_anew):
                raise json.JSONDecodeError(error.msg, text, line_end) from None
            raise
        values.append(value)
    return values
