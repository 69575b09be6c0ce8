"""How far a recorded reply is from the one that the model would give now."""

import math

import numpy as np

from mlx_notebook.engine.decoding.sampling import Sampler, cutoff
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.text.vocabulary import Vocabulary
from mlx_notebook.protocol.errors import RecordingError
from mlx_notebook.protocol.request import Expected, Options
from mlx_notebook.protocol.scores import likeliest

CONTEXT_TOKENS = 12


def margin(sampler: Sampler, logits: np.ndarray, position: int, id: int) -> float:
    """About how far the logits must move for `id` to be drawn.

    The token must pass the filters (top-k, top-p and min-p), and each rival must either fall behind it or fail them.
    """
    if not 0 <= id < logits.size or not math.isfinite(logits[id]):
        return math.inf
    scores = logits + sampler.noise(position, logits.size) if sampler.options.temp else logits
    leads = scores - scores[id]
    if not sampler.filters:
        return float(leads.max())
    depth = _depth_in_filters(logits.astype(np.float64), sampler.options)
    return max(float(np.minimum(leads, depth).max()), float(-depth[id]), 0.0)


def _depth_in_filters(logits: np.ndarray, options: Options) -> np.ndarray:
    """For each token, the least change of its logit that takes it across a filter's edge. It is negative outside."""
    depth = np.full(logits.size, np.inf)
    with np.errstate(all="ignore"):
        if options.min_p:
            depth = logits - logits.max() - math.log(options.min_p)
        if options.top_k:
            depth = np.minimum(depth, _gap_to_edge(logits, Options(top_k=options.top_k)))
        if options.top_p < 1:
            # A token also crosses this edge when the probability of the tokens above it passes top_p, however far
            # its logit is from its neighbour's. `odds` is the change that does that.
            order = np.argsort(-logits)
            weights = np.exp(logits[order] - logits.max())
            below = np.cumsum(weights[::-1])[::-1]
            odds = np.empty(logits.size)
            odds[order] = np.log(below / np.maximum(below[0] - below, 0) * options.top_p / (1 - options.top_p))
            gap = _gap_to_edge(logits, Options(top_p=options.top_p))
            depth = np.minimum(depth, np.where(np.abs(odds) < np.abs(gap), odds, gap))
    return np.where(np.isfinite(logits), depth, -np.inf)


def _gap_to_edge(logits: np.ndarray, options: Options) -> np.ndarray:
    last_inside = cutoff(logits, options)
    first_outside = logits.max(where=logits < last_inside, initial=-np.inf)
    return np.where(logits >= last_inside, logits - first_outside, logits - last_inside)


def check_prompt(vocabulary: Vocabulary, recorded: tuple[int, ...], prompt: list[int]) -> None:
    """Raise RecordingError, quoting where they part, unless the prompt is the recorded one."""
    if list(recorded) != prompt:
        at = common_prefix(list(recorded), prompt)
        around = slice(max(at - CONTEXT_TOKENS, 0), at + CONTEXT_TOKENS)
        raise RecordingError(
            f"The chat template or tokenizer has changed: from token {at + 1} the prompt was "
            f"{vocabulary.text(recorded[around])!r} and is now {vocabulary.text(prompt[around])!r}."
        )


def check_scores(texts: tuple[str, ...], scores: list[float], expected: Expected) -> float:
    """The margin of an `--among` reply. Raises RecordingError if it is past the tolerance.

    It is the most that any score has moved, or the lead of the likeliest text over the recorded one if that is more.
    """
    recorded, tolerance = expected.scores, expected.tolerance
    # A text that is ruled out scores -inf on both sides, and the difference of those is not a number.
    moves = [0.0 if now == then else abs(now - then) for now, then in zip(scores, recorded, strict=True)]
    if (move := max(moves)) > tolerance:
        at = moves.index(move)
        raise RecordingError(
            f"The score of {texts[at]!r:.80} drifts: the recording has {recorded[at]:.2f} and the model now gives "
            f"{scores[at]:.2f}, a margin of {move:.2f} (tolerance {tolerance:g})."
        )
    chosen, preferred = likeliest(recorded), likeliest(scores)
    if (lead := scores[preferred] - scores[chosen]) > tolerance:
        raise RecordingError(
            f"The reply drifts: the recording has {texts[chosen]!r:.80} and the model now prefers "
            f"{texts[preferred]!r:.80}, by a margin of {lead:.2f} (tolerance {tolerance:g})."
        )
    return max(move, lead)


def drift_error(
    vocabulary: Vocabulary, before: list[int], recorded: int, preferred: int, gap: float, tolerance: float
) -> RecordingError:
    place = f"after {vocabulary.text(before[-CONTEXT_TOKENS:])!r}" if before else "at the start"
    return RecordingError(
        f"The reply drifts at token {len(before) + 1}, {place}: the recording has "
        f"{vocabulary.label(recorded)!r} and the model now prefers {vocabulary.label(preferred)!r}, "
        f"by a margin of {gap:.2f} (tolerance {tolerance:g})."
    )
