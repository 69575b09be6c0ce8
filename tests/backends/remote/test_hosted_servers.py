"""The servers that cannot be run here, on mocks that write and refuse as their documentation says that they do."""

import json
from contextlib import closing
from datetime import date

import pytest
from aiohttp import web
from pydantic import BaseModel
from support.mock_server import chunk, error, says

import mlx_notebook as mn
from mlx_notebook.backends.remote.backend import RemoteBackend
from mlx_notebook.backends.remote.dialects import dialect_at
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import ModelSpec, Options, Request


def add(a: int, b: int = 0):
    return a + b


def call(a, **fields):
    return {"index": 0, "function": {"name": "add", "arguments": json.dumps({"a": a})}} | fields


def calling(*chunks):
    """An answer that streams these for a question, and ends the turn after a result."""
    return lambda body: says("Done.") if body["messages"][-1]["role"] == "tool" else [*chunks, chunk("tool_calls")]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.openai.com/v1", "OpenAI"),
        ("https://openrouter.ai/api/v1", "OpenRouter"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "Gemini"),
        ("https://api.openai.com.example/v1", None),
    ],
)
def test_a_hosted_server_is_known_by_its_address(url, name):
    assert getattr(dialect_at(url), "name", None) == name


@pytest.mark.parametrize(
    ("owner", "options", "sent", "absent"),
    [
        ("library", {"think": False}, {"reasoning_effort": "none"}, "chat_template_kwargs"),
        ("organization_owner", {"repetition_penalty": 1.2}, {"repeat_penalty": 1.2, "top_k": 0}, "logprobs"),
        ("openai", {"presence_penalty": 0.5}, {"presence_penalty": 0.5}, "top_p"),
        ("deepseek", {"think": False, "temp": 1}, {"thinking": {"type": "disabled"}}, "seed"),
        ("mistralai", {"temp": 1, "seed": 4}, {"random_seed": 4}, "stream_options"),
        ("google", {"think": True}, {"reasoning_effort": "medium"}, "logprobs"),
    ],
)
def test_each_kind_gets_an_option_under_its_own_name(server, owner, options, sent, absent):
    server.owner = owner
    assert mn.Session().send("Hi", **options).text == "Hi"
    assert sent.items() <= server.bodies[0].items() and absent not in server.bodies[0]


@pytest.mark.parametrize(
    "fragments",
    [
        [call(1, id="x"), call(2, id="y")],
        [call(1), call(2)],
        [call(1, index=None), call(2, index=None)],
        [call(1) | {"function": {"name": "add", "arguments": {"a": 1}}}, call(2, index=1)],
        [{"index": 0, "id": "x", "function": {"name": "add", "arguments": '{"a":'}}]
        + [{"index": 0, "id": "x", "function": {"name": "add", "arguments": "1}"}}, call(2, id="y")],
    ],
)
def test_calls_are_told_apart_however_they_are_numbered(server, fragments):
    server.answer = calling(*(chunk(tool_calls=[each]) for each in fragments))
    assert [each.result for each in mn.Session().send("Add.", tools=[add]).tool_calls] == ["1", "2"]


def test_a_call_with_no_arguments_does_not_take_the_next_ones(server):
    def now():
        return "noon"

    server.answer = calling(chunk(tool_calls=[{"index": 0, "function": {"name": "now", "arguments": ""}}, call(1)]))
    assert [each.result for each in mn.Session().send("Add.", tools=[now, add]).tool_calls] == ["noon", "1"]


def test_a_daily_limit_that_names_a_short_wait_is_waited_for(server):
    answers = iter([error(429, "Too many tokens per day.", **{"retry-after-ms": "10"}), says("A")])
    server.answer = lambda body: next(answers)
    assert mn.Session().send("Hi").text == "A"


THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning": "Hm.", "reasoning_content": "Hm.", "content": "A"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}], "content": [{"type": "text", "text": "A"}]},
        {"content": [THINKING_PART, {"type": "text", "text": "A"}]},
    ],
)
def test_reasoning_is_read_once_under_any_name(server, delta):
    server.answer = lambda body: [chunk(**delta), chunk("stop")]
    reply = mn.Session().send("Hi")
    assert (reply.thinking, reply.text) == ("Hm.", "A")


SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
BLOCK = {"type": "reasoning.text", "index": 0}
ATTACHING = {
    "DeepSeek": ([chunk(reasoning_content="Hm."), chunk(tool_calls=[call(1)])], '"reasoning_content": "Hm."'),
    "Gemini": ([chunk(tool_calls=[call(1, **SIGNED)])], json.dumps(SIGNED)[1:-1]),
    "Mistral": ([chunk(content=[THINKING_PART]), chunk(tool_calls=[call(1)])], json.dumps([THINKING_PART])),
    "OpenRouter": (
        [chunk(reasoning_details=[BLOCK | each]) for each in ({"text": "H"}, {"text": "m."}, {"signature": "c2ln"})]
        + [chunk(tool_calls=[call(1)])],
        json.dumps([BLOCK | {"text": "Hm.", "signature": "c2ln"}]),
    ),
}


