"""The path that Metal and CUDA take, in which logits stay in MLX and a pass may fail after it has been queued."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from support.by_hand import ByHand, assert_scores_match_cold, ids, request_for
from support.tiny import assert_matches_cold, reference

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.engine.decoding import noise
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.runners.mlx_lm import runner
from mlx_notebook.engine.runners.mlx_lm.batch_cache import PaddedBatch
from mlx_notebook.engine.scheduling import loaded_model
from mlx_notebook.protocol.request import Expected

LETTERS = {"regex": "[a-z]{900}", "max_tokens": 10}


def keep_logits(monkeypatch, where):
    monkeypatch.setattr(runner, "device", lambda: SimpleNamespace(is_cpu=where == "host"))


@pytest.fixture(autouse=True)
def logits_on_the_device(monkeypatch):
    monkeypatch.setattr(loaded_model, "load_runner", runner.MlxLmRunner)
    keep_logits(monkeypatch, "device")


@pytest.fixture
def gpu(monkeypatch):
    """As MLX does, it raises a failed pass's error once, at the next call that uses the device. It counts waits."""
    gpu = SimpleNamespace(error=None, waits=0)

    def checked(function, waits):
        def call(*args):
            gpu.waits += waits
            error, gpu.error = gpu.error, None
            if error:
                raise error
            return function(*args)

        return call

    for name, waits in (("eval", 1), ("synchronize", 1), ("async_eval", 0)):
        monkeypatch.setattr(mx, name, checked(getattr(mx, name), waits))
    return gpu


def test_replies_and_alternatives_are_those_of_the_host(tiny, monkeypatch):
    options = [{}, {"temp": 1}, {"temp": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.01}, {"repetition_penalty": 1.5}]

    def tokens():
        engine = ByHand()
        feeds = [engine.send(tiny, f"Hi {index}", **LETTERS | each) for index, each in enumerate(options)]
        engine.run()
        return [each for feed in feeds for token in feed.tokens for each in (token, *token.top)]

    on_device = tokens()
    keep_logits(monkeypatch, "host")
    on_host = tokens()
    assert [each.id for each in on_device] == [each.id for each in on_host] and len(on_host) == 4 * 10 * 6
    np.testing.assert_allclose([each.logprob for each in on_device], [each.logprob for each in on_host], atol=1e-4)


def test_drafts_scores_and_verification_work(tiny):
    engine, options, network = ByHand(), {"temp": 1, **LETTERS, "max_tokens": 24}, reference(tiny)
    plain = engine.ask(tiny, "Hi", **options)
    drafted = engine.ask(tiny, "Hi", draft=[*ids(plain)[:15], 0, 0], **options)
    assert ids(drafted) == ids(plain)
    assert_matches_cold(network, drafted.prompt_ids, drafted.tokens)
    assert_scores_match_cold(network, tiny, engine.ask(tiny, "Hi", among=["a", "bcd"]), ["a", "bcd"])
    expected, verified = Expected(tuple(plain.prompt_ids), tuple(ids(plain)), tolerance=0.01), Feed()
    engine.submit(replace(request_for(tiny, "Hi", **options), expected=expected), verified.push)
    engine.run()
    assert verified.finished


def test_a_step_waits_once_and_makes_one_seeds_noise_once_whatever_the_batch(tiny, gpu, monkeypatch):
    engine = ByHand()
    for index in range(6):
        engine.send(tiny, f"Row {index}", temp=1, background=True, **LETTERS)
    engine.step(4)
    assert [len(batch.rows) for batch in engine.scheduler.batches] == [6]
    gpu.waits = 0
    noise._ahead.drain()
    noise._all_bits.cache_clear()
    monkeypatch.setattr(noise._ahead, "post", lambda *_: None)
    engine.step(3)
    # The row that computed the shared prefix is one token ahead of the others.
    assert (gpu.waits, noise._all_bits.cache_info().misses) == (3, 4)


def test_a_step_sorts_once_and_finds_its_noise_made(tiny, monkeypatch):
    engine, sorts, threads, sort, philox = ByHand(), [], [], mx.sort, np.random.Philox
    for seed in range(6):
        engine.send(tiny, "Hi", temp=1, top_p=0.9, seed=1000 + seed, **LETTERS)
    engine.step(4)
    noise._ahead.drain()
    monkeypatch.setattr(mx, "sort", lambda logits, axis: sorts.append(len(logits)) or sort(logits, axis))
    monkeypatch.setattr(
        np.random, "Philox", lambda **state: threads.append(threading.current_thread()) or philox(**state)
    )
    engine.step()
    noise._ahead.drain()
    assert sorts == [6] and len(threads) == 6 and threading.current_thread() not in threads


