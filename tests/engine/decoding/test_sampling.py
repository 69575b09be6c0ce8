import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils
from support.by_hand import ByHand, ids

from mlx_notebook.engine.decoding.log_probabilities import host_choice
from mlx_notebook.engine.decoding.sampling import Sampler, cutoff, gumbel_noise
from mlx_notebook.engine.decoding.verification import margin
from mlx_notebook.protocol.request import Options

LOGITS = (np.random.default_rng(0).standard_normal(500) * 3).astype(np.float32)
FILTERS = [{"top_k": 7}, {"top_p": 0.8}, {"min_p": 0.05}, {"top_k": 20, "top_p": 0.95, "min_p": 0.01}]


def test_the_noise_never_changes():
    """Recordings can be verified only with the noise that made them."""
    np.testing.assert_allclose(gumbel_noise(7, 2, 5, 4), [0.23913, -0.27425, 3.30255, 0.1764], atol=1e-5)


def test_draws_follow_the_tempered_distribution():
    sampler, logits = Sampler(Options(temp=2.0), turn=1), mx.array([0.0, 2.0, 4.0])
    counts = np.bincount([sampler.choose(logits, position).item() for position in range(3000)])
    np.testing.assert_allclose(counts / 3000, np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum(), atol=0.025)


@pytest.mark.parametrize("filters", FILTERS)
def test_filters_keep_what_mlx_lm_keeps_on_the_host_and_on_the_device(filters):
    kept = mx.array(LOGITS)[None] - mx.logsumexp(mx.array(LOGITS))
    for name in ("top_p", "min_p", "top_k"):
        if name in filters:
            kept = getattr(sample_utils, f"apply_{name}")(kept, filters[name])
    for xp in (np, mx):
        lowest = float(cutoff(xp.array(LOGITS), Options(**filters)))
        assert (lowest <= LOGITS).tolist() == (kept[0] > -mx.inf).tolist()


def test_a_top_k_past_the_vocabulary_filters_nothing():
    assert cutoff(LOGITS, Options(top_k=10**6)) == -np.inf


def test_the_repetition_penalty_is_mlx_lms():
    tokens = list(range(100, 130))
    theirs = sample_utils.make_repetition_penalty(1.3, 20)(mx.array(tokens), mx.array(LOGITS)[None])[0]
    assert mx.allclose(Sampler(Options(repetition_penalty=1.3), 1).restrict(mx.array(LOGITS), tokens, None), theirs)


def test_alternatives_are_the_five_likeliest():
    logprob, top = host_choice(LOGITS, 3).log_probabilities()
    table = LOGITS - np.log(np.exp(LOGITS).sum())
    assert [id for id, _ in top] == np.argsort(-LOGITS)[:5].tolist()
    assert (logprob, top[0][1]) == pytest.approx((table[3], table.max()), abs=1e-4)


def test_a_seed_repeats_and_differs_between_seeds_and_turns(tiny):
    engine, options = ByHand(), {"temp": 1000, "max_tokens": 12}
    first, again, other = (ids(engine.ask(tiny, "Hi", seed=seed, **options)) for seed in (1, 1, 2))
    later = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    assert first == again != other
    assert ids(engine.ask(tiny, later, seed=1, **options)) != first


@pytest.mark.parametrize("filters", [{}, *FILTERS])
@pytest.mark.slow
def test_a_margin_is_small_after_rounding_and_large_for_another_token(filters):
    sampler, generator = Sampler(Options(temp=1.0, **filters), 1), np.random.default_rng(1)
    margins = []
    for position in range(300):
        logits = (generator.standard_normal(200) * 3).astype(np.float32)
        rounded = logits + generator.uniform(-0.08, 0.08, 200).astype(np.float32)
        margins.append(margin(sampler, logits, position, sampler.choose(mx.array(rounded), position).item()))
        assert margin(sampler, logits, position, sampler.choose(mx.array(logits), position).item()) == 0
        assert margin(sampler, logits, position, int(logits.argmin())) > 2
    assert 0 < max(margins) <= 0.17
