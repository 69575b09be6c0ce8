"""How the texts of `among` become tokens, and what is put between the prompt and them."""

import pytest
from support.by_hand import ByHand, files_of, prepared, text
from support.tiny import TEMPLATE, write_model
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import mlx_notebook as mn
from mlx_notebook.engine.text.candidates import way_to_answer
from mlx_notebook.engine.text.reasoning import GPT_OSS, ReasoningFormat

THINK = ReasoningFormat("<think>", "</think>")
SPACED = (
    "{% for m in messages %}{{ 'Q' ~ m.content ~ ':' if m.role == 'user' else ' ' ~ m.content ~ '</s>' }}{% endfor %}"
)
ON_A_NEW_LINE = SPACED.replace("':'", "':\\n'").replace("' ' ~ ", "")


def spellings(folder, texts, **options):
    waiting = prepared(folder, "a", among=texts, **options).scoring.waiting
    names = files_of(folder).tokenizer.convert_ids_to_tokens
    return [names(candidate.ids) for candidate in sorted(waiting, key=lambda candidate: candidate.index)]


def write_sentencepiece(folder, template):
    write_model(folder)
    pieces = ["<unk>", "▁", *"abé:\nQABXYproeq0123456789", "▁a", "▁b", "▁A", "<0xC3>", "<0xB1>"]
    merges = [("▁", letter) for letter in "abA"]
    ids = {piece: id for id, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    core.normalizer, core.decoder = normalizers.NFC(), decoders.Metaspace()
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("template", "expected"),
    [(SPACED, [["▁a", "▁b"], ["▁", "▁a"]]), (ON_A_NEW_LINE, [["a", "▁b"], ["▁a"]])],
    ids=["after a space", "on a new line"],
)
def test_a_text_starts_as_the_template_starts_an_answer(tmp_path, template, expected):
    folder = write_sentencepiece(tmp_path, template)
    assert spellings(folder, ["a b", " a"]) == [[*names, "</s>"] for names in expected]
    assert spellings(folder, ["a b"], prefill="a") == [["▁b", "</s>"]]
    for wanted in ("a b", " a", "ñé"):
        feed = ByHand().ask(folder, "a", among=[wanted])
        assert text(feed) == wanted == "".join(token.text for token in feed.tokens)


@pytest.mark.parametrize("changed", ["e\u0301", "z"], ids=["normalised", "unknown"])
def test_a_text_that_the_tokenizer_would_change_is_refused(tmp_path, changed):
    with pytest.raises(mn.ChatError, match="tokenizer turns it into"):
        prepared(write_sentencepiece(tmp_path, SPACED), "a", among=["a", changed])


def test_control_tokens_and_reasoning_markers_in_a_text_are_text(tmp_path):
    folder = write_model(tmp_path, added=["<think>", "</think>"])
    texts = ["<|done|>", "<think>a</think>"]
    assert spellings(folder, texts) == [[*each, "<|done|>"] for each in texts]
    feed = ByHand().ask(folder, "Hi", among=texts[1:])
    assert (text(feed), feed.thinking) == (texts[1], [])


def test_a_text_ends_with_the_templates_token_even_if_that_is_no_eos(tmp_path):
    folder = write_model(tmp_path, template=TEMPLATE.replace("<|done|>", "<|eot|>"), special=["<|eot|>"])
    assert spellings(folder, ["a"]) == [["a", "<|eot|>"]]


@pytest.mark.parametrize(
    ("format", "prompt_end", "prefill", "expected"),
    [
        (None, "A:", "ye", ("", "ye")),
        (THINK, "A:", "", ("", "")),
        (THINK, "A:", "<", ("", "<")),
        (THINK, "<think>\n\n</think>\n\n", "ye", ("", "ye")),
        (THINK, "<think>\n", "", ("</think>\n\n", "")),
        (THINK, "<think>", "ye", ("\n</think>\n\n", "ye")),
        (THINK, "<think>\n", "Hm.</think>", ("Hm.</think>\n\n", "")),
        (THINK, "A:", "<think>Hm.", ("<think>Hm.\n</think>\n\n", "")),
        (THINK, "A:", "<think>Hm.</think>ye", ("<think>Hm.</think>", "ye")),
        (GPT_OSS, "assistant", "ye", (GPT_OSS.direct_header, "ye")),
        (GPT_OSS, "assistant", f"{GPT_OSS.open}Hm.", (f"{GPT_OSS.open}Hm.<|end|>{GPT_OSS.header}", "")),
    ],
)
def test_reasoning_is_closed_before_the_texts(format, prompt_end, prefill, expected):
    assert way_to_answer(format, prompt_end, prefill) == expected


def test_reasoning_from_a_prefill_is_the_replys_thinking(tmp_path):
    folder = write_model(tmp_path, added=["<think>", "</think>"])
    feed = ByHand().ask(folder, "Hi", among=["yes"], prefill="<think>Hm.</think>y")
    assert ("".join(feed.thinking), text(feed)) == ("Hm.", "yes")
