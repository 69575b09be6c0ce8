"""From tokens to streamed text: characters, stop strings and reasoning."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.tokenizer_utils import TokenizerWrapper
from support.by_hand import ByHand, files_of, make_model_want, text
from support.tiny import write_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlx_notebook.engine.text.detokenizer import Detokenizer
from mlx_notebook.engine.text.reasoning import UNKNOWN_TO_MLX_LM, ReasoningFormat, ReasoningSplitter, detect_format
from mlx_notebook.engine.text.vocabulary import Vocabulary
from mlx_notebook.protocol.stops import StopFilter

THINK = ReasoningFormat("<think>", "</think>")
GEMMA = ReasoningFormat("<|channel>thought", "<channel|>")
FORMATS = [*UNKNOWN_TO_MLX_LM, GEMMA]


def say(tiny, monkeypatch, reply, **options):
    make_model_want(monkeypatch, files_of(tiny).template.encode_marker(reply + "<|done|>"))
    return ByHand().ask(tiny, "Hi", **options)


def test_a_character_split_across_tokens_streams_whole(tiny, monkeypatch):
    feed = say(tiny, monkeypatch, "é日🙂")
    assert feed.text == ["é", "日", "🙂"]
    assert len(feed.tokens) == 10 and "".join(token.text for token in feed.tokens) == "é日🙂"


def test_a_character_cut_by_max_tokens_is_dropped(tiny, monkeypatch):
    assert text(say(tiny, monkeypatch, "a🙂", max_tokens=3)) == "a"


def test_a_stop_string_that_spans_tokens_is_never_streamed(tiny, monkeypatch):
    feed = say(tiny, monkeypatch, "one EN two END three", stop=["END", "zzz"])
    assert (text(feed), feed.ending.cause) == ("one EN two ", "stop")


def test_text_held_for_a_stop_string_is_released_at_the_end(tiny, monkeypatch):
    assert text(say(tiny, monkeypatch, "one EN", stop="END")) == "one EN"


def test_prefill_starts_the_reply_and_no_stop_string_cuts_it(tiny, monkeypatch):
    feed = say(tiny, monkeypatch, " b, c", prefill="a, <|done|>", stop=",")
    assert text(feed) == "a, <|done|> b"
    assert list(feed.prompt_ids).count(min(files_of(tiny).vocabulary.end_ids)) == 1


def test_control_tokens_are_not_printed(tiny, monkeypatch):
    assert text(say(tiny, monkeypatch, " a<|go|>b")) == " ab"


@given(st.lists(st.text("abc", max_size=4), max_size=8), st.text("abc", min_size=1, max_size=4))
def test_any_split_of_a_text_stops_at_the_same_place(pieces, stop):
    stops = StopFilter((stop,))
    streamed = "".join(map(stops.feed, pieces)) + stops.flush()
    assert streamed == "".join(pieces).split(stop)[0]


@given(st.sampled_from(FORMATS), st.booleans(), st.integers(1, 9))
def test_reasoning_is_split_from_the_answer_however_it_is_chunked(format, opened_by_prompt, size):
    opening = f"{format.open}\n"
    reply = f"{'' if opened_by_prompt else opening}I <see.\n{format.close}{format.header}"
    reply += ("" if format.header else "\n\n") + f"It is {format.open}."
    splitter = ReasoningSplitter(format, "assistant\n" + (opening if opened_by_prompt else ""))
    parts = [splitter.feed(reply[at : at + size]) for at in range(0, len(reply), size)] + [splitter.flush()]
    assert ["".join(side) for side in zip(*parts, strict=True)] == ["I <see.", f"It is {format.open}."]


@pytest.mark.parametrize("reply", ["<thin", " <b>bold</b>", "plain"])
def test_a_reply_with_no_reasoning_is_all_answer(reply):
    splitter = ReasoningSplitter(THINK, "")
    parts = [*map(splitter.feed, reply), splitter.flush()]
    assert ["".join(side) for side in zip(*parts, strict=True)] == ["", reply]


@pytest.mark.parametrize(
    ("template", "tokens", "expected"),
    [
        ("", ["<longcat_think>", "</longcat_think>"], ReasoningFormat("<longcat_think>", "</longcat_think>")),
        ("", ["<|think:start|>", "<|think:end|>"], ReasoningFormat("<|think:start|>", "<|think:end|>")),
        ("", ["<|channel>", "<channel|>"], GEMMA),
        ("", ["[THINK]", "[/THINK]"], ReasoningFormat("[THINK]", "[/THINK]")),
        ("<think>", ["[THINK]", "[/THINK]"], THINK),
        ("", ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"], None),
        ("", [], None),
    ],
)
def test_reasoning_markers_are_found_in_the_template_or_else_the_vocabulary(tmp_path, template, tokens, expected):
    assert detect_format(template, TokenizerWrapper(write_tokenizer(tmp_path, added=tokens))) == expected


def test_sentencepiece_spaces_and_bytes():
    pieces = ["<unk>", "▁", "a", "b", "▁a", "▁b", "<0xC3>", "<0xA9>"]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=core), [0])
    for prefill, expected in (("", "a bé"), ("x", " a bé")):
        detokenizer = Detokenizer(vocabulary, None, [], ())
        detokenizer.begin(prefill)
        assert "".join(detokenizer.add(id)[2] for id in (4, 5, 6, 7, 0)) == expected
