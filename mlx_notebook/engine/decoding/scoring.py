"""Scoring each text of `--among` whole, as the reply to one prompt."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.decoding.log_probabilities import DECIMALS, Choice, DeviceChoices, check_finite, host_choice
from mlx_notebook.engine.decoding.logits import Logits, log_sum_exp, to_host
from mlx_notebook.engine.text.candidates import Candidate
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
        self.answer: tuple[Candidate, list[Choice]] | None = None  # the likeliest text so far, and its tokens
        # A recorded answer stands if the scores verify, even where a near tie now falls the other way.
        self._deciding_scores = request.expected.scores if request.expected else self.scores

    def take(self, logits: Sequence[Logits]) -> None:
        """Score the first waiting texts, given for each the logits before each of its tokens."""
        taken = [(self.waiting.popleft(), each) for each in logits]
        for (candidate, _), total in zip(taken, _log_probabilities(taken), strict=True):
            check_finite(total)
            self.scores[candidate.index] = round(total, DECIMALS)
            self.tokens_left -= len(candidate.ids)
        best = likeliest(self._deciding_scores)
        for candidate, each in taken:
            if candidate.index == best:
                self.answer = candidate, _choices(each, candidate.ids)


def _log_probabilities(texts: list[tuple[Candidate, Any]]) -> list[float]:
    """Each whole text's log probability. The device is waited for once."""
    if isinstance(texts[0][1], np.ndarray):
        return [
            sum(float(vector[id]) - log_sum_exp(vector) for id, vector in zip(text.ids, logits, strict=True))
            for text, logits in texts
        ]
    totals = [
        (mx.take_along_axis(logits, mx.array(text.ids)[:, None], axis=1)[:, 0] - mx.logsumexp(logits, axis=1)).sum()
        for text, logits in texts
    ]
    return to_host(mx.stack(totals)).tolist()


def _choices(logits: Logits, ids: list[int]) -> list[Choice]:
    if isinstance(logits, np.ndarray):
        return [host_choice(vector, id) for vector, id in zip(logits, ids, strict=True)]
    return DeviceChoices(logits, mx.array(ids)).read()
