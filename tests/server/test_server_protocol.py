"""The endpoint through real clients."""

import json
from unittest.mock import Mock

import chatlas
import openai
import pytest
from pydantic import BaseModel
from support.needs import SMOL

import mlx_notebook as mn
from mlx_notebook.backends.recording import environment

ADD = {
    "type": "function",
    "function": {"name": "add", "parameters": {"properties": {"a": {"type": ["integer", "null"]}}}},
}
CALLS = 'CALL add {"a": 1}\nCALL add {"a": 2}'


def ask(client, text="one two three", **parameters):
    return client.chat.completions.create(
        **{"model": "m", "messages": [{"role": "user", "content": text}]} | parameters
    )


@pytest.mark.parametrize(
    ("text", "parameters", "content", "reason"),
    [
        ("Hmm.|||one two", {"logprobs": True, "top_logprobs": 1}, "one two", "stop"),
        ("one two three", {"max_completion_tokens": 2, "n": 2}, "one two", "length"),
        ("one two three", {"stop": " two"}, "one", "stop"),
        (CALLS, {"tools": [ADD]}, None, "tool_calls"),
    ],
)
def test_a_stream_adds_up_to_the_whole_response(engine, client, text, parameters, content, reason):
    from openai.lib.streaming.chat import ChatCompletionStreamState

    whole, state = ask(client, text, **parameters), ChatCompletionStreamState()
    engine.pause = 0.005
    for chunk in ask(client, text, stream=True, stream_options={"include_usage": True}, **parameters):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert streamed.usage == whole.usage and len(streamed.choices) == len(whole.choices) == parameters.get("n", 1)
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        for choice in (one, other):
            calls = [call.function.arguments for call in choice.message.tool_calls or []]
            assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", content, reason)
            assert calls == ['{"a": 1}', '{"a": 2}'] * (content is None)
            assert getattr(choice.message, "reasoning_content", "") == text.rpartition("|||")[0]
            if "logprobs" in parameters:
                tokens = [(each.token, each.logprob, len(each.top_logprobs)) for each in choice.logprobs.content]
                assert tokens == [("one", -0.5, 1), (" two", -0.5, 1)]


def test_parameters_reach_the_engine_and_the_notebooks_defaults_do_not(engine, client):
    mn.configure(system="Be brief.", max_tokens=1, temp=2)
    ask(client, temperature=0.5, top_p=0.9, seed=7, n=2, user="me", frequency_penalty=0, extra_body={"top_k": 3})
    options = [call.request.options for call in engine.calls]
    assert [(each.temp, each.top_p, each.top_k, each.seed, each.max_tokens) for each in options] == [
        (0.5, 0.9, 3, seed, None) for seed in (7, 8)
    ]
    assert engine.calls[0].contents == ["one two three"]


def test_a_model_that_the_user_has_only_on_another_server_is_not_offered(engine, client, monkeypatch):
    monkeypatch.setitem(mn.sessions, "here", mn.Session("small"))
    monkeypatch.setitem(mn.sessions, "there", mn.Session("huge", base_url=str(client.base_url)))
    assert {"small", "huge"} & {model.id for model in client.models.list()} == {"small"}


def test_a_repeated_request_with_no_seed_gets_new_samples(engine, client):
    for text, count in [("a", 2), ("b", 1), ("a", 1)]:
        ask(client, text, temperature=1, n=count)
    mn.serve()
    ask(client, "a", temperature=1, stop="random")
    ask(client, "a", temperature=1)
    assert [call.request.options.seed for call in engine.calls] == [0, 1, 0, 2, 0, 0]


@pytest.mark.parametrize(
    ("choice", "shown", "is_required"),
    [
        ("none", [], False),
        ("required", ["add", "sub"], True),
        ({"type": "function", "function": {"name": "sub"}}, ["sub"], True),
    ],
)
def test_tool_choice(engine, client, choice, shown, is_required):
    answer = ask(
        client,
        CALLS,
        tools=[ADD, {"type": "function", "function": {"name": "sub"}}],
        tool_choice=choice,
        parallel_tool_calls=False,
    )
    request = engine.calls[0].request
    assert ([tool.name for tool in request.tools], request.requires_call) == (shown, is_required)
    assert len(answer.choices[0].message.tool_calls or []) == is_required


@pytest.mark.parametrize(
    "parameters",
    [
        {"frequency_penalty": 2.5},
        {"logit_bias": {"1": 5}},
        {"reasoning_effort": "heroic"},
        {"temperature": -1},
        {"seed": "random"},
        {"n": 17},
        {"max_tokens": 6, "max_completion_tokens": 2},
        {"stop": ":", "response_format": {"type": "json_object"}},
        {"stream_options": {"includeUsage": True}},
        {"top_logprobs": 6, "logprobs": True},
        {"top_logprobs": 2},
        {"response_format": {"type": "yaml"}},
        {"structured_outputs": {"grammar": "root ::= x"}},
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"tool_choice": "required"},
        {"tools": [ADD, ADD]},
        {"tools": [{"type": "web_search"}]},
        {"messages": []},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]}
            ]
        },
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_what_cannot_be_honoured_is_refused_by_name(engine, client, parameters):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, extra_body=parameters)
    assert (refusal.value.param, refusal.value.type, engine.calls) == (
        next(iter(parameters)),
        "invalid_request_error",
        [],
    )


