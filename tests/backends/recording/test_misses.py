import pytest
from support.entries import RULES, entry_for

from mlx_notebook.store.recording.misses import diff_with_nearest


def request(question, system=RULES, **more):
    return entry_for(question, system)["request"] | more


def changes(wanted, *recorded):
    return diff_with_nearest(wanted, recorded).partition("+++ this request\n")[2].split("\n")


def test_one_changed_word_is_shown_with_its_neighbours_against_the_same_row():
    recorded = [request(f"Ticket {number}?") for number in range(20)]
    assert changes(request("Ticket 7?", RULES.replace("kind 210", "sort 210")), *recorded) == [
        "-system: …30: a request of kind 210 goes to desk …",
        "+system: …30: a request of sort 210 goes to desk …",
    ]


@pytest.mark.parametrize("length", [200, 50_000])
def test_words_added_to_both_ends_of_one_long_line_are_all_that_is_shown(length):
    words = " ".join(f"w{number}" for number in range(length))
    shown = "\n".join(changes(request(f"Please {words} thanks"), request(words)))
    assert "Please w0" in shown and "thanks" in shown and len(shown) < 450


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        ("a b", "a  b", "+user: a␣␣b"),
        ("a b", "a b ", "+user: a␣b␣"),
        ("a b", "a b\n", "+user: a␣b\\n"),
        ("a b", "a\u00a0b", "+user: a\\xa0b"),
        ("a b", "a \x1b[2Jb", "+user: a \\x1b[2Jb"),
        ("山" * 300 + "赤" + "川" * 300, "山" * 300 + "青" + "川" * 300, "+user: …山山山山青川川川川…"),
    ],
)
def test_a_change_that_is_hard_to_see_is_spelled_out(before, after, shown):
    assert changes(request(after), request(before))[1] == shown


def test_changed_options_turns_and_reasoning_are_shown():
    old, new = request("Q", options={"temp": 0.5}), request("Q", revision="v2", options={"temp": 0.7})
    new["messages"] += [{"role": "assistant", "content": "A", "thinking": "hm"}]
    assert changes(new, old) == [
        "-temp: 0.5",
        "+temp: 0.7",
        "+revision: v2",
        "+assistant's thinking: hm",
        "+assistant: A",
    ]


def test_many_changes_are_counted():
    assert changes(request("Q", RULES.replace("desk 0", "door 0")), request("Q"))[-1] == "… and 4 more"
