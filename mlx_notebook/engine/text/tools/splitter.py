"""Splitting a model's tool calls from its answer while it streams."""

import functools
import json
import uuid
from collections.abc import Sequence
from dataclasses import replace

import regex

from mlx_notebook.engine.text.tools.syntax import CallSyntax, as_json
from mlx_notebook.protocol.messages import ToolCall
from mlx_notebook.protocol.tools import ToolSpec, call_id

_NOTHING = regex.compile("(?!)")
_DOT = f"_{uuid.uuid4().hex}_"
UNREADABLE = "unreadable_call"  # the name of a call that is not in its model's syntax


class CallSplitter:
    """Passes an answer on up to its first call. All that follows belongs to the calls."""

    def __init__(self, syntax: CallSyntax, marker_tokens: frozenset[str], only_at_start: bool) -> None:
        """`marker_tokens` are the markers that are tokens of their own, and those are kept out of an answer.

        With `only_at_start`, an opening within an answer is part of that answer, as it may be in a JSON string.
        """
        self.markers = syntax.markers
        self.call_text: str | None = None  # from the first call's opening on
        self.expects_call = False  # whether the model can write nothing else
        self.has_ended = False  # whether the model has gone on to something else after its calls
        self._syntax = syntax
        self._held = ""
        # Text takes several tokens, and the last may run on into the call. So a call begins just before the ">".
        self._opening = syntax.opening if syntax.opening in marker_tokens else syntax.opening.removesuffix(">")
        opening = regex.escape(self._opening)
        stray = (*syntax.stray, *sorted(marker_tokens - {syntax.opening}))
        self._pattern = _compile("|".join(filter(None, (opening, syntax.bare_opening))), stray)
        self._later_pattern = _NOTHING if only_at_start else _compile(opening, stray)

    def feed(self, text: str) -> str:
        """Take more of the answer, and return what can be shown. What may yet become a call is held back."""
        if self.call_text is not None:
            self.call_text += text
            return ""
        self._held, shown = self._held + text, ""
        while self._held:
            found = self._pattern.search(self._held, partial=True)
            if not found or found.start():
                # Something else comes first, so whatever follows is not at the start of the answer.
                end = found.start() if found else len(self._held)
                shown, self._held, self._pattern = shown + self._held[:end], self._held[end:], self._later_pattern
            elif found.partial or any(self._may_grow_into(stray) for stray in self._syntax.stray):
                break
            elif found["call"]:
                self.call_text, self._held = self._held[found.start("call") :], ""
            else:
                self._held = self._held[found.end() :]
        return shown

    def would_open(self, text: str) -> bool:
        """Whether an answer that starts with this text has begun a call."""
        return any(found["call"] for found in self._pattern.finditer(text))

    def could_yet_open(self, text: str) -> bool:
        """Whether the text is white space and less than a call's opening."""
        return text.lstrip() != self._opening and self._opening.startswith(text.lstrip())

    def stop_looking(self) -> None:
        """Take all of the reply for its answer, whatever it resembles."""
        self._pattern = self._later_pattern = _NOTHING

    def end_at(self, length: int | None) -> None:
        """End the reply, with only this much of the calls' text."""
        self.call_text, self.has_ended = (self.call_text or "")[:length], True

    def flush(self) -> str:
        """The text that was still held back when the reply ended."""
        held, self._held = self._held, ""
        if self.expects_call and held.strip():
            self.call_text, held = held, ""
        return held

    def calls(self, tools: Sequence[ToolSpec], first_number: int) -> tuple[ToolCall, ...]:
        """The calls of a reply that has ended. Any that cannot be read become one call of `UNREADABLE`."""
        if self.call_text is None:
            return ()
        text = self.call_text.rstrip().removesuffix(self._syntax.step_end)
        try:
            found = self._parse(text, tools)
            "".join(name + arguments for name, arguments in found).encode()  # JSON can spell half a character.
        except Exception:
            # Parsers fail with errors of every kind.
            found = []
        found = found or [(UNREADABLE, json.dumps({"text": text}, ensure_ascii=False))]
        return tuple(ToolCall(call_id(number), *call) for number, call in enumerate(found, first_number))

    def _parse(self, text: str, tools: Sequence[ToolSpec]) -> list[tuple[str, str]]:
        """Each call's name and arguments. Some parsers end a name at a dot, so a plain word stands in for those."""
        for name in sorted((tool.name for tool in tools if "." in tool.name), key=len, reverse=True):
            text = text.replace(name, name.replace(".", _DOT))
        renamed = [replace(tool, name=tool.name.replace(".", _DOT)).to_json() for tool in tools]
        calls = [(call["name"].strip(), as_json({**call["arguments"]})) for call in self._syntax.parse(text, renamed)]
        return [(name.replace(_DOT, "."), arguments.replace(_DOT, ".")) for name, arguments in calls]

    def _may_grow_into(self, stray: str) -> bool:
        return stray != self._held and stray.startswith(self._held)


@functools.cache
def _compile(opening: str, stray: tuple[str, ...]) -> "regex.Pattern[str]":
    """A pattern for a call's opening, with the white space before it, or else for markup that is to be left out."""
    return regex.compile("|".join([rf"\s*(?P<call>{opening})", *map(regex.escape, stray)]))