def test_a_failure_is_an_error_and_never_a_short_reply(engine, client):
    with pytest.raises(openai.InternalServerError, match="It broke"):
        ask(client, "one FAIL")
    engine.pause = 0.1
    stream = ask(client, "one two FAIL", stream=True)
    with pytest.raises(openai.APIError, match="It broke"):
        list(stream)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_plain_completion(engine, client):
    (choice,) = client.completions.create(model="m", prompt=["a b"], logprobs=2).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("a b", ["a", " b"], [3, 4])
    assert (engine.calls[0].request.options.task, engine.calls[0].request.options.max_tokens) == ("continue", 16)
    assert (
        "".join(chunk.choices[0].text for chunk in client.completions.create(model="m", prompt="a b", stream=True))
        == "a b"
    )


def test_chatlas_streams_and_runs_its_own_tools(engine, server):
    def add(a: int):
        """Add one."""
        return a + 1

    chat = chatlas.ChatOpenAICompletions(
        base_url=server.base_url, api_key=server.api_key, model="m", system_prompt="Be brief."
    )
    chat.register_tool(add)
    assert "".join(chat.stream("one two")) == "one two"
    assert str(chat.chat('CALL add {"a": 41}', echo="none")) == "42"


def test_a_clients_requests_are_recorded_and_replay_with_no_model(engine, client, tmp_path):
    mn.record(tmp_path / "r.jsonl", "auto")
    recorded = ask(client, CALLS, tools=[ADD], logprobs=True).choices
    mn.record(tmp_path / "r.jsonl", "replay")
    mn.configure(model=None)
    mn.serve()  # as Run All does
    assert ask(client, CALLS, tools=[ADD], logprobs=True).choices == recorded and len(engine.calls) == 1
    with pytest.raises(openai.BadRequestError, match="not in r.jsonl"):
        ask(client, "Something else", stream=True)


def test_ci_hears_of_a_miss_that_the_client_catches_and_of_a_stream_that_it_leaves(
    engine, client, server, tmp_path, monkeypatch
):
    monkeypatch.setenv(environment.JOURNAL, str(journal := tmp_path / "journal"))
    (tmp_path / "r.jsonl").touch()
    mn.record(tmp_path / "r.jsonl", "replay")
    pytest.raises(openai.BadRequestError, ask, client)
    mn.record(tmp_path / "r.jsonl", "auto")
    engine.pause = 0.05
    with ask(client, "word " * 500, stream=True) as stream:
        next(stream)
    server.close()
    assert "not in r.jsonl" in journal.read_text() and "will miss in CI" in journal.read_text()


def test_the_real_model_shares_its_cache_and_keeps_to_schemas(smol, client):
    class City(BaseModel):
        is_capital: bool

    assert SMOL in [model.id for model in client.models.list()]
    session = mn.Session(smol)
    reply = session.send("What is the capital of France?", max_tokens=8)
    answer = ask(client, model=smol, messages=session.messages[:1], max_tokens=8, logprobs=True)
    assert (
        answer.choices[0].message.content
        == reply.text
        == "".join(each.token for each in answer.choices[0].logprobs.content)
    )
    assert answer.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1
    assert isinstance(
        client.chat.completions.parse(model=smol, messages=session.messages[:1], response_format=City)
        .choices[0]
        .message.parsed,
        City,
    )
    call = (
        ask(client, "Add 5.", model=smol, tools=[ADD], tool_choice="required", max_tokens=60)
        .choices[0]
        .message.tool_calls[0]
    )
    assert call.function.name == "add" and json.loads(call.function.arguments).keys() <= {"a"}
    with pytest.raises(openai.BadRequestError, match="context"):
        ask(client, model=smol, max_tokens=10**6, stream=True)


def test_no_two_calls_have_one_id(engine, client):
    answers = [ask(client, text, tools=[ADD], n=2) for text in (CALLS, CALLS, f"Other. {CALLS}")]
    ids = [call.id for answer in answers for choice in answer.choices for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids) == 12


def test_a_name_is_shown_only_where_several_speakers_share_a_role(engine, client):
    said = [("user", "a"), ("assistant", "helper"), ("user", "b")]
    ask(client, messages=[{"role": role, "name": name, "content": "Hi"} for role, name in said])
    assert engine.calls[0].contents == ["a: Hi", "Hi", "b: Hi"]


def test_a_list_of_prompts_gives_each_ones_choices_in_turn(engine, client):
    answer = client.completions.create(model="m", prompt=["one", "two"], n=2)
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(["one", "one", "two", "two"]))


def test_penalties_and_the_reasoning_effort_reach_the_engine(engine, client):
    for effort in ("none", "high"):
        ask(client, presence_penalty=0.5, frequency_penalty=-1, reasoning_effort=effort)
    off, high = (call.request.options for call in engine.calls)
    assert (off.presence_penalty, off.frequency_penalty, off.template_args["enable_thinking"]) == (0.5, -1, False)
    assert (high.template_args["enable_thinking"], high.template_args["reasoning_effort"]) == (True, "high")


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_json_lacks_is_a_bad_request(engine, client, number):
    body = f'{{"model": "m", "messages": [{{"role": "user", "content": "Hi"}}], "temperature": {number}}}'
    with pytest.raises(openai.BadRequestError, match="no number in JSON"):
        client.post("/chat/completions", content=body.encode(), cast_to=object)


def test_an_error_speaks_to_a_client_and_is_logged(tiny, client, monkeypatch):
    mn.configure(model=tiny)
    monkeypatch.setattr("mlx_notebook.server.errors.logger.info", log := Mock())
    with pytest.raises(openai.BadRequestError, match="send fewer messages") as refusal:
        ask(client, "x" * 5000, model=tiny)
    assert "undo" not in str(refusal.value) and "send fewer messages" in str(log.call_args)
