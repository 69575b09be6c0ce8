"""A reply ends at the template's own end of turn, though the model's config names another EOS token."""

import re

import pytest
from support import needs
from support.by_hand import ByHand, files_of, make_model_want, text
from support.tiny import TEMPLATE, write_model

CHATML = (
    "lfm2 lfm2.5 nemotron-3-nano qwen2.5 qwen3 qwen3-instruct-2507 qwen3.5-nothink qwen3.5-think qwen3.6 "
    "smollm3-unsloth"
)
# The tiny tokenizer's EOS is <|done|>, which Mistral's templates write as `eos_token`.
ENDS = dict.fromkeys(CHATML.split(), "<|im_end|>") | {
    "command-r": "<|END_OF_TURN_TOKEN|>",
    "deepseek-r1-distill": "<｜end▁of▁sentence｜>",
    "gemma-2": "<end_of_turn>",
    "gemma-3": "<end_of_turn>",
    "gemma-4": "<turn|>",
    "glm-4-moe": "<|user|>",
    "gpt-oss": "<|return|>",
    "granite-3.3": "<|end_of_text|>",
    "granite-4.0": "<|end_of_text|>",
    "llama-3.1": "<|eot_id|>",
    "llama-3.2": "<|eot_id|>",
    "ministral-3-reasoning": "<|done|>",
    "mistral-nemo": "<|done|>",
    "phi-3.5": "<|end|>",
}
CONTROL = re.compile(r"<[|｜][^\s<>'\"]+>|<\w+\|>|<\w+_of_turn>|</?think>|\[/?(?:INST|THINK)\]")


def real_template(folder, name):
    template = needs.shared(f"chat-templates/{name}.jinja").read_text()
    return write_model(folder, template=template, special=sorted(set(CONTROL.findall(template))))


def reply_to(monkeypatch, folder, wanted, **options):
    make_model_want(monkeypatch, files_of(folder).template.encode_marker(wanted))
    return ByHand().ask(folder, "Hi", max_tokens=60, **options)


def end_labels(folder):
    vocabulary = files_of(folder).vocabulary
    return set(map(vocabulary.label, vocabulary.end_ids))


def test_every_template_has_its_end_listed():
    assert {path.stem for path in needs.shared("chat-templates").glob("*.jinja")} == ENDS.keys()


@pytest.mark.parametrize("name", ENDS)
def test_a_reply_ends_where_the_template_ends_a_turn(tmp_path, monkeypatch, name):
    folder = real_template(tmp_path, name)
    assert end_labels(folder) == {"<|done|>", ENDS[name]}
    feed = reply_to(monkeypatch, folder, f"Yes.{ENDS[name]}More")
    assert ("".join(feed.thinking) + text(feed), feed.ending.cause) == ("Yes.", "end")


def test_the_token_that_closes_a_channel_does_not_end_the_reply(tmp_path, monkeypatch):
    wanted = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>More"
    feed = reply_to(monkeypatch, real_template(tmp_path, "gpt-oss"), wanted)
    assert ("".join(feed.thinking), text(feed), feed.ending.cause) == ("Hm.", "Yes.", "end")


@pytest.mark.parametrize(
    ("after_content", "added"),
    [
        ("<|eot|>", {"<|eot|>"}),
        (" <|eot|>", {"<|eot|>"}),
        ("<plain_added>", {"<plain_added>"}),
        ("<|eot|><|done|>", set()),
    ],
    ids=["special", "after a space", "not marked as special", "a wrapper before the EOS token"],
)
def test_which_token_is_added_to_the_eos_ids(tmp_path, after_content, added):
    template = TEMPLATE.replace("<|done|>", after_content)
    folder = write_model(tmp_path, template=template, special=["<|eot|>"], added=["<plain_added>"])
    assert end_labels(folder) == {"<|done|>", *added}


def test_plain_text_after_an_answer_ends_nothing(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:"
    assert end_labels(write_model(tmp_path, template=template)) == {"<|done|>"}


def test_a_token_that_also_ends_reasoning_of_an_unknown_format_ends_nothing(tmp_path):
    reasoning = "{% if m.reasoning_content %}{{ m.reasoning_content }}<|eot|>{% endif %}{{ m.content }}<|eot|>"
    folder = write_model(tmp_path, template=TEMPLATE.replace("{{ m.content }}<|done|>", reasoning), special=["<|eot|>"])
    assert end_labels(folder) == {"<|done|>"}


def test_a_constrained_reply_may_end_at_the_end_of_turn(tmp_path, monkeypatch):
    folder = write_model(tmp_path, template=TEMPLATE.replace("<|done|>", "<|eot|>"), special=["<|eot|>"])
    feed = reply_to(monkeypatch, folder, "12<|eot|>3", regex=r"\d+")
    assert (text(feed), feed.ending.cause) == ("12", "end")
