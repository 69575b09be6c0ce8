"""Conversations as other tools write them."""

import json

import pytest

import mlx_notebook as mn

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "Tea?"}
ANSWER = {"role": "assistant", "content": "Yes."}
THOUGHT = ANSWER | {"thinking": "Hm."}


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


@pytest.fixture
def load(tmp_path):
    def load(*lines, indent=None):
        (tmp_path / "chat.jsonl").write_text("".join(json.dumps(line, indent=indent) + "\n" for line in lines))
        return mn.Session.load(tmp_path / "chat.jsonl").messages

    return load


WHOLE = {
    "developer": [SYSTEM | {"role": "developer"}, ASK, ANSWER | {"reasoning_content": "Hm."}],
    "chat completions": [
        {"model": "m", "tools": [], "messages": [SYSTEM, ASK | {"content": parts("text", "Te", "a?")}]},
        {"choices": [{"message": ANSWER | {"reasoning": "Hm.", "refusal": None, "tool_calls": [], "audio": None}}]},
    ],
    "anthropic": [
        {"system": parts("text", "Be brief."), "messages": [ASK]},
        ANSWER | {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, *parts("text", "Yes.")]},
    ],
    "responses": [
        {"model": "m", "instructions": "Be brief.", "input": "Tea?"},
        {
            "object": "response",
            "instructions": "Be brief.",
            "output": [
                {"type": "reasoning", "summary": parts("summary_text", "Hm.")},
                {"type": "message", "role": "assistant", "content": parts("output_text", "Yes.")},
            ],
        },
    ],
    "batch": [{"custom_id": "1", "body": {"messages": [SYSTEM, ASK, THOUGHT | {"reasoning": "Hm."}]}}],
    "list of one": [[{"system": "Be brief.", "temperature": 1, "messages": [ASK, THOUGHT]}]],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lines", WHOLE.values(), ids=WHOLE)
def test_a_transcript_loads_whole(load, lines):
    assert load(*lines) == [SYSTEM, ASK, THOUGHT]


def test_other_shapes_load(load):
    assert load({"prompt": "Tea?", "completion": "Yes."}) == [ASK, ANSWER]
    assert load(ASK, {"role": "assistant", "content": None, "refusal": "Yes."}) == [ASK, ANSWER]
    both = {"system": "Be brief.", "messages": [{"role": "developer", "content": "Be kind."}]}
    assert load(both) == [{"role": "system", "content": "Be brief.\n\nBe kind."}]
    assert load({"system": "Be brief.", "messages": []}) == [SYSTEM]


@pytest.mark.parametrize(
    "lines",
    [
        [{"messages": [ASK]}] * 2,
        [[{"messages": [ASK]}] * 2],
        [[ASK, ANSWER]] * 2,
        [[[ASK, ANSWER]] * 2],
        [{"prompt": "Tea?", "completion": "Yes."}] * 2,
    ],
)
def test_several_conversations_are_counted(load, lines):
    with pytest.raises(mn.ChatError, match="holds 2 conversations"):
        load(*lines)


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ({"role": "function", "content": "4"}, "a tool's result"),
        (ANSWER | {"content": [*parts("text", "Let me see."), {"type": "tool_use"}]}, "a tool call"),
        ({"type": "function_call", "name": "add"}, "a tool call"),
        (ASK | {"content": [{"type": "image", "source": {}}]}, "an image"),
        (ASK | {"images": ["AAAA"]}, "an image"),
        (ASK | {"content": [{"type": "document"}]}, "a part of type 'document'"),
    ],
)
def test_what_a_session_cannot_hold_is_refused_with_its_line(load, line, what):
    with pytest.raises(mn.ChatError, match=f"line 2: The conversation has {what}"):
        load(ASK, line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (ANSWER | {"tool_calls": [{"id": "1"}]}, "A tool call must have"),
        (ANSWER | {"tool_calls": [{"name": "add", "arguments": "[1"}]}, "A tool call must have"),
        (ASK | {"tool_calls": [{"name": "add"}]}, "Only a user's message"),
        ({"role": "tool", "content": "4"}, "A tool's result follows no call"),
        (
            ASK | {"content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a"}}]},
            "The image .* is not fetched",
        ),
        (
            ASK | {"content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
            "The data: URL is not an image",
        ),
    ],
)
def test_a_damaged_call_or_image_is_refused_with_its_line(load, line, words):
    with pytest.raises(mn.ChatError, match=f"line 2: {words}"):
        load(ASK, line)


@pytest.mark.parametrize(
    ("line", "what"),
    [
        (ANSWER | {"name": "barista"}, "names"),
        (ANSWER | {"content": [{"type": "redacted_thinking", "data": "x"}, *parts("text", "Yes.")]}, "Encrypted"),
        ({"previous_response_id": "1", "output": [ANSWER]}, "earlier turns"),
    ],
)
def test_what_is_left_out_is_said_once(load, line, what):
    with pytest.warns(RuntimeWarning, match=what) as caught:
        assert load(ASK, line, ASK, line) == [ASK, ANSWER] * 2
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ({"prompt": [ASK], "chosen": [ANSWER], "rejected": [ANSWER]}, "'chosen', 'rejected'"),
        ({"body": {"messages": [ASK]}, "custom_id": "1", "response": {"body": {}}}, "'response'"),
        ({"system_prompt": "Be brief.", "messages": [ASK], "temperature": 1, "notes": None}, "'system_prompt'"),
        ({"messages": [ASK], "completion": "Yes."}, "'completion'"),
    ],
)
def test_keys_that_are_neither_read_nor_known_to_be_unseen_are_named(load, line, keys):
    with pytest.warns(RuntimeWarning, match=f"left out: {keys}\\."):
        assert load(line) == [ASK]


def test_an_apps_export_is_named_as_one(load):
    with pytest.raises(mn.ChatError, match="export of ChatGPT or Claude, with 2 conversations"):
        load([{"title": "Tea", "mapping": {"a": {}}}] * 2)


def test_a_fault_in_a_long_file_is_placed_by_its_pointer(load):
    with pytest.raises(mn.ChatError, match="at /messages/1 from line 1: A message must"):
        load({"messages": [ASK | {"content": "a" * 1_000_000}, {}]}, indent=1)


def test_complete_takes_the_same_messages(engine):
    mn.complete([SYSTEM | {"role": "developer"}, ASK], model="m")
    assert [message.role for message in engine.calls[0].request.messages] == ["system", "user"]
    with pytest.raises(mn.ChatError, match="A tool call must have"):
        mn.complete([ASK, ANSWER | {"tool_calls": [{"id": "1"}]}], model="m")
