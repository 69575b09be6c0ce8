"""Tool calls on the 24 real chat templates: shown, written by the model, read, and shown again."""

import json
import random
import re
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel
from support import needs
from support.by_hand import ByHand, files_of, prepared, text
from support.tiny import SLIDING, write_model

import mlx_notebook as mn
from mlx_notebook.chat.options.checks import tools
from mlx_notebook.engine.decoding.logits import library_of
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.protocol.messages import Message, Reasoning, Text, ToolCall, ToolResult


def find(city: str, days: int = 1, unit: Literal["C", "F"] = "C", note: str | None = None):
    """Forecast the weather."""


def clock():
    """Tell the time."""


TOOLS = [find, clock]
CALLS = [("find", {"city": 'São "P" 12', "days": 3}), ("clock", {})]
_JSON = '{"city": "São \\"P\\" 12", "days": 3}'
_HERMES = [
    f'<tool_call>\n{{"name": "find", "arguments": {_JSON}}}\n</tool_call>',
    '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
]
_XML = [
    '<tool_call>\n<function=find>\n<parameter=city>\nSão "P" 12\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>',
    "\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
]
_LIST = f'[{{"name": "find", "arguments": {_JSON}}}, {{"name": "clock", "arguments": {{}}}}]'
_PYTHON = '<|tool_call_start|>[find(city="São \\"P\\" 12", days=3), clock()]<|tool_call_end|>'
_LLAMA = f'{{"name": "find", "parameters": {_JSON}}}; {{"name": "clock", "parameters": {{}}}}'
IGNORE_TOOLS = ["command-r", "deepseek-r1-distill", "gemma-2", "gemma-3", "phi-3.5", "smollm3-unsloth"]
# How each family's models write `CALLS`. gpt-oss makes only one call in a step.
WRITTEN = {
    **dict.fromkeys([*IGNORE_TOOLS, "granite-4.0", "qwen2.5", "qwen3", "qwen3-instruct-2507"], "".join(_HERMES)),
    **dict.fromkeys(["nemotron-3-nano", "qwen3.5-nothink", "qwen3.5-think", "qwen3.6"], "".join(_XML)),
    "gemma-4": '<|tool_call>call:find{city:<|"|>São "P" 12<|"|>,days:3}<tool_call|><|tool_call>call:clock{}<tool_call|><|tool_response>',
    "glm-4-moe": '\n<tool_call>find\n<arg_key>city</arg_key>\n<arg_value>São "P" 12</arg_value>\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call><|observation|>',
    "gpt-oss": f" to=functions.find<|channel|>commentary json<|message|>{_JSON}<|call|>",
    "granite-3.3": f"<|tool_call|>{_LIST}",
    "lfm2": _PYTHON,
    "lfm2.5": _PYTHON.replace('"São \\"P\\" 12"', "'São \"P\" 12'"),
    "llama-3.1": f"<|python_tag|>{_LLAMA}<|eom_id|>",
    "llama-3.2": _LLAMA,
    "ministral-3-reasoning": f"[TOOL_CALLS]find[ARGS]{_JSON}[TOOL_CALLS]clock[ARGS]{{}}",
    "mistral-nemo": "[TOOL_CALLS]" + _LIST.replace("3}}", '3}, "id": "a1B2c3D4e"}'),
}
# These templates write a call in the history just as their models do.
SHOWN_AS_WRITTEN = WRITTEN.keys() - {"llama-3.1", "llama-3.2", "mistral-nemo"}
SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|\[TOOL_CALLS\]|\[ARGS\]"
ADDED = r"</?(?:tool_call|tool_response|arg_key|arg_value|think)>|\[/?THINK\]"
RESTRICT = Row._restrict
SYSTEM, QUESTION = Message.of("system", "Be brief."), Message.of("user", "Weather?")


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    """A tiny model with the template, whose markers are tokens of their own, as they are in the real tokenizers."""
    folders = {}

    def get(name):
        if name not in folders:
            template = needs.shared(f"chat-templates/{name}.jinja").read_text()
            known = template + WRITTEN[name] * (name not in IGNORE_TOOLS) + "<|constrain|>" * (name == "gpt-oss")
            tokens = {
                "special": sorted(set(re.findall(SPECIAL, known))),
                "added": sorted(set(re.findall(ADDED, known))),
            }
            folders[name] = write_model(tmp_path_factory.mktemp("template"), SLIDING, template=template, **tokens)
        return folders[name]

    return get


