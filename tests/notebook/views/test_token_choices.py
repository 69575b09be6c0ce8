import json

import pytest

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.notebook.views.token_choices import CONTROL, END, FORBIDDEN, PARTIAL, UNKNOWN, positions
from mlx_notebook.protocol.events import Alternative, Delta, Finished, Started, Token
from mlx_notebook.protocol.request import Options


def inspect(*steps, thinking="", answer=None, labels=None, cause="end", **options):
    """Each step is a token's text, its label, and the labels of the likeliest."""
    ids, feed, lead = {}, Feed(), options.get("prefill", "")
    feed.push(Started((1,), 0, "", lead))
    for text, label, top in steps:
        likeliest = tuple(Alternative(ids.setdefault(other, len(ids)), other, -1) for other in top)
        feed.push(Delta(token=Token(ids.setdefault(label, len(ids)), text, -1, likeliest)))
    feed.push(Delta(answer if answer is not None else lead + "".join(step[0] for step in steps), thinking))
    feed.push(Finished(cause))
    return list(positions(feed, Options(**options), labels))


def outcomes(reply):
    return [[choice.obstacle or choice.text for choice in position.choices] for position in reply]


@pytest.mark.parametrize(
    ("top", "labels", "name"),
    [
        (["<end>"], None, "<end>‹end of reply›"),
        ([], ["a", "<end>"], "<end>‹end of reply›"),
        ([], None, "‹end of reply›"),
    ],
)
def test_the_end_token_is_named_even_if_it_was_not_among_the_likeliest(top, labels, name):
    assert inspect(("a", "a", []), ("", "<end>", top), labels=labels)[1].name == name


def test_end_and_control_tokens_are_not_offered():
    top = ["a", "<|im_end|>", "<|endoftext|>", "</s>", "[INST]", "", "<", "<="]
    reply = inspect(("a", "a", top), ("", "<|im_end|>", []))
    assert outcomes(reply)[0] == ["a", END, CONTROL, CONTROL, CONTROL, CONTROL, "<", "<="]


def test_bytes_are_shown_as_bytes_and_offered_only_where_they_complete_a_character():
    first, second = r" \xe4\xbd", r"\xa0"
    reply = inspect((" ", first, [first, "好"]), ("你", second, [second, r"\xa1", "a", r"\xe4"]), ("!", "!", ["!"]))
    assert [position.name for position in reply] == [" ‹e4 bd›", "‹a0›你", "!"]
    assert outcomes(reply) == [[PARTIAL, "好"], ["你", "佡", PARTIAL, PARTIAL], ["!"]]


def test_nothing_is_offered_after_bytes_that_a_recording_did_not_keep():
    reply = inspect(("", r"\xe4\xbd", []), ("你", r"\xa0", [r"\xa0", "a"]), ("!", "!", ["!"]))
    assert reply[0].name == "‹token 0›" and outcomes(reply) == [[], [PARTIAL, PARTIAL], ["!"]]


@pytest.mark.parametrize(
    "constraint",
    [
        {"choice": ('"yes"', '"yet"', '"no"')},
        {"regex": '"(ye[st]|no)"'},
        {"schema": json.dumps({"enum": ["yes", "yet", "no"]})},
    ],
)
def test_only_what_the_constraint_allows_is_offered(constraint):
    steps = [("ye", "ye", ["Yes", "n", "no!"]), ('s"', 's"', ["t", "o"]), ("", "<end>", ["."])]
    reply = inspect(*steps, prefill='"', **constraint)
    assert outcomes(reply) == [[FORBIDDEN, "n", FORBIDDEN], ["t", FORBIDDEN], [FORBIDDEN]]


def test_reasoning_is_free_and_the_markers_around_it_offer_nothing():
    texts = ["<think>", "yes", "?", "</think>", "\n\n", "yes"]
    reply = inspect(
        *[(text, text, ["no", "Hm"]) for text in texts], thinking="yes?", answer="yes", choice=("yes", "no")
    )
    free, unknown = ["no", "Hm"], [UNKNOWN, UNKNOWN]
    assert outcomes(reply) == [unknown, free, free, unknown, unknown, ["no", FORBIDDEN]]
