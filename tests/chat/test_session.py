import asyncio
import threading

import pytest

import mlx_notebook as mn
from mlx_notebook.protocol.messages import to_json


def contents(session):
    return [message["content"] for message in session.messages]


def test_a_turn_starts_when_its_parent_commits_and_other_sessions_run_at_once(engine):
    engine.manual = True
    session = mn.Session("m", system="S")
    first, second = session.send("one"), session.send("two")
    mn.Session("m").send("apart")
    assert [call.contents for call in engine.calls] == [["S", "one"], ["apart"]]
    engine.calls[0].finish("ONE")
    assert engine.calls[2].contents == ["S", "one", "ONE", "two"]
    assert (first.done, second.done, first.turn, second.turn, second.model) == (True, False, 1, 2, "m")


def play(session):
    session.send("a")
    session.add("user", "note")
    fork = session.fork()
    session.send("b", system="later", temp=0.5)
    session.undo()
    mn.configure(max_tokens=7)
    session.send("c")
    fork.send("d", once=True)
    session.reset()
    session.send("e")
    mn.configure(max_tokens=None)


def test_calls_make_the_same_requests_whether_or_not_replies_are_pending(engine):
    play(mn.Session("m"))
    at_once, engine.calls, engine.manual = [call.request for call in engine.calls], [], True
    play(mn.Session("m"))
    for call in engine.calls:
        call.echo(0)
    assert sorted(map(repr, at_once)) == sorted(repr(call.request) for call in engine.calls)
    assert [[m.text for m in request.messages] for request in at_once] == [
        ["a"],
        ["later", "a", "a", "note", "b"],
        ["later", "a", "a", "note", "c"],
        ["a", "a", "note", "d"],
        ["e"],
    ]


def test_model_and_system_stick_and_other_options_do_not(engine):
    session = mn.Session("m", adapter_path="lora")
    session.send("a", system="S", temperature=0.3, stop="x")
    session.send("b")
    session.send("c", model="other")
    session.send("d", model="once", once=True)
    session.send("e")
    requests = [call.request for call in engine.calls]
    assert [request.model.name for request in requests] == ["m", "m", "other", "once", "other"]
    assert [request.model.adapter_path for request in requests[1:3]] == ["lora", None]
    assert [(request.options.temp, request.options.stop) for request in requests[:2]] == [(0.3, ("x",)), (0, ())]
    assert contents(session)[0] == "S"


def test_a_session_has_one_system_slot(engine):
    session = mn.Session("m", system="first")
    session.add("user", "u")
    session.add("system", "second")
    assert session.messages == [{"role": "system", "content": "second"}, {"role": "user", "content": "u"}]


def test_reading_waits_for_pending_turns(engine):
    engine.manual = True
    session = mn.Session("m")
    session.send("q")
    threading.Timer(0.05, engine.calls[0].finish, ["a"]).start()
    assert contents(session) == ["q", "a"]


@pytest.mark.parametrize("how", ["cancel", "fail"])
def test_a_lost_turn_is_not_committed_and_cancels_those_behind_it(engine, how):
    session = mn.Session("m")
    session.send("kept")
    engine.manual = True
    lost = session.send("lost", model="bad")
    session.add("user", "added")
    behind, forked = session.send("behind"), session.fork().send("forked")
    engine.calls[1].say("part")
    lost.cancel() if how == "cancel" else engine.calls[1].fail()
    assert (lost.partial_text, behind.finish_reason, forked.finish_reason) == ("part", "cancelled", "cancelled")
    assert "turn 2" in behind._feed.ending.note
    assert contents(session) == ["kept", "kept"] and len(engine.calls) == 2
    assert session.send("next").model == "m"
    if how == "cancel":
        assert (lost.text, lost.finish_reason, engine.calls[1].cancelled) == ("part", "cancelled", True)
    else:
        for read in (str, lambda reply: list(reply.stream())):
            with pytest.raises(mn.ChatError, match="It broke"):
                read(lost)


