"""Counting a prompt's tokens, and leaving out old turns once there are too many."""

import random
import warnings

import pytest
from support.by_hand import files_of
from support.tiny import LLAMA, write_model

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime

CONTEXT = 1200  # The tiny tokenizer takes a token for each byte.
DROP = {"overflow": "drop-oldest"}
pytestmark = pytest.mark.filterwarnings("ignore:The model did not see")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("small"), LLAMA | {"max_position_embeddings": CONTEXT})


def with_history(model, sizes):
    session = mn.Session(model, system="Rules")
    for number, size in enumerate(sizes, 1):
        session.add("user", f"[{number}]".ljust(size, "q"))
        session.add("assistant", "a")
    return session


def seen(model, reply):
    assert reply.error is None
    return files_of(model).vocabulary.text(reply.prompt_ids)


def test_the_count_is_the_size_of_the_prompt_that_send_then_makes(tiny):
    session = mn.Session(tiny, system="Rules")
    session.send("First", regex="[a-z]{30}")
    count, empty = session.count_tokens("é<|done|>"), session.count_tokens()
    assert count == session.send("é<|done|>", max_tokens=1).usage.prompt_tokens == empty + 10
    assert len(session.messages) == 5


def test_counting_loads_no_weights_and_goes_on_far_past_the_context(small):
    session = mn.Session(small)
    assert session.count_tokens("a" * 200_000) == session.count_tokens() + 200_000
    assert mn.status().models == ()
    assert "far too long" in str(session.send("b" * 200_000).error)


def test_a_count_that_fails_raises(tmp_path):
    with pytest.raises(mn.ChatError, match="no chat template"):
        mn.Session(write_model(tmp_path, template=None)).count_tokens()


def test_by_default_an_overflow_still_fails(small):
    assert f"is {CONTEXT}" in str(with_history(small, [100] * 12).send("Next").error)


def test_a_history_that_fits_is_whole_and_nothing_is_said(small):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert "[1]" in seen(small, with_history(small, [100] * 10).send("Next", max_tokens=5, **DROP))
    assert said == []


def test_the_oldest_turns_go_whole_but_the_system_prompt_stays_and_the_user_is_told(small):
    session = with_history(small, [100] * 12)
    with pytest.warns(RuntimeWarning, match="did not see the 6 oldest messages"):
        prompt = seen(small, reply := session.send("Next", max_tokens=5, **DROP))
    assert prompt.startswith("<|go|>s\nRules<|done|><|go|>u\n[4]") and "[12]" in prompt
    assert (reply.turn, reply.dropped_messages, len(session.messages)) == (13, 6, 27)


def test_most_turns_still_reuse_their_prefix(small):
    session, sizes, usages = mn.Session(small, system="Rules"), random.Random(0), []
    for number in range(100):
        usages.append(session.send(f"[{number}]".ljust(sizes.randint(5, 50), "q"), regex="[a-z]{4}", **DROP).usage)
    later = usages[30:]
    assert sum(usage.cached_tokens > 0.8 * usage.prompt_tokens for usage in later) > 0.85 * len(later)
    assert all(CONTEXT / 3 < usage.prompt_tokens <= CONTEXT * 3 / 4 for usage in later)


@pytest.mark.parametrize(
    ("sizes", "question", "first"),
    [([100, 100, 100, 600], 400, "[4]"), ([50] * 5, 1000, "[3]"), ([500_000, 50], 50, "[2]"), ([50], 1150, "Next")],
)
def test_uneven_turns_keep_the_latest_that_fit(small, sizes, question, first):
    reply = with_history(small, sizes).send("Next".ljust(question, "q"), max_tokens=5, **DROP)
    assert seen(small, reply).startswith(f"<|go|>s\nRules<|done|><|go|>u\n{first}")


def test_messages_that_have_no_answer_go_too(small):
    session = mn.Session(small)
    for number in range(30):
        session.add("user", f"[{number}]".ljust(100, "q"))
    prompt = seen(small, reply := session.send("Next", max_tokens=5, **DROP))
    assert prompt.startswith(f"<|go|>u\n[{reply.dropped_messages}]") and "[29]" in prompt


def test_labels_are_left_only_the_room_that_they_need(small):
    reply = with_history(small, [100] * 10).send("Next", among=["a", "b"], **DROP)
    assert "[1]" in seen(small, reply)


def test_a_saved_sweep_keeps_what_each_row_did_not_see(small, tmp_path):
    sweep = with_history(small, [100] * 10).sweep("{{ 'q' * n }}", {"n": [1, 200]}, max_tokens=5, **DROP)
    sweep.save(tmp_path / "sweep.json")
    assert list(mn.Sweep.load(tmp_path / "sweep.json").to_pandas().dropped_messages) == [0, 6]


def test_a_question_that_cannot_fit_alone_fails(small):
    assert "Shorten it" in str(with_history(small, [50]).send("q" * CONTEXT, **DROP).error)


def test_the_count_follows_the_default(small):
    mn.configure(**DROP)
    session = with_history(small, [100] * 30)
    assert session.count_tokens("Next") == session.send("Next", regex="a").usage.prompt_tokens < CONTEXT


def test_a_recording_keeps_counts_and_what_was_dropped(small, tmp_path):
    results = []
    for mode in ("auto", "verify", "replay"):
        runtime.shut_down()
        mn.record(tmp_path / "replies.jsonl", mode)
        session = with_history(small, [100] * 12)
        with pytest.warns(RuntimeWarning, match="6 oldest"):
            results.append((session.count_tokens("Next"), session.send("Next", max_tokens=5, **DROP).text))
    assert results == [results[0]] * 3 and results[0][0] > CONTEXT and runtime.router.started_engine is None
