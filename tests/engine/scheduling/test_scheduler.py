import pytest
from support.by_hand import ByHand, files_of, ids, text
from support.tiny import assert_matches_cold, reference

from mlx_notebook.engine.loading.device import Device
from mlx_notebook.engine.scheduling import admission
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.protocol.events import Cancelled

ENDLESS = {"regex": "[a-z]{900}"}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(LoadedModel, "chunk_size", lambda self, seconds: 64)


def row_bytes(tiny, tokens):
    return LoadedModel(files_of(tiny)).runner.cache_bytes(tokens)


def test_requests_join_and_leave_a_batch_with_their_own_options(tiny):
    options = [
        {"max_tokens": 30},
        {"max_tokens": 5, "temp": 1, "seed": 3},
        {"max_tokens": 18, "temp": 0.8, "seed": 4, "top_k": 9, "top_p": 0.9, "min_p": 0.01},
        {"max_tokens": 12, "repetition_penalty": 1.5, **ENDLESS},
    ]
    alone = [ids(ByHand().ask(tiny, f"Prompt {index}", **each)) for index, each in enumerate(options)]
    engine, feeds, sizes = ByHand(), [], []
    for index, each in enumerate(options):
        feeds.append(engine.send(tiny, f"Prompt {index}", **each))
        engine.step(2)
        sizes.append(sum(len(batch.rows) for batch in engine.scheduler.batches))
    engine.run()
    assert sizes == [1, 2, 2, 3]
    assert [ids(feed) for feed in feeds] == alone


def test_a_long_prefill_holds_up_neither_a_stream_nor_a_short_request(tiny):
    engine = ByHand()
    stream = engine.send(tiny, "Go", max_tokens=100, **ENDLESS)
    engine.step()
    long = engine.send(tiny, "x" * 2000, max_tokens=1)
    engine.step(3)
    short = engine.send(tiny, "Quick", max_tokens=2)
    engine.step(5)
    assert short.finished and len(stream.tokens) >= 9
    assert 0 < long.progress.done < 1000


def test_short_requests_cannot_starve_a_long_one(tiny):
    engine = ByHand()
    long = engine.send(tiny, "x" * 300, max_tokens=1)
    for index in range(40):
        engine.send(tiny, f"{index} " * 8, max_tokens=1)
        engine.step()
    assert long.finished


def test_one_long_context_does_not_pad_seven_short_ones(tiny, on_mlx_lm):
    engine = ByHand()
    engine.send(tiny, "x" * 1500, max_tokens=200, **ENDLESS)
    for index in range(7):
        engine.send(tiny, f"Short {index}", max_tokens=200, **ENDLESS)
    engine.step(32)
    assert sorted(len(batch.rows) for batch in engine.scheduler.batches) == [1, 7]


@pytest.mark.parametrize("limit", ["batch", "budget"])
def test_requests_past_a_limit_wait_their_turn_and_can_be_cancelled(tiny, limit, each_runner):
    engine = ByHand(max_batch=2) if limit == "batch" else ByHand(cache_bytes=row_bytes(tiny, 30) * 2)
    feeds = [engine.send(tiny, f"{index}", max_tokens=10, **ENDLESS) for index in range(5)]
    engine.step(2)
    assert [bool(feed.tokens) for feed in feeds] == [True, True, False, False, False]
    assert feeds[3].progress.stage == "queue"
    feeds[3].stop()
    engine.step()
    assert isinstance(feeds[3].ending, Cancelled)
    engine.run()
    assert [len(feed.tokens) for feed in feeds] == [10, 10, 10, 0, 10]


@pytest.mark.slow
def test_replies_that_outgrow_the_budget_take_turns_and_are_unchanged(tiny, each_runner):
    engine = ByHand(cache_bytes=row_bytes(tiny, 20) * 3)
    feeds = [engine.send(tiny, f"{index}", max_tokens=60, temp=1, **ENDLESS) for index in range(3)]
    engine.step(2)
    assert len(engine.scheduler.running) == 3
    engine.step(30)
    assert 1 <= len(engine.scheduler.waiting) < 3
    assert engine.scheduler.status().cache_bytes <= engine.scheduler.budget
    engine.run()
    for index, feed in enumerate(feeds):
        assert ids(feed) == ids(ByHand().ask(tiny, f"{index}", max_tokens=60, temp=1, **ENDLESS))


def test_a_request_larger_than_the_budget_is_served_and_not_kept(tiny):
    engine = ByHand(cache_bytes=1000)
    feeds = [engine.ask(tiny, "Larger than the budget", max_tokens=4) for _ in range(2)]
    assert [feed.cached_tokens for feed in feeds] == [0, 0]
    assert engine.scheduler.store.nbytes == 0
    assert_matches_cold(reference(tiny), feeds[1].prompt_ids, feeds[1].tokens)


