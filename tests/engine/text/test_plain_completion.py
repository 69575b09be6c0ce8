"""`complete` continues a text with no chat template."""

import pytest
from support.by_hand import files_of, make_model_want
from support.tiny import assert_matches_cold, reference, write_model, write_tokenizer
from tokenizers.processors import TemplateProcessing

import mlx_notebook as mn

GO, DONE = 256, 257


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", template=None)


def test_a_base_model_continues_exactly_the_text_and_still_refuses_a_chat(base, each_runner):
    mn.configure(system="Unseen", think=True, overflow="drop-oldest")
    reply = mn.complete("Once upon a ", model=base, max_tokens=5)
    assert files_of(base).vocabulary.text(reply.prompt_ids) == "Once upon a "
    assert_matches_cold(reference(base), reply.prompt_ids, reply.tokens)
    assert mn.complete("Once upon a time", model=base, max_tokens=1).usage.cached_tokens >= 12
    assert "no chat template" in str(mn.Session(base).send("Hi").error)


@pytest.mark.parametrize("text", ["a", "<|go|>a"])
def test_the_text_opens_as_the_tokenizer_has_it_once_and_is_never_closed(base, text):
    tokenizer = write_tokenizer(base, template=None)
    marks = [("<|go|>", GO), ("<|done|>", DONE)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|go|> $A <|done|>", special_tokens=marks)
    tokenizer.save_pretrained(base)
    assert mn.complete(text, model=base, max_tokens=1).prompt_ids == [GO, tokenizer.convert_tokens_to_ids("a")]


def test_nothing_is_taken_for_reasoning_and_white_space_is_kept(tmp_path, monkeypatch):
    folder, wanted = write_model(tmp_path, added=["<think>", "</think>"]), " <think> a </think> b"
    make_model_want(monkeypatch, files_of(folder).template.encode_marker(f"{wanted}<|done|>"))
    reply = mn.complete("Text <think>", model=folder)
    assert (reply.text, reply.thinking) == (wanted, "")


def test_a_special_token_is_spelt_out_and_can_be_a_stop(base, monkeypatch):
    make_model_want(monkeypatch, files_of(base).template.encode_marker("a<|go|>b<|done|>"))
    assert [mn.complete("x", model=base, stop=stop).text for stop in (None, "<|go|>")] == ["a<|go|>b", "a"]


def test_a_constraint_holds(base):
    assert mn.complete("1 + 1 =", model=base, choice=[" 2", " 3"]).value in (" 2", " 3")


@pytest.mark.parametrize(
    "options",
    [{"system": "a"}, {"no_think": True}, {"template_arg": {"a": 1}}, {"prefill": "a"}, {"among": ["a", "b"]}],
)
def test_an_option_that_needs_a_conversation_is_refused(engine, options):
    with pytest.raises(mn.ChatError, match="no chat template, so .* cannot apply"):
        mn.complete("Once", **options)


def test_a_recording_tells_a_text_from_a_message_that_reads_alike(tiny, tmp_path):
    prompts = []
    for mode in ("auto", "replay", "verify"):
        mn.record(tmp_path / "replies.jsonl", mode)
        asked = "Hi", [{"role": "user", "content": "Hi"}]
        prompts.append([len(mn.complete(each, model=tiny, max_tokens=3).prompt_ids) for each in asked])
    assert prompts == [[2, 9]] * 3


def test_the_real_model_goes_on_from_mid_sentence(smol):
    assert mn.complete("The capital of France is", model=smol, max_tokens=1).text == " Paris"
