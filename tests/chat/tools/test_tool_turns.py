"""A turn with tools is one turn: in the history, in files, in sweeps and in recordings."""

import asyncio
import json
import threading
import time

import pytest
from PIL import Image
from support.needs import REPOSITORY

import mlx_notebook as mn

ADD = 'CALL add {"a": 1, "b": 2}'


def add(a: int, b: int):
    """Add two numbers."""
    return a + b


def openai_call(number, arguments='{"a": 1, "b": 2}'):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "add", "arguments": arguments}}


def test_the_history_has_openais_shapes_and_the_turn_has_one_number(engine):
    session = mn.Session()
    reply = session.send(f'Wait.\n{ADD}\nCALL add {{"a": 3, "b": 4}}', tools=[add], require_tool=True)
    assert (reply.text, "".join(reply.stream()), reply.finish_reason) == ("Wait.\n\n7", "Wait.\n\n7", "stop")
    assert session.messages[1:] == [
        {"role": "assistant", "content": "Wait.", "tool_calls": [openai_call(1), openai_call(2, '{"a": 3, "b": 4}')]},
        {"role": "tool", "content": "3", "tool_call_id": "call00001"},
        {"role": "tool", "content": "7", "tool_call_id": "call00002"},
        {"role": "assistant", "content": "7"},
    ]
    assert [call.request.requires_call for call in engine.calls] == [True, False]
    assert session.fork().send("Next").turn == 2
    assert mn.complete([*session.messages, {"role": "user", "content": "Next"}]).turn == 2
    assert engine.calls[-1].contents == engine.calls[-2].contents
    session.undo()
    assert session.messages == []


def test_tools_hold_until_they_are_replaced_or_the_session_is_reset(engine):
    def other(): ...

    session = mn.Session()
    for options in ({"tools": [add]}, {}, {"tools": [other], "once": True}, {}, {"tools": other}, {"tools": []}, {}):
        assert session.send("Hi", **options).text
    assert session.send("Hi", tools=[add]).text
    session.reset()
    assert session.send("Hi").text
    offered = ["".join(tool.name for tool in call.request.tools) for call in engine.calls]
    assert offered == ["add", "add", "other", "add", "other", "", "", "add", ""]


@pytest.mark.parametrize(("options", "rounds"), [({}, 8), ({"max_steps": 2}, 2)])
def test_a_model_that_keeps_calling_runs_out_of_steps(engine, options, rounds):
    session = mn.Session()
    reply = session.send(f"{ADD}\nAGAIN", tools=[add], **options)
    assert (len(reply.tool_calls), reply.finish_reason) == (rounds, "length")
    assert [message["role"] for message in session.messages] == ["user", *["assistant", "tool"] * rounds, "assistant"]
    assert "tool_calls" not in session.messages[-1]


def test_send_returns_at_once_and_a_cancelled_turn_runs_no_further_call(engine):
    entered, release, ran = threading.Event(), threading.Event(), []

    def slow():
        ran.append(threading.current_thread())
        entered.set()
        release.wait(10)

    session = mn.Session()
    reply = session.send("CALL slow {}\nCALL slow {}", tools=[slow])
    assert entered.wait(10) and not reply.done
    reply.cancel()
    release.set()
    ran[0].join(10)
    assert (len(ran), len(engine.calls), session.messages, reply.tool_calls[0].result) == (1, 1, [], None)


def test_cancelling_a_turn_cancels_its_asynchronous_tool(engine):
    entered, cancelled = threading.Event(), threading.Event()

    async def forever():
        try:
            entered.set()
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    reply = mn.Session().send("CALL forever {}", tools=[forever])
    assert entered.wait(10)
    reply.cancel()
    assert cancelled.wait(10)


def test_a_later_step_that_fails_fails_the_turn(engine):
    def get():
        return "FAIL"

    session = mn.Session()
    reply = session.send("CALL get {}", tools=[get])
    assert "It broke" in str(reply.error) and session.messages == [] and reply.tool_calls[0].result == "FAIL"


def test_a_tool_may_ask_a_model_but_never_waits_for_its_own_turn(engine):
    session, sent = mn.Session(), threading.Event()

    def ask(how: str):
        sent.wait(10)
        ways = {"other": lambda: mn.Session().send(ADD, tools=[add]), "own": lambda: session.send("Hi").text}
        return ways.get(how, lambda: session.messages)()

    reply = session.send("\n".join(f'CALL ask {{"how": "{how}"}}' for how in ("other", "own", "read")), tools=[ask])
    sent.set()
    other, *own = reply.tool_calls
    assert other.result == "3" and ["cannot wait for the turn" in each.error for each in own] == [True, True]


