"""A few numbers for each row of a sweep. Its statistics are made from these, so they load no reply."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Indexes = np.ndarray[Any, np.dtype[np.intp]]
# Kept runs hold each result as its place here. Rows are listed by their rank, so that failures come first.
RANKS = {"": 4, "error": 0, "fail": 0, "cut short": 1, "pass": 2, "done": 2, "not run": 3, "stopped": 3}
RESULTS = list(RANKS)
NOT_RUN, STOPPED = RESULTS.index("not run"), RESULTS.index("stopped")
RANK_OF_RESULT = np.array(list(RANKS.values()), np.uint8)


class Entry(NamedTuple):
    variant: int  # its place among the sweep's variants
    slot: int
    content: int  # a hash of its input, which is never 0
    reply: int  # a hash of its reply's text
    result: int  # 0 until it has ended
    passed: bool
    scores: Sequence[float | None]
    confidence: float  # 0 unless it has an answer from `among`


def hash_of(value: object) -> int:
    """Of its `repr`. It is the same in every process, and is never 0."""
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()) | 1


class Ledger:
    """An array for each field of `Entry`. One thread writes at a time, and any may read."""

    def __init__(self, size: int, score_names: Sequence[str]) -> None:
        self.variant, self.slot = np.zeros(size, np.uint16), np.zeros(size, np.uint32)
        self.content, self.reply = np.zeros(size, np.uint64), np.zeros(size, np.uint32)
        self.result, self.passed = np.zeros(size, np.uint8), np.zeros(size, bool)
        self.confidence = np.zeros(size)
        self.scores = {name: np.full(size, np.nan) for name in score_names}
        self.counts = dict.fromkeys(RESULTS[1:], 0)
        self.ended = 0

    def add(self, index: int, entry: Entry) -> None:
        self.variant[index], self.slot[index], self.content[index], self.reply[index] = entry[:4]
        for values, score in zip(self.scores.values(), entry.scores, strict=True):
            values[index] = np.nan if score is None else score
        self.confidence[index] = entry.confidence
        self.passed[index], self.result[index] = entry.passed, entry.result
        self.counts[RESULTS[entry.result]] += 1
        self.ended += 1

    def add_many(self, indexes: Indexes, result: int) -> None:
        """Give this result to rows that were never made."""
        self.result[indexes] = result
        self.counts[RESULTS[result]] += len(indexes)
        self.ended += len(indexes)

    @property
    def ran(self) -> Any:
        """For each row, whether it counts towards pass rates and scores."""
        return (self.result != 0) & (self.result < NOT_RUN)

    @property
    def ran_count(self) -> int:
        return self.ended - self.counts["not run"] - self.counts["stopped"]


def occurrences(keys: Any) -> Indexes:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    counts = np.empty(len(keys), np.intp)
    counts[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return counts
