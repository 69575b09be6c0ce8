"""What each kind of server is sent, and what is refused."""

import json

import pytest
from PIL import Image
from support.mock_server import chunk, echo, says, usage

import mlx_notebook as mn

SAMPLING = {"temp": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "repetition_penalty": 1.2, "seed": 3}


def sent(server, owner, text="a", **options):
    server.owner, server.answer = owner, lambda body: says(text)
    assert mn.Session().send("Hi", **options).text
    return server.bodies[-1]


def look() -> str:
    """Look."""
    return ""


@pytest.mark.parametrize(
    ("owner", "options", "fields"),
    [
        ("vllm", {}, {"temperature": 0, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llamacpp", {}, {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        ("sglang", SAMPLING, {"temperature": 0.5, "top_k": 4, "min_p": 0.1, "repetition_penalty": 1.2, "seed": 3}),
        ("llamacpp", SAMPLING, {"top_p": 0.9, "repeat_penalty": 1.2, "repeat_last_n": 20}),
        ("vllm", {"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ("vllm", {"choice": ["a", "b", "a"]}, {"structured_outputs": {"choice": ["a", "b"]}}),
        ("sglang", {"choice": ["a", "b."]}, {"regex": r"(a|b\.)"}),
        ("llamacpp", {"choice": ["a", 'é"\\\f']}, {"grammar": r'root ::= "a" | "é\"\\\x0c"'}),
        ("vllm", {"prefill": "So"}, {"continue_final_message": True, "add_generation_prompt": False}),
        ("vllm", {"no_think": True}, {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}),
        (None, {"max_tokens": 5, "temp": 1}, {"max_tokens": 5, "seed": 0}),
    ],
)
def test_each_server_gets_an_option_in_its_own_words(server, owner, options, fields):
    assert fields.items() <= sent(server, owner, **options).items()


def test_an_unknown_server_gets_only_the_standard_fields(server):
    body = sent(server, "someone", "1", schema={"type": "integer"})
    assert body.pop("response_format")["json_schema"]["schema"]["type"] == "integer"
    assert set(body) == {
        *("model", "messages", "stream", "stream_options", "temperature", "top_p", "logprobs", "top_logprobs")
    }


@pytest.mark.parametrize(
    ("owner", "options", "named"),
    [
        ("someone", {"top_k": 4}, "--top-k"),
        ("someone", {"min_p": 0.1}, "--min-p"),
        ("someone", {"repetition_penalty": 1.1}, "--repetition-penalty"),
        ("someone", {"prefill": "So"}, "--prefill"),
        ("someone", {"think": True}, "--think"),
        ("someone", {"template_arg": "a=1"}, "--template-arg"),
        ("someone", {"choice": "a"}, "--choice"),
        ("llamacpp", {"regex": "a"}, "--regex"),
        ("llamacpp", {"temp": 1, "seed": 2**32 - 1}, "--seed"),
        ("vllm", {"regex": "a", "prefill": "a"}, "--prefill beside"),
        ("vllm", {"regex": "a", "tools": [look]}, "--tool beside"),
        ("vllm", {"regex": "("}, "--regex cannot be enforced"),
        ("vllm", {"among": ["a", "b"]}, "--among"),
        ("vllm", {"revision": "main"}, "--revision"),
        ("vllm", {"adapter_path": "lora"}, "--adapter-path"),
        ("vllm", {"overflow": "drop-oldest"}, "--overflow"),
    ],
)
@pytest.mark.parametrize("is_recording", [False, True])
def test_an_option_that_the_server_cannot_honour_is_refused_by_name(
    server, owner, options, named, is_recording, tmp_path
):
    mn.record(tmp_path / "replies.jsonl" if is_recording else None, "auto")
    pytest.raises(mn.ChatError, sent, server, owner, **options).match(named)
    assert not server.bodies


def test_a_server_needs_a_named_model(server):
    mn.configure(model=None)
    pytest.raises(mn.ChatError, mn.Session().send, "Hi").match("--base-url needs --model")


def test_images_go_whole_and_past_reasoning_only_where_it_has_a_field(server):
    for owner in ("vllm", "someone"):
        server.owner, server.answer = owner, lambda body: [chunk("stop", content="A", reasoning="R")]
        mn.configure(base_url=server.url.replace("/v1", f"/{owner}"))
        session = mn.Session()
        assert session.send("What?", images=[Image.new("RGB", (4, 4))]).text == session.send("And?").text
        question, answer, _ = server.bodies[-1]["messages"]
        assert question["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
        assert answer == {"role": "assistant", "content": "A"} | ({"reasoning_content": "R"} if owner == "vllm" else {})


def test_the_address_holds_for_the_session_and_local_goes_back(server, engine):
    mn.configure(base_url=None)
    session = mn.Session()
    for text, options in (("1", {}), ("2", {"base_url": f" {server.url}/"}), ("3", {}), ("4", {"base_url": "local"})):
        assert session.send(text, **options).text == text
    assert session.send("5").text and (len(server.bodies), len(engine.calls)) == (2, 3)
    assert len(server.bodies[-1]["messages"]) == 5


@pytest.mark.parametrize(
    "url",
    [
        "localhost:8000",
        "ftp://a",
        "http://",
        "http://a:b/",
        "http://a b",
        "",
        8,
        "http://u:secret@a",
        "http://a?secret",
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(url):
    message = str(pytest.raises(mn.ChatError, mn.Session, "m", base_url=url).value)
    assert message.startswith("base_url") and "secret" not in message


def test_a_saved_session_never_chooses_where_prompts_go(server, engine, tmp_path):
    session, path = mn.Session(), tmp_path / "session.json"
    session.send("Hi")
    session.save(path)
    assert str(server.port) not in path.read_text()
    mn.configure(base_url=None)
    pytest.raises(mn.ChatError, mn.Session.load(path).send, "Next").match("never chooses where prompts go")
    mn.Session.load(path).save(path)
    pytest.raises(mn.ChatError, mn.Session.load(path).send, "Next").match("never chooses where prompts go")
    for options in ({"base_url": "local"}, {"model": "another"}, {"base_url": server.url}):
        assert mn.Session.load(path).send("Next", **options).text == "Next"
    assert (len(engine.calls), len(server.bodies)) == (2, 2)
    document = json.loads(path.read_text())
    document["settings"]["base_url"] = server.url
    path.write_text(json.dumps(document))
    pytest.raises(mn.ChatError, mn.Session.load, path).match("damaged")


def test_a_saved_sweep_keeps_what_was_not_reported_and_chooses_no_server(server, tmp_path):
    counted = [*[chunk(content="a"), 0.01] * 6, chunk("stop"), usage(None, 7)]
    server.answer = lambda body: counted if body["messages"][-1]["content"] == "a" else echo(body)
    runs = mn.Session().sweep("{{ n }}", {"n": ["a", "b"]}, base_url=server.url)
    runs.save(path := tmp_path / "sweep.json")
    assert "127.0.0.1" not in path.read_text()
    mn.configure(base_url=None)
    loaded = mn.Sweep.load(path)
    assert loaded.to_pandas(details=True).round(3).equals(runs.to_pandas(details=True).round(3))
    assert loaded.to_pandas(details=True).prompt_tokens.isna().all() and json.loads(path.read_text())["version"] == 3
    assert [reply.timing.tokens_per_second is None for reply in loaded] == [False, True]
    pytest.raises(mn.ChatError, loaded.then, "More").match("never chooses where prompts go")
    assert list(loaded.then("More", base_url=server.url).to_pandas().reply) == ["More"] * 2
