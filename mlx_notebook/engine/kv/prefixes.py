"""Comparing token sequences."""

from collections.abc import Sequence


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """The number of leading items that the two sequences share."""
    size = min(len(a), len(b))
    # Usually one is a prefix of the other, and comparing slices is far faster than a loop.
    if a[:size] == b[:size]:
        return size
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), size)
