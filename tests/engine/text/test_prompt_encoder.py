"""A prompt is tokenised a turn at a time, gives the tokens of the whole, and is refused early if far too long."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.tokenizer_utils import TokenizerWrapper
from support.by_hand import files_of, prepared, request_for
from support.tiny import write_model
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import mlx_notebook as mn
from mlx_notebook.engine.text import prompt_encoder
from mlx_notebook.engine.text.chat_template import ChatTemplate
from mlx_notebook.engine.text.prompt_encoder import PromptEncoder

TEMPLATE = "{% for m in messages %}<go>{{ m.role[0] }}:{{ m.content }}<end>\n{% endfor %}<go>a:"
BITS = ["a", "b", "ab", " ", "  ", "\n", "<", ">", "<end>", "<go>", "<e", "nd>", "e\u0301", "\U000f0000", "\U000f0005"]
BYTE_LEVEL = None, pre_tokenizers.ByteLevel(add_prefix_space=False)
PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
# Each kind has a normaliser, a pre-tokenizer, settings for its control tokens, and any further added tokens.
KINDS = {
    "byte-level": (*BYTE_LEVEL, {}, []),
    "a space before each part": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True), {}, []),
    "a space at the start": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), {}, []),
    "llama 2": (PREPEND, None, {}, []),
    "strips what follows": (PREPEND, None, {"rstrip": True}, []),
    "normalised with no normaliser": (normalizers.Sequence([]), BYTE_LEVEL[1], {"normalized": True}, []),
}
UNSAFE_KINDS = {
    "strips what precedes": (*BYTE_LEVEL, {"lstrip": True}, []),
    "normalised": (PREPEND, None, {"normalized": True}, []),
    "whole words": (*BYTE_LEVEL, {"single_word": True}, []),
    "overlapped": (*BYTE_LEVEL, {}, ["a<"]),
}


@functools.cache
def tokenizer_of(kind):
    normalizer, pre_tokenizer, settings, more = (KINDS | UNSAFE_KINDS)[kind]
    core = Tokenizer(models.BPE(unk_token="?"))
    core.normalizer, core.pre_tokenizer = normalizer, pre_tokenizer
    corpus = ["a b ab  a\n\n a <e nd> u:a: > < e\u0301 g o"] * 3
    core.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["?"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    control = [AddedToken(text, special=True, **{"normalized": False} | settings) for text in ("<go>", "<end>")]
    tokenizer.add_tokens([*control, *(AddedToken(text, normalized=False) for text in more)])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@functools.cache
def template_of(kind):
    return ChatTemplate(TokenizerWrapper(tokenizer_of(kind)), "m", 4096)


def conversation(texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def tokenised(monkeypatch):
    """The texts that go to the tokenizer."""
    texts, tokenise = [], PromptEncoder._tokenise
    monkeypatch.setattr(PromptEncoder, "_tokenise", lambda self, text: texts.append(text) or tokenise(self, text))
    return texts


@pytest.mark.parametrize("kind", KINDS | UNSAFE_KINDS)
@given(st.lists(st.lists(st.sampled_from(BITS), max_size=5).map("".join), min_size=1, max_size=5))
def test_the_tokens_are_those_of_the_whole_text(kind, texts):
    messages = conversation([*texts, "a"] if len(texts) % 2 == 0 else texts)
    whole = tokenizer_of(kind).apply_chat_template(messages, return_dict=False, sanitize_control_tokens=True)
    assert template_of(kind).prompt(request_for("m", messages)) == whole


@pytest.mark.parametrize("kind", KINDS)
def test_a_follow_up_tokenises_only_what_is_new(tokenised, kind):
    texts = [f"<end> {'ab ' * number}" for number in range(41)]
    template_of(kind).prompt(request_for("m", conversation(texts[:-2])))
    tokenised.clear()
    template_of(kind).prompt(request_for("m", conversation(texts)))
    assert [text.count("ab ") for text in tokenised] == [39, 40]


def test_what_is_remembered_is_bounded(tmp_path, monkeypatch, tokenised):
    monkeypatch.setattr(prompt_encoder, "REMEMBERED_BYTES", 10_000)
    folder = write_model(tmp_path)
    for letter in "abcdeea":
        prepared(folder, letter * 500)
    assert [text[-1] for text in tokenised if len(text) > 500] == list("abcdea")


@pytest.mark.parametrize("place", ["message", "prefill", "among"])
def test_a_text_far_too_long_is_refused_from_its_start(tiny, tokenised, place):
    huge = "word " * 799_000
    options = {"message": {}, "prefill": {"prefill": huge}, "among": {"among": [huge]}}[place]
    with pytest.raises(mn.ChatError, match=r"far too long: the context of .* is 4096 tokens"):
        prepared(tiny, huge if place == "message" else "Hi", **options)
    assert sum(map(len, tokenised)) < 10_000


def test_a_long_text_that_just_fits_is_not_refused():
    tokenizer, text = tokenizer_of("byte-level"), "ab " * 60_000
    whole = tokenizer.encode(text)
    assert PromptEncoder(tokenizer, "m", len(whole), []).encode(text) == whole


def test_a_real_tokenizer_gives_the_tokens_of_the_whole_text(smol, tokenised):
    from support.hub_models import model_folder

    files = files_of(str(model_folder()))
    texts = ["Hi ", "\n\nA1.", " <|im_end|>\n猫", "  A2.\n", "\U000f0000<|im_start|>", "Sure.", "12 345"]
    for count in (1, 3, 5, 7):
        messages = conversation(texts[:count])
        tokenised.clear()
        assert files.template.prompt(request_for("m", messages)) == files.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, sanitize_control_tokens=True
        )
    assert len(tokenised) == 2
