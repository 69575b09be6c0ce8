"""Rows under one long prompt hold it once, and read their short ends together."""

import gc
from contextlib import nullcontext
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support.by_hand import ByHand, assert_scores_match_cold, ids
from support.tiny import LLAMA, SLIDING, assert_matches_cold, reference, write_model

from mlx_notebook.engine.kv import store as kv_store
from mlx_notebook.engine.runners.mlx_lm import prefix_attention, runner
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel

pytestmark = pytest.mark.usefixtures("on_mlx_lm")
DOCUMENT = "A long shared document. " * 25
LETTERS = {"regex": "[a-z]{200}"}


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


@pytest.mark.parametrize("reads_the_parts", [True, False])
@pytest.mark.slow
def test_a_batch_holds_its_prefix_once_while_rows_come_and_go(tiny, monkeypatch, reads_the_parts):
    if not reads_the_parts:  # as with a model that changes its keys between the cache and attention
        monkeypatch.setattr(runner, "prefixes_read_once", nullcontext)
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


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_attention_after_a_prefix_is_mlxs_own_over_the_whole(monkeypatch, length, dtype):
    monkeypatch.setattr(prefix_attention, "QUERIES_AT_ONCE", 30)
    mx.random.seed(0)
    queries = (3 * mx.random.normal((5, 6, length, 8))).astype(dtype)
    prefix, own = (
        [mx.random.normal((*shape, size)).astype(dtype) for size in (8, 4)] for shape in [(1, 2, 40), (5, 2, 9)]
    )
    mask = mx.random.uniform(shape=(5, 1, length, 49)) < 0.7
    mask[0, ..., :40] = mask[1, ..., 40:] = False
    whole = (each.astype(mx.float32) for each in (queries, *prefix_attention.join([prefix, own])))
    expected = mx.fast.scaled_dot_product_attention(*whole, scale=0.3, mask=mask)
    found = prefix_attention.attend_after_prefix(queries, prefix, own, 0.3, mask)
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(mx.float32), expected, atol=1e-5 if dtype == mx.float32 else 0.03)


@pytest.mark.parametrize("options", [{"max_tokens": 4, **LETTERS}, {"among": ["yes", "no", "maybe"]}])
@pytest.mark.slow
def test_32_rows_on_a_long_prefix_peak_at_under_twice_one_rows_keys_and_values(tmp_path, monkeypatch, passes, options):
    monkeypatch.setattr(LoadedModel, "chunk_size", lambda self, seconds: 128)
    # One wide head in many layers makes keys and values outweigh a pass's working memory, as in a real model.
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = write_model(tmp_path, LLAMA | sizes | {"head_dim": 64, "num_hidden_layers": 24})
    engine, document = ByHand(max_batch=33), "A long shared document. " * 167
    engine.ask(folder, "Load it", max_tokens=1)
    gc.collect()
    one_row, before = len(document) * 24 * 2 * 64 * 4, mx.get_active_memory()
    engine.scheduler.configure(replace(engine.scheduler.settings, cache_bytes=6 * one_row))
    mx.reset_peak_memory()
    feeds = [engine.send(folder, f"{document}{n}?", background=True, **options) for n in range(32)]
    engine.run()
    assert "among" in options or max(rows for rows, _ in passes) >= 31
    assert mx.get_peak_memory() - before < 2 * one_row
    assert all(feed.finished for feed in feeds)


def test_rows_and_labels_on_a_stored_prefix_are_right(tiny):
    engine, labels = ByHand(), ["yes", "no", "maybe"]
    engine.ask(tiny, DOCUMENT, max_tokens=1)
    feeds = [engine.send(tiny, DOCUMENT + letter, background=True, max_tokens=3, **LETTERS) for letter in "ABCDEF"]
    scored = engine.ask(tiny, DOCUMENT + "?", among=labels)
    alone = engine.ask(tiny, DOCUMENT + "C", background=True, max_tokens=9, draft=[*ids(feeds[2]), 0, 0], **LETTERS)
    assert alone.cached_tokens == len(alone.prompt_ids) - 1
    assert_all_right(tiny, [*feeds, alone])
    assert_scores_match_cold(reference(tiny), tiny, scored, labels)
    engine.scheduler.store.check()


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


@pytest.mark.parametrize("background", [False, True])
def test_a_row_that_goes_on_alone_takes_its_own_copy_and_lets_the_stores_go(tiny, background):
    engine = ByHand()
    engine.ask(tiny, DOCUMENT, max_tokens=1)
    feed = engine.send(tiny, f"{DOCUMENT}?", background=background, max_tokens=60, **LETTERS)
    while len(feed.tokens) < 2 * runner.SHORT_REPLY:
        engine.step()
    (row,) = engine.scheduler.batches[0].rows
    assert not row.cache.borrowed and {type(layer).__name__ for layer in row.cache.layers} == {"KVCache"}
    engine.run()
    assert_all_right(tiny, [feed])
