"""Saying which weights computed some keys and values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightsId:
    """Equal for two loaded models only if each can use the other's KV.

    It holds no name, path or object, so it means the same in another process.
    """

    content: str  # the Hub commit, the fingerprint of local files and the adapter, or both
    precision: str
    runner: str
