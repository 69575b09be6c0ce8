"""Holding a reply to a grammar, one token at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import llguidance
import numpy as np

from mlx_notebook.engine.text.reasoning import ReasoningSplitter
from mlx_notebook.protocol.errors import ChatError, one_line


class Announcements(NamedTuple):
    """The tokens of each marker that may come before the text that a grammar describes."""

    reasoning: Sequence[int] = ()
    without_reasoning: Sequence[int] = ()
    after_reasoning: Sequence[int] = ()


class Constraint:
    """One reply's place in its grammar. The grammar applies only to the answer, so any reasoning is free."""

    def __init__(
        self, matcher: llguidance.LLMatcher, end_ids: Sequence[int] = (), markers: Announcements | None = None
    ) -> None:
        """`end_ids` and `markers` are needed only where reasoning may come before the constrained text."""
        self._matcher = matcher
        self._end_ids = end_ids
        self._open, self._direct_header, self._header = map(list, markers or Announcements())
        self._thinking = False
        self._markers: list[list[int]] = []  # the remaining tokens of each reasoning marker that may come next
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

    @property
    def is_whole(self) -> bool:
        """Whether the text so far is one that the grammar allows."""
        return self._matcher.is_accepting()

    def allowed(self, size: int) -> np.ndarray:
        """Which of the model's `size` tokens may come next."""
        mask = np.full(size, self._thinking)
        if self._thinking:
            mask[[id for id in self._end_ids if id < size]] = False
        elif self._may_answer:
            packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            bits = np.unpackbits(packed, bitorder="little")
            mask[: len(bits)] = bits[:size]
            if bits[size:].any() and not mask.any():
                # Where the text is forced, llguidance offers only the tokenizer's own spelling of it. A model with
                # fewer tokens than its tokenizer may lack that one, and has to spell the text with others.
                mask[:] = [self._matcher.validate_tokens([id]) for id in range(size)]
        mask[[marker[0] for marker in self._markers if marker[0] < size]] = True
        if self._matcher.is_error() or not mask.any():
            cause = one_line(ValueError(self._matcher.get_error() or "no token fits"))
            raise ChatError(f"The constraint cannot go on ({cause}). Simplify it.")
        return mask

    def advance(self, id: int, reasoning: ReasoningSplitter) -> None:
        """Move past a token. `reasoning` must have been fed its text already."""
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
        """Require this header before the answer, if the format has one."""
        self._markers = [header] if header else []
        self._may_answer = not header