def test_when_nothing_can_progress_only_the_newest_waiter_fails(tiny, monkeypatch):
    now = [0.0]
    engine = ByHand(clock=lambda: now[0])
    engine.ask(tiny, "Load it", max_tokens=1)
    with monkeypatch.context() as patch:
        patch.setattr(Device, "free_bytes", lambda self: 0)
        older, newer = (engine.send(tiny, prompt, max_tokens=2) for prompt in ("Older", "Newer"))
        engine.step(2)
        assert not newer.ending
        now[0] += admission.STALL_SECONDS
        engine.step(3)
    assert "no free memory" in str(newer.error) and not older.ending
    engine.run()
    assert older.finished


def test_cancelling_mid_prefill_keeps_what_was_computed(tiny):
    engine = ByHand()
    feed = engine.send(tiny, "x" * 500, max_tokens=3)
    engine.step(3)
    feed.stop()
    engine.step()
    assert isinstance(feed.ending, Cancelled) and not engine.scheduler.running
    again = engine.ask(tiny, "x" * 500, max_tokens=3)
    assert again.cached_tokens == 3 * 64
    assert_matches_cold(reference(tiny), again.prompt_ids, again.tokens)


def test_cancelling_mid_decode_leaves_a_neighbour_and_keeps_the_prompt(tiny):
    engine = ByHand()
    doomed, neighbour = (engine.send(tiny, prompt, max_tokens=20, **ENDLESS) for prompt in ("Doomed", "Neighbour"))
    engine.step(5)
    doomed.stop()
    engine.run()
    assert 0 < len(doomed.tokens) < 20
    assert ids(neighbour) == ids(ByHand().ask(tiny, "Neighbour", max_tokens=20, **ENDLESS))
    assert engine.ask(tiny, "Doomed", max_tokens=1).cached_tokens == len(doomed.prompt_ids) - 1


def test_followers_go_on_when_the_row_computing_their_prefix_is_cancelled(tiny):
    engine = ByHand()
    leader, follower = (engine.send(tiny, "x" * 400 + tail, max_tokens=2) for tail in "ab")
    engine.step(2)
    leader.stop()
    engine.run()
    assert follower.finished and follower.cached_tokens == 2 * 64


def test_a_sweep_leaves_a_place_for_a_chat(tiny):
    engine = ByHand(max_batch=4)
    for index in range(12):
        engine.send(tiny, f"Row {index}", background=True, max_tokens=50, **ENDLESS)
    engine.step(4)
    chat = engine.send(tiny, "Mine", max_tokens=2)
    engine.step(2)
    assert chat.finished


def test_short_chats_overtake_a_request_that_waits_for_the_budget_but_not_for_ever(tiny):
    now = [0.0]
    engine = ByHand(clock=lambda: now[0], cache_bytes=row_bytes(tiny, 100) * 3)
    engine.send(tiny, "Running", max_tokens=30, **ENDLESS)
    large = engine.send(tiny, "x" * 1500, max_tokens=1)
    early = engine.send(tiny, "Early", max_tokens=2)
    engine.step(4)
    now[0] += admission.OVERTAKING_SECONDS
    late = engine.send(tiny, "Late", max_tokens=2)
    engine.step(4)
    assert early.finished and not (large.tokens or late.tokens)
    engine.run()
    assert large.finished and late.finished


def test_idle_entries_make_way_when_the_machine_is_short_of_memory(tiny, monkeypatch):
    engine = ByHand()
    engine.ask(tiny, "x" * 900, max_tokens=1)
    monkeypatch.setattr(Device, "free_bytes", lambda self: 0)
    assert engine.ask(tiny, "Small", max_tokens=1).finished
    assert engine.scheduler.store.evictions


def test_the_default_budget_leaves_room_for_the_weights(tiny, monkeypatch):
    weights = LoadedModel(files_of(tiny)).runner.status.weight_bytes
    monkeypatch.setattr(Device, "total_bytes", lambda self: weights + 100_000)
    monkeypatch.setattr(Device, "free_bytes", lambda self: 10**9)
    engine = ByHand()
    engine.ask(tiny, "Load it", max_tokens=1)
    assert 0 < engine.scheduler.budget <= 50_000


@pytest.mark.parametrize("replies", [1, 3])
def test_replies_end_with_their_text_before_free_memory_runs_out(tiny, each_runner, monkeypatch, replies):
    engine, least_free = ByHand(cache_bytes=10**9), 10**9
    scheduler = engine.scheduler
    engine.ask(tiny, "Load it", max_tokens=1)
    model = scheduler.models[files_of(tiny)]
    memory = model.runner.cache_bytes(1600)

    def free_bytes(device=None):
        stored = (scheduler.store.match(model.weights, row.key_sequence).usable for row in scheduler.running)
        counted_twice = sum(map(model.runner.uncopied_bytes, stored))
        return memory - scheduler.reserved_bytes() - scheduler.store.nbytes + counted_twice

    monkeypatch.setattr(Device, "free_bytes", free_bytes)
    feeds = [engine.send(tiny, f"Go on {n}", regex="[a-z]{3000}") for n in range(replies)]
    while not all(feed.ending for feed in feeds):
        engine.step()
        least_free = min(least_free, free_bytes())
    assert least_free > 0
    for feed in feeds:
        assert "free memory was about to run out" in str(feed.error) and len(text(feed)) > 300
    assert engine.ask(tiny, "A short reply still fits", regex="[a-z]{40}").finished
