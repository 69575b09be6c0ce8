"""What must be known of the way in which a family of models writes a tool call."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlx_notebook.engine.text.tools.lark import Lark, any_of
from mlx_notebook.protocol.schema_tree import Schema

MAX_CALLS = 16  # in one step; a small model may otherwise repeat a call for ever
GAP = r"/[ \n]{1,4}/?"  # This is the white space that may stand around a call, in Lark.
Call = dict[str, Any]  # has a "name" and "arguments"
Tools = list[dict[str, Any]]  # in OpenAI's shape
Parser = Callable[[str, Tools], Call | list[Call]]  # one of mlx-lm's


class CallSyntax:
    """Calls between two markers, which mlx-lm's parser reads. A subclass that knows what lies between has a grammar."""

    opening = closing = ""
    inner_markers: tuple[str, ...] = ()  # the other texts in a call that may be control tokens
    step_end = ""  # the token with which the model hands over to the tools, if it is not the usual end of a turn
    after_reasoning = ""  # what announces a call that follows reasoning
    bare_opening = ""  # a pattern for an opening with no marker, which counts only at the start of an answer
    stray: tuple[str, ...] = ()  # markup that may come before a call, and is no part of the answer

    def __init__(self, parser: Parser | None = None) -> None:
        self._parser = parser

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opening, self.closing, self.step_end, *self.inner_markers)))

    def grammar(self, lark: Lark, schemas: Mapping[str, Schema]) -> str | None:
        """All the calls of a step, given the schema of each tool's arguments. It is None if that is not known."""
        bodies = [self.body(lark, name, schema) for name, schema in schemas.items()]
        if not all(bodies):
            return None
        call = lark.rule(f"{lark.text(self.opening)} {any_of(bodies)} {lark.text(self.closing)}")
        return f"{call} ({GAP} {call}){{0,{MAX_CALLS - 1}}} {GAP}"

    def body(self, lark: Lark, name: str, schema: Schema) -> str:
        """What lies between the markers in a call of one tool."""
        return ""

    def parse(self, text: str, tools: Tools) -> list[Call]:
        """Read a step's calls, from the first one's opening on. It raises an error of any kind if it cannot."""
        text = text.removeprefix(self.opening)
        bodies = [text]
        if self.closing:
            within = text.rpartition(self.closing)[0] or text
            bodies = re.split(rf"{re.escape(self.closing)}\s*{re.escape(self.opening)}", within)
        found = [self.parse_body(body, tools) for body in bodies]
        return [call for each in found for call in (each if isinstance(each, list) else [each])]

    def parse_body(self, body: str, tools: Tools) -> Call | list[Call]:
        return self._parser(body, tools) if self._parser else json.loads(body)

    def write(self, calls: Sequence[Call], marker: Callable[[str], str]) -> str:
        """The calls as the model writes them, for a template that does not. `marker` spells each marker."""
        raise NotImplementedError


class BetweenMarkers(CallSyntax):
    """A syntax of which only mlx-lm knows more than the markers."""

    def __init__(self, parser: Parser, opening: str, closing: str) -> None:
        super().__init__(parser)
        self.opening, self.closing = opening, closing


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
