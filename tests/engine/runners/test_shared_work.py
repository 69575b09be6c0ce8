"""Rows under one long prompt hold it once, and read their short ends together."""

import mlx.core as mx
import pytest
from support.by_hand import ByHand
from support.tiny import SLIDING, assert_matches_cold, reference, write_model

from mlx_notebook.engine.kv import store as kv_store
from mlx_notebook.engine.runners.cpu.operations import Operations
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.runners.mlx_lm.layer_caches import SplitCache
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel

pytestmark = pytest.mark.usefixtures("on_mlx_lm")
DOCUMENT = "A long shared document. " * 25
LETTERS = {"regex": "[a-z]{200}"}
tuned = pytest.mark.skipif(not tuning().is_on, reason="only the tuned CPU path reads a prefix apart")


def step_until_decoding(engine, feeds):
    for _ in range(50):
        if all(feed.tokens for feed in feeds):
            return
        engine.step()
    raise AssertionError("some rows never started")


def assert_all_right(folder, feeds):
    for feed in feeds:
        assert_matches_cold(reference(folder), feed.prompt_ids, feed.tokens)


@pytest.fixture
def passes(passes, monkeypatch):
    monkeypatch.setattr(LoadedModel, "chunk_size", lambda self, seconds: 512)
    return passes


def test_short_ends_of_different_lengths_share_one_pass(tiny, passes):
    engine = ByHand()
    engine.ask(tiny, "The start: cached", max_tokens=1)
    passes.clear()
    feeds = [engine.send(tiny, f"The start: {end}", max_tokens=5) for end in ("a", "bbb", "cab", "dddddd")]
    engine.run()
    assert passes[:2] == [(4, 9), (4, 1)]
    assert [feed.cached_tokens for feed in feeds] == [14, 14, 16, 14]
    assert_all_right(tiny, feeds)


def test_a_sliding_window_is_never_padded(tmp_path, passes):
    folder, engine = write_model(tmp_path, SLIDING), ByHand()
    feeds = [engine.send(folder, prompt, max_tokens=5) for prompt in ("a", "bbb", "cc")]
    engine.run()
    assert (3, 1) in passes and all(rows == 1 or length == 1 for rows, length in passes)
    assert_all_right(folder, feeds)


@tuned
@pytest.mark.parametrize("reads_the_parts", [True, False])
@pytest.mark.slow
def test_a_batch_holds_its_prefix_once_while_rows_come_and_go(tiny, monkeypatch, reads_the_parts):
    if not reads_the_parts:  # as with a model that changes its keys between the cache and attention
        monkeypatch.setattr(Operations, "_attend_in_parts", lambda *_: None)
    engine = ByHand()
    feeds = [engine.send(tiny, f"{DOCUMENT}{n}{'?' * n}", max_tokens=20 + 12 * n, **LETTERS) for n in range(6)]
    step_until_decoding(engine, feeds)
    (batch,) = engine.scheduler.batches
    assert sum(layer.nbytes for layer in batch.rows[0].cache.layers) < 2 * batch.model.runner.cache_bytes(len(DOCUMENT))
    feeds += [
        engine.send(tiny, prompt, max_tokens=30, **LETTERS)
        for prompt in (f"{DOCUMENT}late", DOCUMENT[:300], "Another document. " * 30)
    ]
    step_until_decoding(engine, feeds)
    feeds.append(engine.send(tiny, "A short sweep row " * 4, background=True, max_tokens=5))
    step_until_decoding(engine, feeds)
    assert len(batch.rows) == 7
    engine.run()
    assert_all_right(tiny, feeds)


@tuned
def test_no_row_of_a_sweep_reads_a_joined_copy_of_the_prefix(tiny, passes, monkeypatch):
    split, poisoned = SplitCache.__init__, []

    def poison_the_joined_copy(cache, *parts):
        split(cache, *parts)
        cache.keys = cache.values = mx.full(cache.keys.shape, mx.nan)
        poisoned.append(cache)

    monkeypatch.setattr(SplitCache, "__init__", poison_the_joined_copy)
    engine = ByHand()
    engine.ask(tiny, DOCUMENT, max_tokens=1)
    feeds = [engine.send(tiny, DOCUMENT + letter, background=True, max_tokens=3, **LETTERS) for letter in "ABCDEF"]
    engine.run()
    again = engine.ask(tiny, DOCUMENT + "C", max_tokens=3)
    assert poisoned and again.cached_tokens == len(again.prompt_ids) - 1
    assert_all_right(tiny, [*feeds, again])


@tuned
def test_a_chat_of_the_same_length_does_not_cost_a_sweep_its_prefix(tiny):
    engine = ByHand()
    feeds = [engine.send(tiny, "Another document. " * 30, max_tokens=60, **LETTERS)]
    step_until_decoding(engine, feeds)
    feeds += [engine.send(tiny, f"{DOCUMENT}{n}", background=True, max_tokens=9, **LETTERS) for n in range(5)]
    step_until_decoding(engine, feeds)
    assert [(len(b.rows), b.cache.shared > len(DOCUMENT)) for b in engine.scheduler.batches] == [(1, False), (5, True)]


@pytest.mark.parametrize("sliding", [False, True])
@pytest.mark.slow
def test_a_long_sweep_keeps_its_prefix_and_only_its_latest_rows(tiny, tmp_path, monkeypatch, sliding):
    monkeypatch.setattr(kv_store, "DISPOSABLE_KEPT", 12)
    folder, engine, held = write_model(tmp_path, SLIDING) if sliding else tiny, ByHand(max_batch=4), []
    chat = engine.ask(folder, "My own chat", max_tokens=1)
    for first in (100, 200, 300):
        rows = [engine.send(folder, f"{'Rule. ' * 9}{first + n}", background=True, max_tokens=2) for n in range(20)]
        engine.run()
        engine.scheduler.store.check()
        held.append(engine.scheduler.store.nbytes)
    assert held[2] <= 1.1 * held[0]
    assert min(row.cached_tokens for row in rows) > 50
    assert engine.ask(folder, "My own chat", max_tokens=1).cached_tokens == len(chat.prompt_ids) - 1
