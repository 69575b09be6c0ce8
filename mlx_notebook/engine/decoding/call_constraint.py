"""Holding a step's tool calls to their grammar, while its answer stays free or keeps a constraint of its own."""

import numpy as np

from mlx_notebook.engine.decoding.constraints import Constraint
from mlx_notebook.engine.text.reasoning import ReasoningSplitter
from mlx_notebook.engine.text.tools.grammar import CallGrammar
from mlx_notebook.engine.text.tools.splitter import CallSplitter


class CallConstraint:
    def __init__(self, grammar: CallGrammar, splitter: CallSplitter, ways: list[Constraint]) -> None:
        """The reply must follow one of `ways`. If there is none, it is free until a call begins."""
        self._grammar, self._splitter, self._ways = grammar, splitter, ways
        self._masks: list[np.ndarray] = []  # what each of the ways last allowed
        self._awaits_call = not ways
        self._whole_length: int | None = None  # of the calls' text, when it last ended in a whole call

    def allowed(self, size: int) -> np.ndarray | None:
        """Which of the model's `size` tokens may come next, or None if any may."""
        self._masks = [way.allowed(size) for way in self._ways]
        return np.logical_or.reduce(self._masks) if self._masks and not self._is_between_calls else None

    def advance(self, id: int, reasoning: ReasoningSplitter) -> None:
        """Move past a token. `reasoning` and the splitter must have been fed its text already."""
        had_ways = bool(self._ways)
        self._ways = [way for way, mask in zip(self._ways, self._masks, strict=True) if mask[id]]
        for way in self._ways:
            way.advance(id, reasoning)
        if (text := self._splitter.call_text) is None:
            return
        if self._awaits_call:
            self._awaits_call = False
            self._ways = [Constraint(matcher)] if (matcher := self._grammar.matcher_after(text)) else []
        elif had_ways and not self._ways:
            self._splitter.end_at(self._whole_length)
        if self._grammar.knows_arguments and any(way.is_whole for way in self._ways):
            self._whole_length = len(text)

    @property
    def _is_between_calls(self) -> bool:
        """Whether a call is whole, and no other has begun.

        The model is then left free, and anything but a call ends the step. If it were held to the grammar, a model
        that wanted to go on in words would be pushed into a call that it never meant.
        """
        if self._whole_length is None or self._splitter.call_text is None:
            return False
        return self._splitter.could_yet_open(self._splitter.call_text[self._whole_length :])
