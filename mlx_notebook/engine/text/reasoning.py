"""Splitting a model's reasoning from its answer while it streams."""

from dataclasses import dataclass
from typing import Any, Literal

from mlx_notebook.protocol.stops import unfinished_marker


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    open: str
    close: str
    direct_header: str = ""  # what announces an answer that has no reasoning before it, if anything does
    header: str = ""  # what announces an answer that follows reasoning, if anything does

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.open, self.close, self.header, self.direct_header)))


GPT_OSS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    direct_header="<|channel|>final<|message|>",
    header="<|start|>assistant<|channel|>final<|message|>",
)
# mlx-lm's tokenizer knows neither gpt-oss's markers nor Mistral's. It knows <think> only where that is one token,
# and some models, such as Granite 3.3, write it as ordinary text.
UNKNOWN_TO_MLX_LM = (GPT_OSS, ReasoningFormat("[THINK]", "[/THINK]"), ReasoningFormat("<think>", "</think>"))


def detect_format(template: str, tokenizer: Any) -> ReasoningFormat | None:
    """How a model marks its reasoning, given its template's text and mlx-lm's wrapper of its tokenizer.

    A format that the template mentions wins over one that is only in the vocabulary.
    """
    # Structural markers wrap the answer as well. The splitter cannot remove those, so it leaves such replies whole.
    is_known = tokenizer.has_thinking and not tokenizer.structural_markers
    known = [ReasoningFormat(tokenizer.think_start, tokenizer.think_end)] if is_known else []
    in_template = [format for format in (*UNKNOWN_TO_MLX_LM, *known) if format.open in template]
    in_vocabulary = [format for format in UNKNOWN_TO_MLX_LM if format.open in tokenizer.get_added_vocab()]
    return next(iter(in_template or in_vocabulary or known), None)


class ReasoningSplitter:
    """Reasoning counts only at the start of a reply: a later marker is part of the answer."""

    def __init__(self, format: ReasoningFormat | None, prompt_end: str) -> None:
        self._format = format or ReasoningFormat("", "")
        self._held = ""
        self._has_thought = False
        self.spacing = ["", "", ""]  # the white space before the reasoning, after it, and before the answer
        # "closed" means that the reasoning has ended and the answer has yet to begin.
        self.state: Literal["undecided", "thinking", "closed", "answer"] = "undecided"
        end = prompt_end.rstrip()
        if format is None or end.endswith(format.close):
            self.state = "answer"
        elif end.endswith(format.open):
            self.state = "thinking"
            self.spacing[0] = prompt_end[len(end) :]

    def feed(self, text: str) -> tuple[str, str]:
        """Take more text, and return the new reasoning and the new answer. Part of a marker is held back."""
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
        """The reasoning and the answer that were still held back when the reply ended."""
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
