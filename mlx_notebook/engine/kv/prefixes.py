"""Comparing token sequences."""

import operator
from collections.abc import Sequence
from itertools import compress, count


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """The number of leading items that the two sequences share."""
    size = min(len(a), len(b))
    # Usually one is a prefix of the other, and comparing slices is far faster than a loop.
    if a[:size] == b[:size]:
        return size
    return next(compress(count(), map(operator.ne, a, b)), size)
