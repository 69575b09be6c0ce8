"""Splitting a model's reasoning from its answer while it streams."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from mlx_notebook.engine.text.stops import unfinished_marker


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    # For formats that also announce the answer: its header with no reasoning before it, and with.
    direct_header: str = ""
    header: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.open, self.close, self.header, self.direct_header)))


FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        direct_header="<|channel|>final<|message|>",
        header="<|start|>assistant<|channel|>final<|message|>",
    ),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("<longcat_think>", "</longcat_think>"),
    ReasoningFormat("<|think:start|>", "<|think:end|>"),
)


def detect_format(template: str, vocabulary: Container[str]) -> ReasoningFormat | None:
    in_template = (format for format in FORMATS if format.open in template)
    in_vocabulary = (format for format in FORMATS if format.open in vocabulary)
    return next(in_template, None) or next(in_vocabulary, None)


class ReasoningSplitter:
    """Reasoning counts only at the start of a reply: a later marker is part of the answer."""

    def __init__(self, format: ReasoningFormat | None, prompt_end: str) -> None:
        self._format = format or FORMATS[0]
        self._held = ""
        self._has_thought = False
        self.spacing = ["", "", ""]
        self.state: Literal["undecided", "thinking", "closed", "answer"] = "undecided"
        end = prompt_end.rstrip()
        if format is None or end.endswith(format.close):
            self.state = "answer"
        elif end.endswith(format.open):
            self.state = "thinking"
            self.spacing[0] = prompt_end[len(end) :]

    def feed(self, text: str) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        self._held += text
        if self.state == "undecided":
            self._decide()
        thinking = self._take_thinking() if self.state == "thinking" else ""
        if self.state == "closed":
            self._skip_to_answer()
        if self.state != "answer":
            return thinking, ""
        answer, self._held = self._held, ""
        return thinking, answer

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        if self.state == "thinking":
            return held.rstrip(), ""
        return "", held if self.state == "undecided" else ""

    def _decide(self) -> None:
        start = self._held.lstrip()
        opening, header = self._format.open, self._format.direct_header
        if start.startswith(opening):
            self.state, self._held = "thinking", start.removeprefix(opening)
        elif header and start.startswith(header):
            self.state, self._held = "answer", start.removeprefix(header)
        elif not (opening.startswith(start) or header.startswith(start)):
            self.state = "answer"

    def _take_thinking(self) -> str:
        if not self._has_thought:
            self._drop_space(into=0)
        thinking, closed, rest = self._held.partition(self._format.close)
        if closed:
            self.spacing[1] = thinking[len(thinking.rstrip()) :]
            self.state, self._held = "closed", rest
            return thinking.rstrip()
        thinking = thinking[: len(thinking) - unfinished_marker(thinking, [self._format.close])].rstrip()
        self._held = self._held[len(thinking) :]
        self._has_thought = self._has_thought or bool(thinking)
        return thinking

    def _skip_to_answer(self) -> None:
        self._drop_space(into=2)
        header = self._format.header
        if self._held and (self._held == header or not header.startswith(self._held)):
            self.state, self._held = "answer", self._held.removeprefix(header)

    def _drop_space(self, into: int) -> None:
        rest = self._held.lstrip()
        self.spacing[into] += self._held[: len(self._held) - len(rest)]
        self._held = rest
