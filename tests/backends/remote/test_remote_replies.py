"""What comes back from a server, and what is made of it."""

import json
import math
from dataclasses import astuple

import pytest
from support.mock_server import CUT, HANG, calls, chunk, error, says, usage
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.console import wording

PERSON = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"enum": ["x"]}}, "required": ["a"]}


def ask(server, items, **options):
    server.answer = lambda body: items
    return mn.Session().send("Hi", **options)


def logprobs(*texts):
    top = [{"token": "?", "logprob": -3.0}, {"token": "!", "logprob": -2.0}]
    return {"content": [{"token": text, "logprob": -0.5, "top_logprobs": top} for text in texts]}


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def test_a_conversation_goes_to_the_server_and_starts_no_engine(server):
    session = mn.Session(system="S")
    assert [session.send(text).text for text in ("one", "two")] == ["one", "two"]
    assert [message["content"] for message in server.bodies[-1]["messages"]] == ["S", "one", "one", "two"]
    assert default_runtime.router.started_engine is None


def test_what_a_server_does_not_report_is_none(server):
    reply = ask(server, says("a", "b"))
    assert (reply.text, astuple(reply.usage), reply.tokens, reply.prompt_ids) == ("ab", (None,) * 3, None, None)
    assert reply.timing.time_to_first_token > 0 and reply.timing.tokens_per_second is None
    assert wording.statistics(feed_of(reply)).startswith("first after")
    assert astuple(ask(server, [chunk("stop", content="a"), usage(7, 2)]).usage) == (7, None, 2)
    assert astuple(ask(server, [chunk("stop", content="a"), usage(7, 2, 0)]).usage) == (7, 0, 2)


def test_log_probabilities_are_read_in_the_shapes_of_both_routes(server):
    (token,) = ask(server, [chunk("stop", logprobs("a"), content="a")]).tokens
    assert (token.id, token.text, token.logprob, [each.text for each in token.top]) == (None, "a", -0.5, ["!", "?"])
    listed = {"tokens": ["b"], "token_logprobs": [-1.0], "top_logprobs": [{"b": -1.0, "c": -math.inf}]}
    server.answer = lambda body: [{"choices": [{"text": "b", "logprobs": listed, "finish_reason": "stop"}]}]
    assert [astuple(token) for token in mn.complete("Once").tokens] == [(None, "b", -1.0, ((None, "b", -1.0),))]
    assert server.bodies[-1]["prompt"] == "Once"


@pytest.mark.parametrize(("counted", "kept"), [(2, True), (4, False)])
def test_tokens_that_llama_server_has_merged_are_not_passed_off_as_whole(server, counted, kept):
    server.owner = "llamacpp"
    reply = ask(server, [chunk("stop", logprobs("龘"), content="龘"), usage(completion=counted)])
    assert (reply.tokens is not None) == kept


def test_log_probabilities_for_part_of_a_reply_are_not_passed_off_as_whole(server):
    assert (
        ask(server, [chunk(None, logprobs("Hel"), content="Hel"), chunk("stop", content="lo"), usage()]).tokens is None
    )


def test_neither_a_prefill_nor_a_buffered_stream_makes_up_a_timing(server):
    server.owner = "vllm"
    reply = ask(server, [0.2, chunk(content="a"), chunk("stop", content="b"), usage(completion=500)], prefill="So ")
    assert reply.text == "So ab" and reply.timing.time_to_first_token > 0.2 and reply.timing.tokens_per_second is None
    assert ask(server, says(), prefill="So ").text == "So "
    assert ask(server, [chunk(content="a"), 0.01, chunk("stop", content="b"), usage()]).timing.tokens_per_second > 0


def test_a_server_that_refuses_log_probabilities_is_asked_without_them(server):
    server.answer = lambda body: error(400, "logprobs is not supported") if "logprobs" in body else says("a")
    assert [mn.Session().send("Hi").text for _ in range(2)] == ["a", "a"]
    assert ["logprobs" in body for body in server.bodies] == [True, False, False]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_stays_apart_and_no_stop_string_cuts_it(server, field):
    reply = ask(server, [chunk(**{field: "Hm\nso"}), *says("\n\n", "Yes\nmore")], stop="\n")
    assert (reply.thinking, reply.text, feed_of(reply).ending.cause) == ("Hm\nso", "Yes", "stop")


@pytest.mark.parametrize("how", ["cancel", "stop string"])
def test_ending_a_reply_early_hangs_up(server, how):
    reply = ask(server, [chunk(content="a ST"), chunk(content="OP"), HANG], stop="STOP" if how != "cancel" else None)
    assert next(reply.stream()).startswith("a ")
    if how == "cancel":
        reply.cancel()
    assert reply.finish_reason == ("cancelled" if how == "cancel" else "stop") and reply.usage.prompt_tokens is None
    eventually(lambda: server.open == 0)


@pytest.mark.parametrize(
    ("ending", "problem"),
    [
        ([CUT], "cut the connection"),
        ([], "cut the reply off"),
        (["[DONE]"], "cut the reply off"),
        (['{"choices": [{"del'], "not JSON"),
        ([{"error": {"message": "out of memory"}}], "out of memory"),
        ([{"object": "error", "message": "out of memory"}, chunk("stop")], "out of memory"),
        (calls("double", "{}"), "no tool was given"),
        ([chunk("abort")], "ended the reply early"),
        ([chunk("content_filter")], "content_filter"),
        ([chunk("stop", refusal="I won't")], "refused to answer"),
        ([chunk("tool_calls")], "gave no call"),
        ([chunk("stop", content=["x"])], "OpenAI's shape"),
        (["[1]"], "OpenAI's shape"),
    ],
)
def test_a_stream_that_does_not_end_properly_is_a_failure(server, ending, problem):
    server.answer, session = lambda body: [chunk(content="Half"), 0.02, *ending], mn.Session()
    reply = session.send("Hi")
    pytest.raises(mn.ChatError, lambda: reply.text).match(problem)
    assert (reply.partial_text, session.messages, len(server.bodies)) == ("Half", [], 1)