@pytest.mark.parametrize("settings", [{"max_batch": 1}, {"cache_bytes": 250_000}])
def test_rows_that_wait_cost_a_step_nothing(tiny, gpu, monkeypatch, settings):
    engine = ByHand(drafts=False, **settings)
    feeds = [engine.send(tiny, f"{index} {'x' * 40}", **LETTERS) for index in range(20)]
    engine.step(4)
    assert len(engine.scheduler.waiting) == 19
    gpu.waits = 0
    with monkeypatch.context() as patch:
        patch.setattr(engine.scheduler, "waiting", Unreadable(engine.scheduler.waiting))
        engine.step(3)
    assert gpu.waits == 3
    feeds[-1].stop()
    engine.step()
    assert feeds[-1].ending and not feeds[0].ending
    engine.run()
    assert all(feed.finished for feed in feeds[:-1])


class Unreadable(list):
    __iter__ = None


def test_copying_a_chunk_for_the_disk_waits_once(tiny, gpu):
    engine = ByHand()
    engine.send(tiny, "x" * 100, **LETTERS)
    engine.step(3)
    block = engine.scheduler.running[0].cache.copy_block(0, 64)
    gpu.waits = 0
    assert len(block.to_arrays()) == 5 and gpu.waits == 1


WHAT_COMES_NEXT = {
    "its own next pass": lambda engine, tiny, feeds: None,
    "a new request": lambda engine, tiny, feeds: engine.send(tiny, "Hi 0 and more", **LETTERS),
    "one of its rows leaving": lambda engine, tiny, feeds: feeds.pop().stop(),
    "all of its rows leaving": lambda engine, tiny, feeds: [feeds.pop().stop() for _ in range(3)] and None,
}


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("what", WHAT_COMES_NEXT)
def test_an_error_that_surfaces_late_fails_every_row_in_flight_and_no_other(tiny, gpu, monkeypatch, what, batches):
    monkeypatch.setattr(PaddedBatch, "suits", lambda *_: batches == 1)
    engine, stored = ByHand(), []
    feeds = [engine.send(tiny, f"Hi {index}", **LETTERS) for index in range(3)]
    engine.step(4)
    assert len(engine.scheduler.batches) == batches
    gpu.error = RuntimeError("[METAL] Command buffer execution failed")
    newcomer = WHAT_COMES_NEXT[what](engine, tiny, feeds)
    with monkeypatch.context() as patch:
        patch.setattr(KVStore, "insert", lambda self, weights, keys, *_: stored.append(keys))
        engine.step()
    assert all(keys[: len(newcomer.prompt_ids)] == list(newcomer.prompt_ids) for keys in stored if newcomer)
    assert newcomer or not stored
    assert all("Command buffer" in str(feed.error) for feed in feeds)
    later = newcomer or engine.send(tiny, "Hi 0", **LETTERS)
    engine.run()
    assert later.finished and engine.scheduler.reserved_bytes() == 0
    assert_matches_cold(reference(tiny), later.prompt_ids, later.tokens)


def test_an_error_that_surfaces_late_is_not_blamed_on_a_prompt_that_is_being_read(tiny, gpu, monkeypatch):
    monkeypatch.setattr(loaded_model.LoadedModel, "chunk_size", lambda self, seconds: 64)
    engine = ByHand()
    stream = engine.send(tiny, "Go", **LETTERS)
    engine.step()
    long = engine.send(tiny, "x" * 300, max_tokens=1)
    engine.step(2)
    gpu.error = RuntimeError("[METAL] Command buffer execution failed")
    engine.run()
    assert "Command buffer" in str(stream.error) and long.finished


def test_an_error_that_surfaces_late_is_not_lost_in_a_read_from_disk(tiny, gpu, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MLX_NOTEBOOK_DISK_CACHE", str(tmp_path))
    monkeypatch.setattr("mlx_notebook.engine.scheduling.disk_cache.DISK_SPEED", 1e15)
    earlier, engine = ByHand(), ByHand()
    earlier.ask(tiny, "x" * 300, max_tokens=1)
    earlier.scheduler.disk.close()
    stream = engine.send(tiny, "Go", **LETTERS)
    engine.step(2)
    long = engine.send(tiny, "x" * 300, max_tokens=1)
    engine.step()
    engine.scheduler.disk.read.reader._thread.join()
    # A runner may use the device to rebuild its blocks.
    from_arrays = runner.MlxLmRunner.from_arrays
    monkeypatch.setattr(runner.MlxLmRunner, "from_arrays", lambda *args: mx.eval() or from_arrays(*args))
    gpu.error = RuntimeError("[METAL] Command buffer execution failed")
    engine.run()
    assert "Command buffer" in str(stream.error) and long.cached_tokens == 256 and not caplog.records


def test_freed_buffers_do_not_pile_up_while_a_prompt_is_read(tiny, monkeypatch, on_mlx_lm):
    monkeypatch.setattr(loaded_model.LoadedModel, "chunk_size", lambda self, seconds: 128)
    engine = ByHand()
    engine.send(tiny, "x" * 1500, max_tokens=1)
    engine.step(10)
    assert mx.get_cache_memory() < engine.scheduler.reserved_bytes()
