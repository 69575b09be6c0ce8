import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils
from support.by_hand import ByHand, ids

from mlx_notebook.engine.decoding.log_probabilities import DeviceChoices, host_choice
from mlx_notebook.engine.decoding.noise import (
    LEAST_NOISE,
    LUCKY_BITS,
    MOST_NOISE,
    MOST_ORDINARY,
    Noise,
    _numpy_contenders,
    gumbel,
)
from mlx_notebook.engine.decoding.sampling import Sampler, choose_on_device, cutoff, cutoffs_on_device
from mlx_notebook.engine.decoding.verification import margin
from mlx_notebook.engine.runners.cpu.kernels import native_kernels
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import Options

LOGITS = (np.random.default_rng(0).standard_normal(500) * 3).astype(np.float32)
FILTERS = [{"top_k": 7}, {"top_p": 0.8}, {"min_p": 0.05}, {"top_k": 20, "top_p": 0.95, "min_p": 0.01}]


def test_the_noise_never_changes():
    """Recordings can be verified only with the noise that made them."""
    noise = Sampler(Options(temp=1.0, seed=7), turn=2).noise(5, 4)
    np.testing.assert_allclose(noise, [0.23913, -0.27425, 3.30255, 0.1764], atol=1e-5)


@pytest.mark.parametrize("seed", [0, 7, 2**63 - 1])
def test_the_native_contenders_are_numpys(seed):
    native_kernels()
    noise, logits = Noise(seed, turn=3), np.random.default_rng(0).standard_normal(50_001).astype(np.float32)
    for given in (0, logits, 0.5, 3), (9, logits, -np.inf, -np.inf):
        found, expected = noise.contenders(*given), _numpy_contenders(noise, *given)
        assert len(expected[0]) > 99 and [each.tolist() for each in found] == [each.tolist() for each in expected]


def on_device(sampler, logits, position):
    """Among other rows, with other options and noise."""
    others = [Sampler(Options(), 1), Sampler(Options(temp=1, top_k=2, seed=9), 1)]
    return choose_on_device([*others, sampler], mx.array(np.stack([logits] * 3)), [0, 5, position])[-1].item()


def test_a_token_that_is_not_lucky_cannot_gain_the_whole_spread():
    least, ordinary, most = gumbel(np.array([0, LUCKY_BITS - 1, 2**32 - 1], np.uint32), "float64")
    assert least > LEAST_NOISE and ordinary < MOST_ORDINARY and most < MOST_NOISE


@pytest.mark.parametrize("filters", [{}, {"top_p": 1e-9}, {"top_p": 0.99}, *FILTERS])
@pytest.mark.parametrize(("temp", "spread"), [(0.1, 3), (0.8, 3), (1.0, 0.01), (2.0, 6)])
def test_every_shortcut_draws_what_the_plain_formula_does(filters, temp, spread):
    sampler, generator = Sampler(Options(temp=temp, seed=3, **filters), 2), np.random.default_rng(2)
    for position in range(12):
        logits = (generator.standard_normal(12_001) * spread).astype(np.float32)
        logits[generator.random(logits.size) < position / 20] = -np.inf
        kept = np.where(logits >= cutoffs_on_device(mx.array(logits)[None], [sampler.options]).item(), logits, -np.inf)
        expected = (kept + sampler.noise(position, logits.size)).argmax()
        assert sampler.choose(logits, position) == on_device(sampler, logits, position) == expected


def test_a_lucky_token_wins_from_far_behind():
    sampler = Sampler(Options(temp=1.0), 1)
    logits, noise = np.full(50_000, -9, np.float32), sampler.noise(0, 50_000)
    logits[noise.argmin()] = 0
    assert sampler.choose(logits, 0) == noise.argmax()


@pytest.mark.parametrize("filters", [{}, *FILTERS])
def test_sampling_from_invalid_numbers_is_an_error(filters):
    with pytest.raises(ChatError, match="invalid numbers"):
        Sampler(Options(temp=1.0, **filters), 1).choose(np.append(LOGITS, np.float32("nan")), 0)


def test_draws_follow_the_tempered_distribution():
    sampler, logits = Sampler(Options(temp=2.0), turn=1), np.array([0.0, 2.0, 4.0], np.float32)
    counts = np.bincount([sampler.choose(logits, position) for position in range(3000)])
    np.testing.assert_allclose(counts / 3000, np.exp([0, 1, 2]) / np.exp([0, 1, 2]).sum(), atol=0.025)


@pytest.mark.parametrize("filters", FILTERS)
def test_filters_keep_what_mlx_lm_keeps_on_the_host_and_on_the_device(filters):
    kept = mx.array(LOGITS)[None] - mx.logsumexp(mx.array(LOGITS))
    for name in ("top_p", "min_p", "top_k"):
        if name in filters:
            kept = getattr(sample_utils, f"apply_{name}")(kept, filters[name])
    options = Options(**filters)
    for lowest in cutoff(LOGITS, options), cutoffs_on_device(mx.array(LOGITS)[None], [options]).item():
        assert (lowest <= LOGITS).tolist() == (kept[0] > -mx.inf).tolist()


def test_a_top_k_past_the_vocabulary_filters_nothing():
    assert cutoff(LOGITS, Options(top_k=10**6)) == -np.inf


@pytest.mark.parametrize("xp", [np, mx])
def test_the_repetition_penalty_is_mlx_lms(xp):
    tokens = list(range(100, 130))
    theirs = sample_utils.make_repetition_penalty(1.3, 20)(mx.array(tokens), mx.array(LOGITS)[None])[0]
    logits = xp.array(LOGITS)
    np.testing.assert_allclose(Sampler(Options(repetition_penalty=1.3), 1).restrict(logits, tokens, None), theirs, 1e-6)
    assert logits.tolist() == LOGITS.tolist()


@pytest.mark.parametrize("xp", [np, mx])
def test_presence_and_frequency_penalties_count_only_the_replys_tokens(xp):
    sampler, expected = Sampler(Options(presence_penalty=0.5, frequency_penalty=0.25), 1), LOGITS.copy()
    expected[[7, 8]] -= [0.5 + 3 * 0.25, 0.5 + 0.25]
    np.testing.assert_allclose(sampler.restrict(xp.array(LOGITS), [6, 7, 7, 8, 7, 7], None, 4), expected, 1e-6)


def device_choice(logits, id):
    return DeviceChoices(mx.array(np.stack([-logits, logits])), mx.array([0, id])).read()[1]


@pytest.mark.parametrize("choose", [host_choice, device_choice])
def test_of_equally_likely_tokens_the_lowest_ids_are_the_alternatives(choose):
    assert [id for id, _ in choose(np.arange(99, dtype=np.float32) % 2, 0).log_probabilities()[1]] == [1, 3, 5, 7, 9]


@pytest.mark.parametrize("choose", [host_choice, device_choice])
def test_alternatives_are_the_five_likeliest(choose):
    logprob, top = choose(LOGITS, 3).log_probabilities()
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
        margins.append(margin(sampler, logits, position, on_device(sampler, rounded, position)))
        assert margin(sampler, logits, position, on_device(sampler, logits, position)) == 0
        assert margin(sampler, logits, position, int(logits.argmin())) > 2
    assert 0 < max(margins) <= 0.17