@pytest.mark.parametrize("kind", ATTACHING)
def test_what_came_with_a_call_goes_back_also_after_a_replay_and_a_load(server, tmp_path, kind):
    chunks, wanted = ATTACHING[kind]
    server.answer = calling(*chunks)
    for mode in ("auto", "replay"):
        mn.record(tmp_path / "replies.jsonl", mode)
        assert (session := mn.Session()).send("Add.", tools=[add]).text == "Done."
    mn.record(None)
    session.save(tmp_path / "session.json")
    server.answer = lambda body: says("Yes.")
    assert mn.Session.load(tmp_path / "session.json").send("Sure?", tools=[add], base_url=server.url).text == "Yes."
    assert [wanted in json.dumps(body["messages"][1]) for body in server.bodies[1:]] == [True, True]
    assert session.send("Sure?", model="another").text and "c2ln" not in json.dumps(server.bodies[-1])


def test_a_refusal_that_can_be_mended_is_met_once(server):
    def answer(body):
        if "max_tokens" in body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return error(400, "logprobs are not supported with this model.") if "logprobs" in body else says("A")

    server.answer = answer
    assert [mn.Session().send(text, max_tokens=9).text for text in "12"] == ["A", "A"]
    assert len(server.bodies) == 4 and server.bodies[-1]["max_completion_tokens"] == 9


def test_a_refusal_of_what_the_user_asked_for_is_not_mended(server):
    server.answer = lambda body: error(400, "top_p is not supported.") if "top_p" in body else says("A")
    assert "top_p is not supported" in str(mn.Session().send("Hi", top_p=0.5).error)


def test_a_refusal_of_our_temperature_says_what_to_give(server):
    server.answer = lambda body: error(400, "'temperature' does not support 0 with this model.")
    assert "Give --temp 1" in str(mn.Session().send("Hi").error)


def test_openai_gets_a_strict_schema(server):
    class Person(BaseModel):
        name: str
        age: int = 0

    server.owner, server.answer = "openai", lambda body: says('{"name": "A", "age": 3}')
    assert mn.Session().send("Hi", schema=Person).value == Person(name="A", age=3)
    sent = server.bodies[0]["response_format"]["json_schema"]
    assert (sent["strict"], sent["schema"]["required"]) == (True, ["name", "age"])


@pytest.mark.parametrize(
    ("status", "said", "words"),
    [
        (
            429,
            {"error": {"message": "Check your plan.", "code": "insufficient_quota"}},
            "quota is spent.*Check your plan",
        ),
        (402, {"error": {"message": "Insufficient Balance"}}, "quota is spent.*Insufficient Balance"),
        (400, [{"error": {"message": "Unknown name"}}], "400: Unknown name"),
        (422, {"detail": [{"loc": ["body", "seed"], "msg": "Not permitted"}]}, "body.seed: Not permitted"),
        (400, {"error": {"message": "Provider error", "metadata": {"raw": "Too long"}}}, "Provider error: Too long"),
    ],
)
def test_an_error_comes_at_once_with_the_servers_own_cause(server, status, said, words):
    server.answer = lambda body: web.json_response(said, status=status)
    with pytest.raises(mn.ChatError, match=words):
        _ = mn.Session().send("Hi").text
    assert len(server.bodies) == 1


def test_an_address_that_includes_the_route_says_so(server):
    with pytest.raises(mn.ChatError, match="Remove its /chat/completions"):
        mn.Session().send("Hi", base_url=f"{server.url}/chat/completions")


def test_status_names_each_server_that_was_asked(server):
    server.owner = "library"
    assert mn.Session().send("Hi").text
    assert [(each.base_url, each.kind, each.requests) for each in mn.status().servers] == [(server.url, "Ollama", 0)]


@pytest.mark.parametrize(("value", "problem"), [(float("inf"), "NaN or infinity"), ("\ud83d", "a lone surrogate")])
def test_a_request_that_json_cannot_hold_is_not_blamed_on_the_server(server, value, problem):
    server.owner, options, feed = "vllm", Options(template_args={"limit": value}), Feed()
    request = Request(ModelSpec("m", base_url=server.url), (Message.of("user", "Hi"),), options, date(2031, 3, 4))
    with closing(RemoteBackend(max_open=1)) as backend:
        backend.submit(request, feed.push)
        assert f"was not sent, as it holds {problem}" in str(feed.wait().error) and not server.bodies
