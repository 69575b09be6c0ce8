"""Letting drafts go on only while the clock says that they pay.

A draft's pass has a shape of its own, and on some devices it costs many plain passes however right its guesses are.
"""

import statistics
from collections import deque

# Credit is counted in plain passes: a draft earns one for each token that it gives, and spends the time that it took.
MAX_CREDIT = 32.0
# One draft cannot spend more than this, so a single stall, or a kernel that is compiled once, does not stop drafts.
MAX_LOSS = 16.0
# Each plain pass earns this much, so drafts that have stopped are tried again, at about this share of the time.
PLAIN_PASS_EARNS = 0.02
TIMED_PASSES = 5


class DraftCredit:
    """One model's account of the time that its drafts have saved and lost."""

    def __init__(self) -> None:
        self._credit = MAX_CREDIT
        self._plain_seconds: deque[float] = deque(maxlen=TIMED_PASSES)

    @property
    def allows_a_draft(self) -> bool:
        return self._credit > 0

    def count_plain_pass(self, seconds: float) -> None:
        """Take the time of a pass that gave one token to a row that was alone."""
        self._plain_seconds.append(seconds)
        self._earn(PLAIN_PASS_EARNS)

    def count_draft(self, seconds: float, tokens: int) -> None:
        if self._plain_seconds and (plain := statistics.median(self._plain_seconds)):
            self._earn(max(tokens - seconds / plain, -MAX_LOSS))

    def _earn(self, passes: float) -> None:
        self._credit = min(self._credit + passes, MAX_CREDIT)
