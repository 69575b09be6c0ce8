"""The scores of `--among`: one log probability for each text, in the order of the texts.

A text that `--prefill` rules out has the score -inf. At least one score is finite.
"""

import math
from collections.abc import Sequence

Scores = tuple[float, ...]


def likeliest(scores: Sequence[float]) -> int:
    """The index of the highest score. Of equal ones, the first wins."""
    return max(range(len(scores)), key=scores.__getitem__)


def softmax(scores: Sequence[float]) -> list[float]:
    """Each text's share of the probability that the texts have between them."""
    top = max(scores)
    weights = [math.exp(score - top) for score in scores]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
