import pytest

import mlx_notebook as mn


def sweep(template, pairs):
    return mn.Session("m").sweep(template, [{"true label": label, "said": said} for label, said in pairs])


def test_labels_go_down_and_replies_across_with_right_answers_on_the_diagonal(engine):
    pairs = [("b", "b"), ("b", "c"), ("b", "c"), ("c", "Other"), ("a", "FAIL"), (None, "b")]
    counts = sweep("{{ said }}", pairs).confusion("true label")
    assert (counts.index.name, counts.index.tolist()) == ("true label", ["a", "b", "c", "(missing)"])
    assert counts.columns.tolist() == ["a", "b", "c", "Other", "(error)"]
    assert counts.values.tolist() == [[0, 0, 0, 0, 1], [0, 1, 2, 0, 0], [0, 0, 0, 1, 0], [0, 1, 0, 0, 0]]


def test_numbers_keep_their_order_and_any_value_can_be_a_label(engine):
    counts = sweep("{{ said }}", [(10, "10"), (9, "10"), (["x"], "9")]).confusion("true label")
    assert (counts.index.tolist(), counts.columns.tolist()) == ([9, 10, "['x']"], ["9", "10", "['x']"])


@pytest.mark.filterwarnings("ignore:The prompt .* uses none")
def test_variants_are_counted_apart(engine):
    runs = sweep({"echo": "{{ said }}", "always a": "a"}, [("a", "a"), ("b", "b")])
    counts = runs.confusion("true label")
    assert counts.loc["echo"].values.tolist() == [[1, 0], [0, 1]]
    assert counts.loc["always a"].values.tolist() == [[1, 0], [1, 0]]
    assert runs.confusion("prompt").to_dict("index") == {"always a": {"a": 2, "b": 0}, "echo": {"a": 1, "b": 1}}


def test_half_a_reply_is_not_counted_as_a_reply(engine):
    engine.manual = True
    runs = sweep("{{ said }}", [("a", "a")])
    engine.calls[0].say("a")
    runs.cancel()
    assert runs.confusion("true label").to_dict("index") == {"a": {"(stopped)": 1}}


def test_an_unknown_column_is_refused_with_the_known_ones(engine):
    with pytest.raises(mn.ChatError, match="no input 'label'. Its inputs are 'true label', 'said'"):
        sweep("q", [("a", "a")]).confusion("label")
