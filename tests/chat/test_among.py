"""`among` as users meet it: its options, and the reply."""

import math

import pytest

import mlx_notebook as mn
from mlx_notebook.protocol.backend import Capabilities, Feature
from mlx_notebook.protocol.request import Options


def test_the_reply_is_the_likeliest_text_and_enters_the_history(engine):
    engine.manual = True
    session = mn.Session()
    reply = session.send("Which?", among=["a", "b", "a", "c"])
    # These are far too small for exp(), and their shares are still 1 to 3.
    engine.calls[0].score([-2000, -2000 + math.log(3), -math.inf])
    assert reply.probs == pytest.approx({"a": 0.25, "b": 0.75, "c": 0}) and list(reply.probs) == ["a", "b", "c"]
    assert (reply.text, reply.value, reply.finish_reason, session.messages[-1]["content"]) == ("b", "b", "stop", "b")


def test_only_a_finished_reply_with_among_has_probs(engine):
    session = mn.Session()
    pytest.raises(mn.ChatError, getattr, session.send("a", choice=["a"]), "probs").match("Only a reply with among")
    pytest.raises(mn.ChatError, getattr, session.send("FAIL", among=["a"]), "probs").match("It broke")
    engine.manual = True
    (stopped := session.send("a", among=["a"])).cancel()
    pytest.raises(mn.ChatError, getattr, stopped, "probs").match("cancelled")


@pytest.mark.parametrize(
    "option",
    [
        {"temp": 0.7},
        {"top_p": 0.9},
        {"top_k": 3},
        {"min_p": 0.1},
        {"repetition_penalty": 1.2},
        {"seed": "random"},
        {"max_tokens": 1},
        {"stop": "x"},
        {"think": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_cannot_apply_is_refused_but_as_a_default_is_left_out(engine, option):
    with pytest.raises(mn.ChatError, match=f"so {next(iter(option))} would have no effect"):
        mn.Session().send("a", among=["a", "b"], **option)
    mn.configure(**option)
    mn.Session().send("a", among=["a", "b"], temp=0)
    assert [call.request.options for call in engine.calls] == [Options(among=("a", "b"))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"among": []}, "at least one text"),
        ({"among": ["a", ""]}, "not empty"),
        ({"among": ["a", "\ud800"]}, "valid Unicode"),
        ({"among": list(map(str, range(1001)))}, "at most 1,000 different texts"),
        ({"among": ["a"], "choice": ["a"]}, "choice and among cannot both"),
    ],
)
def test_bad_texts_and_a_second_constraint_are_refused(engine, options, message):
    pytest.raises(mn.ChatError, mn.Session().send, "a", **options).match(message)


def test_a_back_end_that_cannot_score_refuses_it(engine):
    engine.capabilities = Capabilities(frozenset(Feature) - {Feature.SCORES})
    pytest.raises(mn.ChatError, mn.Session().send, "a", among=["a"]).match("cannot score texts")
    assert not engine.calls