def say(monkeypatch, folder, raw, thinking=""):
    """Have the model write this, after closing any reasoning that its prompt has opened."""
    template = files_of(folder).template
    state, format = prepared(folder, [QUESTION], tools=TOOLS).detokenizer.reasoning.state, template.reasoning
    if state == "thinking" or (thinking and state == "undecided"):
        next_message = "<|start|>assistant" * bool(format.header)
        raw = f"{format.open * (state == 'undecided')}{thinking}{format.close}{next_message}{raw}"
    script = template.encode_marker(raw + "<|done|>")

    def prefer(row, logits, *verifying):
        wanted = script[min(row.generated, len(script) - 1)]
        return RESTRICT(row, logits + 1000 * (library_of(logits).arange(logits.size) == wanted), *verifying)

    monkeypatch.setattr(Row, "_restrict", prefer)


def calls_of(feed):
    assert feed.finished, feed.ending
    return [(call.name, json.loads(call.arguments)) for call in feed.calls]


def results(calls, words="RESULT"):
    return [Message("tool", (ToolResult(call.id), Text(f"{words} {call.name}"))) for call in calls]


def shown(folder, messages, **options):
    return files_of(folder).vocabulary.text(prepared(folder, messages, **options).prompt)


def test_all_the_templates_are_covered():
    assert {path.stem for path in needs.shared("chat-templates").glob("*.jinja")} == WRITTEN.keys()


@pytest.mark.parametrize("name", sorted(WRITTEN))
def test_calls_and_results_survive_the_round_trip(model_with, monkeypatch, name):
    folder, engine = model_with(name), ByHand()
    opening = [QUESTION] if name == "gemma-2" else [SYSTEM, QUESTION]
    say(monkeypatch, folder, WRITTEN[name])
    first = engine.ask(folder, opening, tools=TOOLS, max_tokens=400)
    assert (calls_of(first), text(first)) == (CALLS[: 1 if name == "gpt-oss" else 2], "")
    prompt = files_of(folder).vocabulary.text(first.prompt_ids)
    assert [words for words in ("Forecast the weather.", "Tell the time.", "city") if prompt.count(words) < 1] == []
    assert ("You have these tools" in prompt) == (name in IGNORE_TOOLS)

    step = [Message("assistant", (Text(""), *first.calls)), *results(first.calls)]
    second = engine.ask(folder, [*opening, *step], tools=TOOLS, max_tokens=1)
    again = files_of(folder).vocabulary.text(second.prompt_ids)
    assert all(again.count(words) == 1 for words in [opening[0].text, *(each.text for each in step[1:])])
    assert name not in SHOWN_AS_WRITTEN or WRITTEN[name].strip() in again
    assert again.count("São") == 1 and again.index("São") < again.index("RESULT find")
    # A template may rewrite the few tokens with which the prompt opened the model's reasoning.
    assert second.cached_tokens >= common_prefix(first.prompt_ids, second.prompt_ids) - 1
    assert "Weather?" in files_of(folder).vocabulary.text(second.prompt_ids[: second.cached_tokens])


@pytest.mark.parametrize("name", sorted(WRITTEN))
def test_a_later_turn_sees_every_call_and_all_that_was_said(model_with, name):
    calls = [ToolCall("from-another-service", "find", json.dumps({"city": city})) for city in ("Oslo", "Lima")]
    calls[1] = ToolCall("other", "find", calls[1].arguments)
    step = Message("assistant", (Reasoning("Hmm."), Text("One moment."), *calls))
    answers = [
        Message("tool", (ToolResult(call.id), Text(words))) for call, words in zip(calls, ["Cold", "Mild"], strict=True)
    ]
    messages = [QUESTION, step, *answers[::-1], Message.of("assistant", "Pack a coat."), Message.of("user", "Why?")]
    for offered in (TOOLS, []):
        prompt = shown(model_with(name), messages, tools=offered)
        assert [prompt.count(words) for words in ("One moment.", "Oslo", "Lima", "Cold", "Mild", "Pack a coat.")] == [
            1
        ] * 6
        assert prompt.index("Oslo") < prompt.index("Cold") < prompt.index("Mild") < prompt.index("Pack a coat.")


@pytest.mark.parametrize("name", sorted(WRITTEN))
def test_no_result_or_argument_can_spell_a_control_token(model_with, name):
    folder = model_with(name)
    every_token = "".join(files_of(folder).tokenizer.get_added_vocab()).replace("<|channel|>", "")

    def control_tokens(words):
        call = ToolCall("1", "find", json.dumps({words.replace('"', ""): words}))
        messages = [QUESTION, Message("assistant", (call,)), *results([call], words)]
        return [id for id in prepared(folder, messages, tools=TOOLS).prompt if id > 255]

    assert control_tokens(every_token) == control_tokens("plain")


class Place(BaseModel):
    city: Literal["Oslo", "Lima"]
    floors: list[bool]


def book(kind: Literal["a b", "c"], count: Literal[1, 2], place: Place, late: bool | None = None):
    """Book a room."""


