"""Holding a reply to a JSON Schema, a regular expression or a list of choices, with llguidance."""

import functools
import json
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from mlx_notebook.engine.text.chat_template import ChatTemplate
from mlx_notebook.engine.text.reasoning import ReasoningSplitter
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.request import Options

# With free white space, a small model can pad a reply for ever.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    """One model's compiled grammars."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, end_ids: frozenset[int]) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, eos_token=sorted(end_ids))
        self._template = template
        self._end_ids = sorted(end_ids)
        self.compile = functools.lru_cache(maxsize=64)(self._compile)

    def constraint(self, options: Options) -> "Constraint":
        matcher = self.compile(options.schema, options.regex, options.choice)
        return Constraint(matcher.deep_copy(), self._template, self._end_ids)

    def _compile(self, schema: str | None, regex: str | None, choice: tuple[str, ...]) -> llguidance.LLMatcher:
        flag = "--schema" if schema is not None else "--regex" if regex is not None else "--choice"
        try:
            if schema is not None:
                grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE)
            elif regex is not None:
                grammar = llguidance.LLMatcher.grammar_from_regex(regex)
            else:
                literals = " | ".join(json.dumps(text, ensure_ascii=False) for text in choice)
                grammar = llguidance.LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {literals}")
            matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise ChatError(f"{flag} cannot be enforced: {one_line(error)}. Correct or simplify it.") from None
        return matcher


class Constraint:
    """One reply's place in its grammar, which begins after any reasoning."""

    def __init__(self, matcher: llguidance.LLMatcher, template: ChatTemplate, end_ids: list[int]) -> None:
        self._matcher = matcher
        self._end_ids = end_ids
        format = template.reasoning
        markers = (format.open, format.direct_header, format.header) if format else ("", "", "")
        self._open, self._direct_header, self._header = (
            template.encode_marker(marker) if marker else [] for marker in markers
        )
        self._thinking = False
        self._markers: list[list[int]] = []  # what remains of the markers that may come next
        self._may_answer = True

    def begin(self, reasoning: ReasoningSplitter, answer_ids: list[int]) -> None:
        """Start from where the prompt and --prefill leave the reply."""
        self._thinking = reasoning.state == "thinking"
        if reasoning.state == "undecided":
            self._expect(self._direct_header)
            self._markers.append(self._open)
        elif reasoning.state == "closed":
            self._expect(self._header)
        if answer_ids and not self._matcher.consume_tokens(answer_ids):
            raise ChatError("--prefill is not a start that the constraint allows. Change one of the two.")

    def allowed(self, size: int) -> np.ndarray:
        """Which of the model's `size` tokens may come next."""
        mask = np.full(size, self._thinking)
        if self._thinking:
            mask[self._end_ids] = False
        elif self._may_answer:
            packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            bits = np.unpackbits(packed, bitorder="little")[:size]
            mask[: len(bits)] = bits
        mask[[marker[0] for marker in self._markers]] = True
        if self._matcher.is_error() or not mask.any():
            cause = one_line(ValueError(self._matcher.get_error() or "no token fits"))
            raise ChatError(f"The constraint cannot go on ({cause}). Simplify it.")
        return mask

    def advance(self, id: int, reasoning: ReasoningSplitter) -> None:
        """Take a token that `reasoning` has already seen."""
        if self._thinking:
            if reasoning.state != "thinking":
                self._thinking = False
                self._expect(self._header)
        elif id in self._end_ids or (self._may_answer and self._matcher.try_consume_tokens([id])):
            self._markers = []
        else:
            rests = [marker[1:] for marker in self._markers if marker[0] == id]
            self._markers = [rest for rest in rests if rest]
            self._thinking = reasoning.state == "thinking"
            self._may_answer = not self._markers

    def _expect(self, header: list[int]) -> None:
        self._markers = [header] if header else []
        self._may_answer = not header
