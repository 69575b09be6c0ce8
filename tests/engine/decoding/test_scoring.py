"""`among` in the real scheduler, against teacher forcing with no cache."""

import math

import pytest
from support.by_hand import ByHand, assert_scores_match_cold, text
from support.tiny import FAMILIES, LLAMA, SLIDING, assert_matches_cold, cold_logprobs, reference, write_model

import mlx_notebook as mn
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.runners.mlx_lm.runner import MlxLmRunner
from mlx_notebook.protocol.events import Cancelled

# The last text is longer than the tiny models' sliding windows.
TEXTS = ["no", "not", "not at all", " no", "né 日本", "a<|done|>", "a text that is longer than any window"]
MANY = [f"label {number}" for number in range(77)]
LONG = "A long shared document. " * 8


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_scores_match_teacher_forcing_when_cold_cached_and_continued(family, family_model):
    folder, engine = family_model(family), ByHand()
    network, short, cold, cached = reference(folder), *(engine.ask(folder, p, among=TEXTS) for p in ("", LONG, LONG))
    assert cached.cached_tokens == len(cached.prompt_ids) - 1
    turns = [("user", LONG), ("assistant", text(cold)), ("user", "And?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    follow_up = engine.ask(folder, messages, among=TEXTS)
    assert follow_up.cached_tokens >= len(cold.prompt_ids) - 1
    for feed in (short, cold, cached, follow_up):
        assert_scores_match_cold(network, folder, feed, TEXTS)
    generated = engine.ask(folder, LONG, max_tokens=5)
    assert generated.cached_tokens == cached.cached_tokens
    assert_matches_cold(network, generated.prompt_ids, generated.tokens)
    engine.scheduler.store.check()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_rows_share_their_prefix_with_each_other_and_with_a_row_that_generates(family, family_model):
    folder, engine = family_model(family), ByHand()
    feeds = [engine.send(folder, f"{LONG}{index}?", among=TEXTS[:3], background=True) for index in range(4)]
    free = engine.send(folder, f"{LONG}free?", max_tokens=5, background=True)
    engine.run()
    assert [feed.cached_tokens > len(LONG) for feed in (*feeds, free)] == [False, True, True, True, True]
    for feed in feeds:
        assert_scores_match_cold(reference(folder), folder, feed, TEXTS[:3])
    assert_matches_cold(reference(folder), free.prompt_ids, free.tokens)


@pytest.mark.parametrize(
    "config",
    [LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, SLIDING | {"sliding_window": 205}],
    ids=["cannot batch", "window ends inside a text"],
)
def test_scores_match_on_unusual_caches(tmp_path, config):
    folder = write_model(tmp_path, config)
    assert_scores_match_cold(reference(folder), folder, ByHand().ask(folder, LONG, among=TEXTS), TEXTS)


def test_scores_match_without_the_tuned_attention(tiny, monkeypatch, on_mlx_lm):
    monkeypatch.setattr(tuning(), "operations", None)
    assert_scores_match_cold(reference(tiny), tiny, ByHand().ask(tiny, LONG, among=TEXTS), TEXTS)


def test_the_prompt_is_computed_once_and_eight_texts_share_a_pass(tiny, passes, each_runner):
    feed = ByHand().ask(tiny, LONG, among=[f"text {number}" for number in range(8)])
    assert passes[-1] == (8, 7) and sum(rows * width for rows, width in passes[:-1]) == len(feed.prompt_ids) - 1


def test_many_texts_take_several_passes_and_a_chat_streams_meanwhile(tiny, passes, each_runner):
    engine = ByHand()
    chat, feed = engine.send(tiny, "Hi", regex="[a-z]{200}"), engine.send(tiny, "Hi", among=MANY)
    engine.step(3)
    assert chat.tokens and not feed.tokens and feed.progress.stage == "score" and 0 < feed.progress.done < 77
    chat.stop()
    engine.run()
    assert 4 < len([rows for rows, _ in passes if rows > 1]) < 20
    assert_scores_match_cold(reference(tiny), tiny, feed, MANY)


def test_cancelling_between_passes_keeps_the_prompt_and_gives_no_answer(tiny, passes, each_runner):
    engine = ByHand()
    feed = engine.send(tiny, "Hi there", among=MANY)
    engine.step(2)
    assert feed.progress.stage == "score"
    feed.stop()
    passes.clear()
    engine.run()
    assert isinstance(feed.ending, Cancelled) and not (passes or feed.text or engine.scheduler.reserved_bytes())
    assert engine.ask(tiny, "Hi there", among=["a"]).cached_tokens == len(feed.prompt_ids) - 1


@pytest.mark.parametrize("branches", [0, 3, 9])
def test_a_pass_keeps_within_the_budget(tmp_path, monkeypatch, branches, on_mlx_lm):
    folder, engine, seen = write_model(tmp_path, SLIDING), ByHand(), []
    for number in range(24):
        engine.ask(folder, f"{number} to evict " * 30, max_tokens=1)
    scheduler, forward = engine.scheduler, MlxLmRunner.forward_branches
    scheduler.budget = branches * next(iter(scheduler.models.values())).runner.branch_bytes(20, 9)

    def watched(runner, row, texts):
        beyond_the_first = (len(texts) - 1) * runner.branch_bytes(row.fed, len(texts[0]))
        seen.append((len(texts), scheduler.store.nbytes + scheduler.reserved_bytes() + beyond_the_first))
        return forward(runner, row, texts)

    monkeypatch.setattr(MlxLmRunner, "forward_branches", watched)
    feeds = [engine.send(folder, prompt, among=MANY[:9]) for prompt in "abc"]
    engine.run()
    assert max(count for count, _ in seen) > 1 if branches == 9 else len(seen) == 27
    assert not branches or max(held for _, held in seen) <= scheduler.budget
    for feed in feeds:
        assert_scores_match_cold(reference(folder), folder, feed, MANY[:9])


def test_a_reply_that_outgrows_the_budget_is_preempted_while_a_row_goes_on_scoring(tiny, on_mlx_lm):
    engine = ByHand()
    growing = engine.send(tiny, "Hi", regex="[a-z]{30}", background=True)
    feed = engine.send(tiny, "Hello", among=MANY, background=True)
    engine.step(4)
    assert len(growing.tokens) > 1, "a sweep's row must not wait for a row that will never join its batch"
    engine.scheduler.budget = engine.scheduler.reserved_bytes()
    engine.step(2)
    assert len(engine.scheduler.waiting) == 1 and not feed.ending
    engine.run()
    assert_scores_match_cold(reference(tiny), tiny, feed, MANY)
    assert_matches_cold(reference(tiny), growing.prompt_ids, growing.tokens)


def test_a_failed_pass_fails_only_its_row(tiny, monkeypatch, each_runner):
    engine, forward = ByHand(), each_runner.forward_branches
    monkeypatch.setattr(
        each_runner,
        "forward_branches",
        lambda self, row, texts: [
            logits * (math.nan if len(texts) == 1 else 1) for logits in forward(self, row, texts)
        ],
    )
    broken, whole = engine.send(tiny, "a", among=["x"]), engine.send(tiny, "b", among=["x", "y"])
    engine.run()
    assert "invalid numbers" in str(broken.error) and not broken.text
    assert_scores_match_cold(reference(tiny), tiny, whole, ["x", "y"])


def test_a_prefill_rules_out_the_texts_that_it_does_not_start(tiny):
    feed = ByHand().ask(tiny, "Hi", among=["yes", "no", "not"], prefill="no")
    assert feed.ending.scores[0] == -math.inf and text(feed) in ("no", "not")
    assert feed.ending.scores[1] == pytest.approx(cold_logprobs(reference(tiny), feed.prompt_ids, [257])[0], abs=1e-3)
    with pytest.raises(mn.ChatError, match="No --among text starts with the --prefill 'Label:'"):
        ByHand().ask(tiny, "Hi", among=["yes", "no"], prefill="Label:")


def test_the_longest_text_must_fit_the_context_and_the_limit(tmp_path, tiny):
    folder = write_model(tmp_path, LLAMA | {"max_position_embeddings": 20})
    assert ByHand().ask(folder, "Hi", among=["a", "b" * 10]).finished
    with pytest.raises(mn.ChatError, match="The prompt is 9 tokens and the longest --among text is 12"):
        ByHand().ask(folder, "Hi", among=["a", "b" * 11])
    with pytest.raises(mn.ChatError, match="has 513 tokens, and the limit is 512"):
        ByHand().ask(tiny, "Hi", among=["a", "b" * 513])
