"""The log probability of a chosen token, and the likeliest tokens at its position."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_notebook.engine.decoding.logits import log_sum_exp
from mlx_notebook.protocol.errors import FaultError

ALTERNATIVES = 5
# Further decimals of a log probability would differ between runners, and would only lengthen recordings.
DECIMALS = 5
INVALID_NUMBERS = "The model produced invalid numbers (NaN or infinity). Check its weights."


@dataclass(frozen=True, slots=True)
class Choice:
    """A chosen token, with all that is needed of its logits to report it."""

    id: int
    logit: float
    total: float  # the log-sum-exp of all the logits
    likeliest_ids: list[int]
    likeliest_logits: list[float]

    def log_probabilities(self) -> tuple[float, list[tuple[int, float]]]:
        """The token's log probability, and the likeliest tokens with theirs, likeliest first."""
        check_finite(self.total)
        pairs = zip(self.likeliest_ids, self.likeliest_logits, strict=True)
        best = [(id, round(logit - self.total, DECIMALS)) for id, logit in pairs if logit > -math.inf]
        return round(self.logit - self.total, DECIMALS), sorted(best, key=lambda pair: (-pair[1], pair[0]))


def check_finite(number: float) -> None:
    if not math.isfinite(number):
        raise FaultError(INVALID_NUMBERS)


def host_choice(logits: np.ndarray, id: int) -> Choice:
    """The choice of token `id` from one vector of host logits."""
    # A few passes of argmax cost less than a partition. Of equal logits, they find the lowest id first.
    remaining, ids, values = logits.copy(), [], []
    for _ in range(ALTERNATIVES):
        ids.append(best := int(remaining.argmax()))
        values.append(remaining.item(best))
        remaining[best] = -math.inf
    return Choice(id, logits.item(id), log_sum_exp(logits), ids, values)


class DeviceChoices:
    """Choices that the device is making, for float32 logits shaped (choice, vocabulary) and one id for each."""

    def __init__(self, logits: mx.array, ids: mx.array) -> None:
        chosen = mx.take_along_axis(logits, ids[:, None], axis=1)[:, 0]
        self._fields = [ids, chosen, mx.logsumexp(logits, axis=1), *_likeliest(logits)]
        self._choices: list[Choice] = []
        mx.async_eval(self._fields)

    def read(self) -> list[Choice]:
        """Wait for the device, the first time. A pass that failed raises here."""
        if not self._choices:
            mx.eval(self._fields)
            columns: list[Any] = [field.tolist() for field in self._fields]
            self._choices = [Choice(*values) for values in zip(*columns, strict=True)]
        return self._choices


def _likeliest(logits: mx.array) -> tuple[mx.array, mx.array]:
    """The ids and the values of each vector's highest logits."""
    # On a GPU, MLX would partition the logits by sorting the whole vocabulary.
    remaining, vectors, ids, values = mx.array(logits), mx.arange(logits.shape[0]), [], []
    for _ in range(ALTERNATIVES):
        ids.append(best := remaining.argmax(axis=1))
        values.append(remaining[vectors, best])
        remaining[vectors, best] = -math.inf
    return mx.stack(ids, axis=1), mx.stack(values, axis=1)