@pytest.mark.slow
def test_a_long_chain_is_cancelled_whole(engine):
    engine.manual = True
    session = mn.Session("m")
    replies = [session.send("q") for _ in range(1200)]
    replies[0].cancel()
    assert replies[-1].done and session.messages == []


def test_cancelling_a_finished_reply_does_nothing_and_a_cut_reply_is_committed(engine):
    session = mn.Session("m")
    reply = session.send("one two three", max_tokens=2)
    reply.cancel()
    assert (reply.finish_reason, contents(session)[-1]) == ("length", "one two")


def test_a_reply_streams_awaits_and_formats(engine):
    engine.pause = 0.01
    reply = mn.Session("m").send("hm ok|||one two")
    assert "running" in repr(reply)

    async def wait():
        return await reply

    assert asyncio.run(wait()) == "one two" == f"{reply}"
    assert list(reply.stream()) == ["one", " two"]
    assert (reply.thinking, reply.usage.completion_tokens) == ("hm ok", 4)
    assert reply.timing.time_to_first_token > 0 and reply.timing.tokens_per_second > 0
    assert repr(reply) == "<Reply turn 1, m, stop: 'one two'>"


def test_a_random_seed_is_reported(engine):
    replies = [mn.Session("m").send("q", seed="random", temp=1) for _ in range(3)]
    assert [reply.seed for reply in replies] == [call.request.options.seed for call in engine.calls]
    assert len({reply.seed for reply in replies}) > 1


def test_complete_takes_messages_as_they_are(engine):
    mn.configure(system="default")
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "{{ x }}"}]
    assert mn.complete(messages, model="m").text == "{{ x }}"
    assert list(map(to_json, engine.calls[0].request.messages)) == messages


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.send("q", temp=-1), "temp must be a number of 0 or more, not -1"),
        (lambda s: s.send("q", temp=float("nan")), "temp must be"),
        (lambda s: s.send("q", top_p=0), "above 0 and at most 1"),
        (lambda s: s.send("q", max_tokens=1.5), "a whole number"),
        (lambda s: s.send("q", max_token=5), "Did you mean max_tokens?"),
        (lambda s: s.send("q", stop=""), "not empty"),
        (lambda s: s.send("q", seed="lucky"), "or random"),
        (lambda s: s.send("q", regex="a", choice=["b"]), "cannot both"),
        (lambda s: s.send("q", think=True, no_think=True), "contradict"),
        (lambda s: s.send("q", schema="{}"), "JSON Schema dict"),
        (lambda s: s.send("  "), "empty"),
        (lambda s: s.send(5), "must be text"),
        (lambda s: s.send("\ud83d"), "not valid Unicode"),
        (lambda s: s.add("robot", "x"), "system, user or assistant"),
        (lambda s: s.undo(2), "the session has 1"),
        (lambda s: s.undo(-1), "0 or more"),
        (lambda s: s.send("q", once=True).value, "Only a reply with a schema"),
        (lambda s: mn.complete({"role": "user"}), "list of messages"),
        (lambda s: mn.configure(max_batch=0), "from 1 to 256"),
        (lambda s: mn.configure(cache_byte=1), "Did you mean cache_bytes?"),
    ],
)
def test_bad_input_is_explained_and_loses_nothing(engine, call, message):
    session = mn.Session("m")
    session.send("kept")
    with pytest.raises(mn.ChatError) as raised:
        call(session)
    assert message in str(raised.value)
    assert contents(session) == ["kept", "kept"]


def test_async_for_streams_without_blocking_the_loop_and_raises_a_failure(engine):
    engine.manual = True
    reply, pieces = mn.Session("m").send("q"), []

    async def read():
        async for piece in reply.stream():
            pieces.append(piece)
            asyncio.get_running_loop().call_soon(engine.calls[0].fail if piece == "b" else lambda: say("b"))

    say = engine.calls[0].say
    say("a")
    with pytest.raises(mn.ChatError, match="It broke"):
        asyncio.run(asyncio.wait_for(read(), 10))
    assert pieces == ["a", "b"]
