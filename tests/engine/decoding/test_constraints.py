import json
import re

import pytest
from support.by_hand import ByHand, files_of, ids, make_model_want, text
from support.tiny import TEMPLATE, write_model

import mlx_notebook as mn

COLOUR = {
    "type": "object",
    "properties": {"c": {"enum": ["red", "blå"]}},
    "required": ["c"],
    "additionalProperties": False,
}
HARMONY = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"


def test_constrained_and_free_rows_share_a_batch(tiny):
    engine = ByHand()
    each = [{"schema": COLOUR}, {"regex": r"\d{3}-[a-f]{4}"}, {"choice": ['a "b"', "c|d.*e"]}, {"max_tokens": 9}]
    feeds = [engine.send(tiny, "Hi", temp=1, **options) for options in each]
    engine.step(3)
    assert [len(batch.rows) for batch in engine.scheduler.batches] == [4]
    engine.run()
    assert json.loads(text(feeds[0])) in ({"c": "red"}, {"c": "blå"})
    assert re.fullmatch(r"\d{3}-[a-f]{4}", text(feeds[1]))
    assert text(feeds[2]) in each[2]["choice"]
    assert ids(feeds[3]) == ids(ByHand().ask(tiny, "Hi", temp=1, max_tokens=9))


def test_a_schema_changed_between_turns_takes_effect_with_the_cache_kept(tiny):
    session = mn.Session(tiny)
    first, second = session.send("One", schema=COLOUR), session.send("Two", schema={"type": "boolean"})
    assert set(first.value) == {"c"} and isinstance(second.value, bool)
    assert second.usage.cached_tokens >= first.usage.prompt_tokens + first.usage.completion_tokens - 1


@pytest.mark.parametrize(
    ("prompt_end", "tokens", "wanted", "thinking"),
    [
        ("<think>\n", ["<think>", "</think>"], "Free text.</think>maybe", "Free text."),
        ("", ["<think>", "</think>"], "<think>Free text.</think>maybe", "Free text."),
        ("{# <think> #}", [], "<think>Free text.</think>maybe", "Free text."),
        ("", ["<think>", "</think>"], "maybe", ""),
        ("<think></think>", ["<think>", "</think>"], "<think>Free text.</think>", ""),
        (f"{{# {HARMONY} #}}", ["<|channel|>", "<|message|>", "<|end|>"], f"{HARMONY}Free text.<|end|>x", "Free text."),
        (f"{{# {HARMONY} #}}", ["<|channel|>", "<|message|>", "<|end|>"], f"{FINAL}maybe", ""),
    ],
)
def test_the_constraint_starts_after_the_reasoning(tmp_path, monkeypatch, prompt_end, tokens, wanted, thinking):
    folder = write_model(tmp_path, template=TEMPLATE + prompt_end, special=tokens)
    make_model_want(monkeypatch, files_of(folder).template.encode_marker(wanted))
    feed = ByHand().ask(folder, "Hi", choice=["yes", "no"], max_tokens=80)
    assert "".join(feed.thinking) == thinking
    assert text(feed) in ("yes", "no") and feed.ending.cause == "end"


def test_prefill_counts_towards_the_constraint(tiny):
    assert mn.Session(tiny).send("Hi", choice=["yes", "no"], prefill="y").value == "yes"
    assert "--prefill is not a start" in str(mn.Session(tiny).send("Hi", choice=["yes"], prefill="n").error)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"schema": {"type": "strnig"}}, "strnig"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "#/missing"}}, "missing"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"regex": "(a"}, "--regex"),
    ],
)
def test_a_bad_constraint_fails_before_any_generation(tiny, options, problem):
    reply = mn.Session(tiny).send("Hi", **options)
    assert problem in str(reply.error) and "\n" not in str(reply.error)
    assert not reply.tokens and not mn.status().models


def test_a_reply_that_is_cut_short_has_no_value(tiny):
    for options in ({"max_tokens": 3}, {"stop": "3"}):
        with pytest.raises(mn.ChatError, match="cut short"):
            _ = mn.Session(tiny).send("Hi", regex="12345", **options).value


def test_a_tokenizer_may_have_more_tokens_than_the_model(tmp_path):
    session = mn.Session(write_model(tmp_path, added=[f"word{number}" for number in range(100)]))
    assert session.send("Hi", choice=["word99"], once=True).value == "word99"
    assert session.send("Hi", schema={"const": "a word98"}, once=True).value == "a word98"
    assert "The prompt has the token 'word99' (id 357)" in str(session.send("word99", regex="a", once=True).error)
    assert "have only 288 tokens" in str(session.send("Hi", among=["a", "word99"], once=True).error)


def test_a_grammar_is_compiled_once(tiny):
    compile_grammar, engine = files_of(tiny).grammars.compile, ByHand()
    before = compile_grammar.cache_info().misses
    assert [text(engine.ask(tiny, prompt, regex="once only")) for prompt in "ab"] == ["once only"] * 2
    assert compile_grammar.cache_info().misses == before + 1
