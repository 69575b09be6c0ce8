"""Comparing token sequences."""

from collections.abc import Sequence


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    size = min(len(a), len(b))
    if a[:size] == b[:size]:  # the usual case, at C speed
        return size
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), size)