@pytest.mark.parametrize(("limit", "note"), [(2, "--max-tokens"), (9, "server's own"), (None, "server's own")])
def test_a_reply_that_is_cut_short_names_whose_limit_it_was(server, limit, note):
    reply = ask(server, [chunk("length", content="a"), usage(completion=2)], max_tokens=limit)
    assert reply.finish_reason == "length" and note in wording.ending(feed_of(reply))


@pytest.mark.parametrize(
    ("option", "text", "finish", "fits"),
    [
        ({"schema": PERSON}, '\n{"b":"x",\n "a": 1}', "stop", True),
        ({"schema": PERSON}, '{"a": "1"}', "stop", False),
        ({"schema": PERSON}, 'Sure! {"a": 1}', "stop", False),
        ({"schema": PERSON}, "", "stop", False),
        ({"schema": PERSON}, '{"a": ', "length", True),
        ({"schema": PERSON}, "Sure", "length", False),
        ({"schema": {"type": "number"}}, "NaN", "stop", False),
        ({"schema": {"type": "string", "format": "date"}}, '"soon"', "stop", False),
        ({"schema": {"type": "number", "multipleOf": 0.01}}, "19.99", "stop", True),
        ({"schema": {"type": "number", "multipleOf": 0.01}}, "19.995", "stop", False),
        ({"schema": {"type": "string", "pattern": r"^\p{L}+\n$"}}, r'"\u00e9\n"', "stop", True),
        ({"schema": {"type": "string", "pattern": "b"}}, '"abc"', "stop", True),
        ({"schema": {"type": "string", "pattern": "^([a-z]+ ?)*$"}}, f'"{"a" * 80}!"', "stop", False),
        ({"regex": "[a-é]{2}"}, "aé", "stop", True),
        ({"regex": "[a-é]{2}"}, "aé\n", "stop", False),
        ({"regex": "[a-é]{2}"}, "a", "stop", False),
        ({"regex": "[a-é]{2}"}, "a", "length", True),
        ({"choice": ["yes", "no"]}, "no", "stop", True),
        ({"choice": ["yes", "no"]}, "nope", "stop", False),
    ],
)
def test_a_constrained_reply_is_checked_on_arrival(server, option, text, finish, fits):
    server.owner = "vllm"
    reply = ask(server, says(text, finish=finish), **option)
    assert (reply.error is None) if fits else f"did not hold the reply to --{min(option)}" in str(reply.error)


def test_a_turn_with_tools_runs_them_here_and_counts_every_step(server):
    steps = [[*calls("double", '{"n": 21}')[:-1], usage(7, 5)], [*says("42")[:-1], usage(20, 2, 7)]]
    server.answer = lambda body: steps.pop(0)
    reply = mn.Session().send("Hi", tools=[double], require_tool=True)
    assert (reply.text, reply.tool_calls[0].result, astuple(reply.usage)) == ("42", "42", (20, 7, 7))
    first, second = server.bodies
    assert (first["tool_choice"], first["tools"][0]["function"]["name"]) == ("required", "double")
    assert second["messages"][1]["tool_calls"][0]["id"] == second["messages"][2]["tool_call_id"] == "call00001"
    assert "tool_choice" not in second


def test_a_missing_or_damaged_call_is_a_failure(server):
    assert "ignored --require-tool" in str(ask(server, says("No"), tools=[double], require_tool=True).error)
    assert "no JSON object: double({n: 1)" in str(ask(server, calls("double", "{n: 1"), tools=[double]).error)


@pytest.mark.parametrize("shows_tools", [True, False])
def test_tools_that_the_servers_template_ignores_are_not_dropped_in_silence(server, shows_tools):
    server.owner = "llamacpp"
    server.answer = lambda body: [chunk("stop", content="Hi"), usage(7 + (shows_tools and "tools" in body))]
    errors = [mn.Session().send("Hi", tools=[double]).error for _ in range(2)]
    assert (errors, len(server.bodies)) == ([None] * 2, 3) if shows_tools else "left the tools out" in str(errors[1])


def test_a_server_that_answers_with_another_model_says_so_on_the_reply_and_the_sweep(server):
    server.owner = "llamacpp"
    with pytest.warns(RuntimeWarning, match="answered with m"):
        assert (reply := ask(server, says("a"), model="big")).text == "a"
    assert "answered with m." in wording.ending(feed_of(reply))
    runs = mn.Session().sweep("Hi", {"name": ["m", "big"]}, model="{{ name }}")
    with pytest.warns(Warning) as warned:
        assert list(runs.to_pandas().answered_by) == ["m", "m"]
    assert [str(warning.message)[:26] for warning in warned] == ["For big: The server has no"]


def test_a_count_is_the_servers_own(server):
    server.answer = lambda body: [chunk("length", content="a"), usage(len(json.dumps(body["messages"])))]
    assert mn.Session().count_tokens("Hi") == len('[{"role": "user", "content": "Hi"}]')
    server.answer = lambda body: says("a")
    pytest.raises(mn.ChatError, mn.Session().count_tokens, "Hi").match("does not report")