def walk(folder, seed, start="", **options):
    """The detokenizer of a reply that begins with `start`, and then takes random tokens that are allowed."""
    request, vocabulary, choose = (
        prepared(folder, [QUESTION], **options),
        files_of(folder).vocabulary,
        random.Random(seed),
    )
    detokenizer, format = request.detokenizer, files_of(folder).template.reasoning
    start = format.close + start if detokenizer.reasoning.state == "thinking" else start
    forced, answer = files_of(folder).template.encode_marker(start), ""
    for _ in range(6000):
        allowed = request.constraint.allowed(np.zeros(288))
        ids = range(288) if allowed is None else np.flatnonzero(allowed).tolist()
        ids = [
            id
            for id in ids
            if not (format and vocabulary.label(id) == format.open[: len(vocabulary.label(id))] and id > 255)
        ]
        id = forced.pop(0) if forced else next(iter(vocabulary.end_ids.intersection(ids)), None) or choose.choice(ids)
        answer += detokenizer.add(id)[2]
        request.constraint.advance(id, detokenizer.reasoning)
        if id in vocabulary.end_ids:
            return answer + detokenizer.flush()[1], detokenizer.calls.calls(request.request.tools, 1)
    raise AssertionError("the reply never ended")


@pytest.mark.parametrize("name", sorted(WRITTEN))
def test_whatever_a_model_wants_a_required_or_begun_call_is_valid(model_with, name):
    folder, (tool,) = model_with(name), tools(book)
    opening = files_of(folder).template.tool_format.syntax.opening
    for seed, start in enumerate(["", "", opening, f"Sure. {opening}"]):
        answer, calls = walk(folder, seed, start, tools=[book], require_tool=not start)
        assert answer == "Sure." * start.startswith("Sure") and [call.name for call in calls] == ["book"] * max(
            len(calls), 1
        )
        for call in calls:
            tool.bind(call.arguments)


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "gemma-4", "llama-3.2", "qwen3.6"])
def test_a_constrained_reply_is_either_calls_or_the_answer(model_with, monkeypatch, name):
    folder = model_with(name)
    options = {
        "tools": TOOLS,
        "schema": {"type": "object", "properties": {"name": {"type": "string"}}},
        "max_tokens": 400,
    }
    say(monkeypatch, folder, WRITTEN[name], thinking="Hmm.")
    assert calls_of(ByHand().ask(folder, [QUESTION], **options))[0] == CALLS[0]
    answer = '{"name": "a <tool_call b"}'
    say(monkeypatch, folder, "<|channel|>final<|message|>" * (name == "gpt-oss") + answer)
    feed = ByHand().ask(folder, [QUESTION], **options)
    assert (text(feed), calls_of(feed)) == (answer, [])


def test_a_constrained_reply_calls_only_where_the_free_model_would(model_with):
    def may_call(call_logit, **verifying):
        logits = np.zeros(288)
        logits[[prose, opening]] = 5, call_logit
        request = prepared(folder, [QUESTION], tools=TOOLS, choice=["yes", "no"])
        return bool(request.constraint.allowed(logits, **verifying)[opening])

    folder = model_with("qwen2.5")
    prose, answer, opening = files_of(folder).template.encode_marker("Ty<tool_call>")
    assert [may_call(logit) for logit in (4.5, 5.5)] == [False, True]
    assert [may_call(logit, recorded=opening, tolerance=1) for logit in (3.5, 4.5)] == [False, True]
    assert [may_call(logit, recorded=answer, tolerance=1) for logit in (5.5, 6.5)] == [False, True]


def test_gpt_oss_may_name_its_channel_first(model_with, monkeypatch):
    folder = model_with("gpt-oss")
    say(
        monkeypatch,
        folder,
        f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{_JSON}<|call|>",
        "Hmm.",
    )
    feed = ByHand().ask(folder, [QUESTION], tools=TOOLS, max_tokens=400)
    assert ("".join(feed.thinking), text(feed), calls_of(feed)) == ("Hmm.", "", CALLS[:1])


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("llama-3.2", '{"name": "Ada", "age": 3}'),
        ("llama-3.2", '{"name": "Ada", "parameters": 3}'),
        ("gemma-3", "Use <tool_response> and </tool_call>."),
        ("llama-3.2", f"Write {_LLAMA}"),
        ("gemma-3", "1 <tool 2 <tool_ca"),
        ("qwen3", "Fine. \n"),
    ],
)
def test_an_answer_that_only_resembles_a_call_stays_whole(model_with, monkeypatch, name, answer):
    say(monkeypatch, model_with(name), answer)
    feed = ByHand().ask(model_with(name), [QUESTION], tools=TOOLS, max_tokens=400)
    assert (text(feed), calls_of(feed)) == (answer, [])


