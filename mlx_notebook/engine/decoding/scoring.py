"""Scoring each text of `--among` whole, as the reply to one prompt."""

import math
from collections import deque

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.decoding.sampling import DECIMALS, INVALID_NUMBERS, to_numpy
from mlx_notebook.engine.text.candidates import Candidate
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import Request
from mlx_notebook.protocol.scores import likeliest


class Scoring:
    """One request's scores so far. It holds no MLX array, so any thread may free it."""

    def __init__(self, request: Request, candidates: list[Candidate]) -> None:
        self.scores = [-math.inf] * len(request.options.among)
        self.count = len(candidates)
        # The longest go first, so that the texts of one pass have similar lengths.
        self.waiting = deque(sorted(candidates, key=lambda candidate: -len(candidate.ids)))
        self.longest = len(self.waiting[0].ids)
        self.tokens_left = sum(len(candidate.ids) for candidate in candidates)
        # This is the answer so far, with the logits from which its tokens' alternatives will be reported.
        self.answer: tuple[Candidate, np.ndarray] | None = None
        # A recorded answer stands if the scores verify, even where a near tie now falls the other way.
        self._deciding_scores = request.expected.scores if request.expected else self.scores

    def take(self, logits: list[mx.array]) -> None:
        """Score the first waiting texts, given for each the logits before each of its tokens."""
        taken = [(self.waiting.popleft(), each.astype(mx.float32)) for each in logits]
        totals = to_numpy(mx.stack([_log_probability(each, candidate.ids) for candidate, each in taken]))
        if not np.isfinite(totals).all():
            raise ChatError(INVALID_NUMBERS)
        for (candidate, _), total in zip(taken, totals, strict=True):
            self.scores[candidate.index] = round(float(total), DECIMALS)
            self.tokens_left -= len(candidate.ids)
        best = likeliest(self._deciding_scores)
        for candidate, each in taken:
            if candidate.index == best:
                self.answer = candidate, to_numpy(each).copy()


def _log_probability(logits: mx.array, ids: list[int]) -> mx.array:
    chosen = mx.take_along_axis(logits, mx.array(ids)[:, None], axis=1)
    return (chosen - mx.logsumexp(logits, axis=1, keepdims=True)).sum()