def test_a_saved_session_loads_whole_runs_nothing_and_says_that_it_has_no_tools(engine, tmp_path):
    session = mn.Session()
    session.send(ADD, tools=[add])
    session.send("Thanks")
    for _ in range(2):
        session.save(tmp_path / "a.json")
    loaded = mn.Session.load(tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["version"] == 2
    assert loaded.messages == session.messages and len(engine.calls) == 3
    with pytest.warns(RuntimeWarning, match="saved with the tools add"):
        assert loaded.send(ADD).tool_calls == []
    reply = loaded.send(ADD, tools=[add])
    assert (reply.turn, reply.tool_calls[0].result) == (4, "3")
    loaded.undo(4)
    assert loaded.messages == []


def test_the_fixture_of_session_format_2_loads(engine):
    session = mn.Session.load(REPOSITORY / "tests/fixtures/session-v2.json")
    with pytest.warns(RuntimeWarning):
        assert session.send("Hi").turn == 3
    _, step, result, _, pictured, *_ = engine.calls[0].request.messages
    assert (step.calls[0].arguments, result.result.call_id, result.text) == ('{"a": 1, "b": 2}', "call00001", "3")
    assert pictured.shown == "[image, 3 × 2]What is this?"
    assert pictured.images[0].to_pillow().tobytes() == Image.new("RGB", (3, 2), "red").tobytes()


def test_the_fixture_of_sweep_format_2_loads():
    (row,) = mn.Sweep.load(REPOSITORY / "tests/fixtures/sweep-v2.json").to_pandas().itertuples()
    assert [(call.name, call.arguments, call.result) for call in row.tool_calls] == [("add", {"a": 1, "b": 2}, "3")]
    assert row.photo.tobytes() == Image.new("RGB", (3, 2), "red").tobytes()


def test_an_openai_transcript_with_calls_loads_as_one_turn(engine, tmp_path):
    messages = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": None, "tool_calls": [openai_call(1, {"a": 1, "b": 2})]},
        {"role": "tool", "tool_call_id": "call00001", "name": "add", "content": [{"type": "text", "text": "3"}]},
        {"role": "assistant", "content": "3."},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"messages": messages, "tools": [{"type": "function"}]}))
    with pytest.warns(RuntimeWarning, match="definitions of tools were left out"):
        session = mn.Session.load(tmp_path / "a.json")
    assert session.messages[1]["tool_calls"] == [openai_call(1)] and session.messages[2]["content"] == "3"
    session.undo()
    assert session.messages == []


def test_a_sweep_compares_tools_runs_one_call_at_a_time_and_saves(engine, tmp_path):
    running, most = [], []

    def subtract(a: int, b: int):
        running.append(a)
        time.sleep(0.002)
        most.append(len(running))
        return running.pop() - b

    def sweep():
        template, each = 'CALL subtract {"a": {{ n }}, "b": 1}', {"n": range(6), "tool": [add, subtract]}
        return session.sweep(
            template, each, tools="{{ tool }}", expect=lambda reply, row: not reply.tool_calls[0].error
        )

    session = mn.Session()
    runs = sweep()
    assert (runs.compare().fixed, most, len(engine.calls)) == (6, [1] * 6, 24)
    assert sweep().pass_rate == 0.5 and (len(most), len(engine.calls)) == (12, 24)
    runs.save(tmp_path / "runs.json")
    with pytest.warns(UserWarning, match="saved as text"):
        loaded = mn.Sweep.load(tmp_path / "runs.json")
    assert [reply.tool_calls for reply in loaded] == list(runs.to_pandas()["tool_calls"]) and runs[5].text == "1"
    assert runs.then('CALL subtract {"a": 9, "b": 1}')[1].text == "8"
    with pytest.warns(RuntimeWarning, match="saved with the tools"):
        assert [reply.turn for reply in loaded.then("Next") if reply.text] == [2] * 12


def test_under_replay_the_functions_run_and_a_changed_result_is_a_miss(engine, tmp_path):
    stock, asked = {"tea": 3}, []

    def count(item: str):
        asked.append(item)
        return f"{stock[item]} boxes left"

    def ask():
        return mn.Session("m").send('CALL count {"item": "tea"}', tools=[count])

    mn.record(tmp_path / "r.jsonl", "auto")
    recorded = ask().tool_calls
    mn.record(tmp_path / "r.jsonl", "replay")
    assert (ask().tool_calls, asked, len(engine.calls)) == (recorded, ["tea", "tea"], 2)
    stock["tea"] = 2
    miss = str(ask().error)
    assert "-tool's result: 3 boxes left\n+tool's result: 2 boxes left" in miss and "only follows" not in miss
    count.__doc__ = "Count the stock."
    assert "Count the stock." in str(ask().error)
