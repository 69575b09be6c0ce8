"""Sweeps that would give a believable wrong number get an error or a warning instead."""

import pandas as pd
import pytest

import mlx_notebook as mn


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("reply.text.strip() == reply", 'write row["reply"]'),
        ("reply.text == input", "no variable 'input'"),
        ("reply.text != type", "no variable 'type'"),
    ],
)
def test_a_check_that_cannot_mean_its_column_is_refused(notebook, engine, check, message):
    notebook.run("rows = [{'text': 'a', 'reply': 'x'}]")
    assert message in str(notebook.attempt(f'%%chat --each rows --expect "{check}"\n{{{{ text }}}}'))
    assert not engine.calls


@pytest.mark.parametrize("check", ["reply.text == row['reply']", "type(reply.text) is str"])
def test_checks_that_only_look_like_those_still_run(notebook, check):
    notebook.run("rows = [{'text': 'a', 'reply': 'a'}]")
    assert "100% passed" in notebook.run(f'%%chat --each rows --expect "{check}"\n{{{{ text }}}}')


@pytest.mark.parametrize(
    ("rows", "cell", "warning"),
    [
        ("[{'row': 1, 'gold': 2}]", "\n{{ row }}", 'write {{ row["row"] }}'),
        ("[{'Ticket Text': 1}]", "\nC: {Ticket Text}", '{{ row["Ticket Text"] }}'),
        ("[{'t': '1', 'n': 1.0}]", ' --expect "reply.text == n"\n{{ t }}', "which is not text"),
    ],
)
def test_a_slip_is_warned_of(notebook, rows, cell, warning):
    notebook.run(f"rows = {rows}")
    assert warning in notebook.run(f"%%chat --each rows{cell}")


def test_a_label_that_cannot_be_given_stands_above_the_rate(notebook):
    notebook.run("rows = [{'t': 'a b', 'label': 'a_b'}, {'t': 'c', 'label': 'c'}]")
    shown = notebook.run('%%chat --each rows --among "a b" --among c --expect "reply.text == label"\n{{ t }}')
    assert shown.index("wants 'a_b', and the text is 'a b'") < shown.index("50% passed")


@pytest.mark.parametrize(("flags", "is_refused"), [("--raw", True), ("--schema {'enum': [t]}", False)])
def test_a_raw_body_does_not_use_the_table_but_an_expression_does(notebook, flags, is_refused):
    notebook.run("rows = [{'t': 'a'}, {'t': 'b'}]")
    body = "{{ t }}" if is_refused else '"a"'
    assert (
        "uses the table" in str(notebook.attempt(f"%%chat --each rows --expect True {flags}\n{body}"))
    ) == is_refused


def test_a_table_of_labels_in_a_flag_is_refused(notebook):
    notebook.run("import numpy; labels = numpy.array([['a'], ['b']])")
    assert "`labels` has lists for items" in str(notebook.attempt("%%chat --among {{ labels }}\nq"))


def test_calibration_does_not_guess_which_list_is_the_data(engine):
    with pytest.raises(mn.ChatError, match="as a table"):
        mn.Session("m").sweep("{{ t }} {{ w }}", {"t": list("abc"), "w": list("wxyz")}, among=["a"], calibrate=True)


def test_a_check_that_changes_its_row_changes_no_other(engine):
    def expect(reply, row):
        return row["labels"].pop() == reply.text

    assert (
        mn.Session("m").sweep(["{{ t }}", "{{ t | lower }}"], [{"t": "a", "labels": ["a"]}], expect=expect).pass_rate
        == 1
    )


def test_a_large_id_beside_a_missing_one_keeps_its_digits(engine):
    table = pd.DataFrame({"id": pd.array([2**60 + 1, None], dtype="Int64"), "t": "x"})
    assert mn.Session("m").sweep("{{ t }}", table).to_pandas().id.tolist() == [2**60 + 1, None]


def test_a_comparison_says_when_it_is_the_check_that_changed(engine):
    before, after = (mn.Session("m").sweep("{{ t }}", {"t": ["a", "b"]}, expect=lambda *_, v=v: v) for v in (0, 1))
    assert "2 of the rows that changed have the same reply" in repr(after.compare(before))