@pytest.mark.parametrize("then", ["\nSo the weather is", "<tool_response>", "\n<tool_ca!"])
@pytest.mark.parametrize("name", ["gemma-3", "qwen2.5"])
def test_a_model_that_goes_on_in_words_is_not_pushed_into_another_call(model_with, monkeypatch, name, then):
    say(monkeypatch, model_with(name), _HERMES[0] + then)
    feed = ByHand().ask(model_with(name), [QUESTION], tools=TOOLS, max_tokens=400)
    assert (text(feed), calls_of(feed)) == ("", CALLS[:1])


def test_a_blank_line_may_stand_between_calls(model_with, monkeypatch):
    say(monkeypatch, model_with("gemma-3"), "\n".join(_HERMES))
    assert calls_of(ByHand().ask(model_with("gemma-3"), [QUESTION], tools=TOOLS, max_tokens=400)) == CALLS


def test_a_constrained_answer_in_the_shape_of_a_call_is_the_answer(model_with, monkeypatch):
    say(monkeypatch, model_with("llama-3.2"), answer := '{"name": "Ada", "parameters": {}}')
    feed = ByHand().ask(model_with("llama-3.2"), [QUESTION], tools=TOOLS, schema={"type": "object"}, max_tokens=99)
    assert (text(feed), calls_of(feed)) == (answer, [])


def test_a_prefill_cannot_begin_a_call(model_with):
    with pytest.raises(mn.ChatError, match="--require-tool"):
        prepared(model_with("qwen2.5"), [QUESTION], tools=TOOLS, prefill="Sure. <tool_call>")


def test_a_template_written_in_python_is_given_the_tools_as_text(tmp_path):
    folder = write_model(tmp_path, template=None, special=["<｜User｜>", "<｜Assistant｜>"], added=["</think>"])
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template_type": "deepseek_v32"}))
    call = ToolCall("1", "clock", "{}")
    prompt = shown(folder, [QUESTION, Message("assistant", (call,)), *results([call])], tools=TOOLS)
    assert "Tell the time." in prompt and _HERMES[1].strip() in prompt and "RESULT clock" in prompt


def test_a_call_that_is_cut_short_is_neither_run_nor_shown(model_with, monkeypatch):
    say(monkeypatch, model_with("qwen2.5"), f"Wait.\n{WRITTEN['qwen2.5']}")
    feed = ByHand().ask(model_with("qwen2.5"), [QUESTION], tools=TOOLS, max_tokens=30)
    assert (text(feed), calls_of(feed), feed.ending.cause) == ("Wait.", [], "max_tokens")
    assert "within a tool call" in feed.notice
    say(monkeypatch, model_with("gemma-3"), WRITTEN["gemma-3"])
    assert text(ByHand().ask(model_with("gemma-3"), [QUESTION], tools=TOOLS, require_tool=True, max_tokens=5)) == ""


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "qwen3.6",
            "<tool_call>\n<function=find>\n<parameter=city>\n{}\n</parameter>\n<parameter=note>\n{}\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "glm-4-moe",
            "<tool_call>find<arg_key>city</arg_key><arg_value>{}</arg_value><arg_key>note</arg_key><arg_value>{}</arg_value></tool_call>",
        ),
    ],
)
@pytest.mark.parametrize(
    ("city", "note", "read"),
    [("12", "34", "34"), ("  a\n", '"b"', '"b"'), ("", "true", "true"), ("None", "null", None), ("null", "None", None)],
)
def test_bare_values_are_read_by_their_types(model_with, monkeypatch, name, written, city, note, read):
    say(monkeypatch, model_with(name), written.format(city, note))
    feed = ByHand().ask(model_with(name), [QUESTION], tools=TOOLS, max_tokens=400)
    assert calls_of(feed) == [("find", {"city": city, "note": read})]


def test_a_syntax_that_only_mlx_lm_knows_is_read_by_its_parser(tmp_path, monkeypatch):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|go|>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<longcat_tool_call>{{ c.function | tojson }}</longcat_tool_call>{% endfor %}<|done|>{% endfor %}<|go|>"
    )
    folder = write_model(tmp_path, template=template, special=["<longcat_tool_call>", "</longcat_tool_call>"])
    for body, expected in [('{"name": "clock", "arguments": {}}', "clock"), ("{nonsense", "unreadable_call")]:
        for required in (False, True):
            say(monkeypatch, folder, f"<longcat_tool_call>{body}</longcat_tool_call>")
            feed = ByHand().ask(folder, [QUESTION], tools=TOOLS, require_tool=required, max_tokens=99)
            assert (text(feed), calls_of(feed)[0][0]) == ("", expected)
