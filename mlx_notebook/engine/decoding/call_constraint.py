"""Holding a step's tool calls to their grammar, while its answer stays free or keeps a constraint of its own."""

import numpy as np

from mlx_notebook.engine.decoding.constraints import Constraint
from mlx_notebook.engine.decoding.logits import Logits
from mlx_notebook.engine.text.reasoning import ReasoningSplitter
from mlx_notebook.engine.text.tools.grammar import CallGrammar
from mlx_notebook.engine.text.tools.splitter import CallSplitter


class CallConstraint:
    def __init__(
        self, grammar: CallGrammar, splitter: CallSplitter, answer: Constraint | None, calls: Constraint | None
    ) -> None:
        """The reply must fit `answer` or `calls`. If it is given neither, it is free until a call begins."""
        self._grammar, self._splitter = grammar, splitter
        self._answer, self._calls = answer, calls  # Each becomes None once the reply has left it.
        self._masks: dict[Constraint | None, np.ndarray] = {}  # what each of those last allowed
        self._awaits_call = not (answer or calls)
        self._whole_length: int | None = None  # of the calls' text, when it last ended in a whole call

    def allowed(self, logits: Logits, recorded: int | None = None, tolerance: float = 0.0) -> np.ndarray | None:
        """Which tokens may come next, or None if any may. A `recorded` token that is being verified wins near ties."""
        self._masks = {each: each.allowed(logits.size) for each in (self._answer, self._calls) if each}
        if self._answer and self._calls and (self._masks[self._answer] != self._masks[self._calls]).any():
            # With its own words ruled out, a model often ranks a call above every answer, and would call for ever. So
            # a call is open to it only where it would make one if it were free.
            scores, calls = np.asarray(logits), self._masks[self._calls]
            lead = scores.max(where=calls, initial=-np.inf) - scores.max(where=~calls, initial=-np.inf)
            if lead < (0 if recorded is None else -tolerance if calls[recorded] else tolerance):
                calls[:] = False
        return np.logical_or.reduce([*self._masks.values()]) if self._masks and not self._is_between_calls else None

    def advance(self, id: int, reasoning: ReasoningSplitter) -> None:
        """Move past a token. `reasoning` and the splitter must have been fed its text already."""
        calls_before, text = self._calls, self._splitter.call_text
        self._answer, self._calls = (self._after(each, id, reasoning) for each in (self._answer, self._calls))
        if calls_before and not self._calls:
            if self._answer:
                self._splitter.stop_looking()
            else:
                self._splitter.end_at(self._whole_length)
        if self._awaits_call and text is not None:
            self._awaits_call = False
            self._calls = Constraint(matcher) if (matcher := self._grammar.matcher_after(text)) else None
        if text and self._calls and self._calls.is_whole and self._grammar.knows_arguments:
            self._whole_length = len(text)

    def _after(self, constraint: Constraint | None, id: int, reasoning: ReasoningSplitter) -> Constraint | None:
        if not (constraint and self._masks[constraint][id]):
            return None
        constraint.advance(id, reasoning)
        return constraint

    @property
    def _is_between_calls(self) -> bool:
        """Whether a call is whole, and no other has begun.

        The model is then left free, and anything but a call ends the step. If it were held to the grammar, a model
        that wanted to go on in words would be pushed into a call that it never meant.
        """
        if self._whole_length is None or self._splitter.call_text is None:
            return False
        return self._splitter.could_yet_open(self._splitter.call_text[self._whole_length :])
