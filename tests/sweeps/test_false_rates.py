"""A pass rate is about the prompt: not about a fault, a table that nothing reads, or a label that cannot be given."""

import re

import pytest

import mlx_notebook as mn
from mlx_notebook.protocol.errors import FaultError
from mlx_notebook.protocol.events import Failed

pytestmark = pytest.mark.filterwarnings("ignore::mlx_notebook.api.sweep.SweepWarning")
TICKETS = [{"text": "card arrival", "label": "card_arrival"}, {"text": "refund", "label": "refund"}]


def says_yes(reply, row):
    return reply.text == "yes"


def ended_as(engine, endings, template="{{ n }}", **options):
    """A sweep whose requests end in these replies or errors."""
    engine.manual = True
    runs = mn.Session("m").sweep(template, {"n": range(4)}, expect=says_yes, **options)
    for call, ending in zip(engine.calls, endings, strict=True):
        call.emit(Failed(ending)) if isinstance(ending, Exception) else call.finish(ending)
    return runs


def test_a_row_that_meets_a_fault_is_not_run_but_a_prompt_that_cannot_be_answered_fails(engine, tmp_path):
    runs = ended_as(engine, ["yes", "no", FaultError("The disk is full."), mn.ChatError("It is too long.")])
    runs.save(tmp_path / "runs.json")
    for each in (runs, mn.Sweep.load(tmp_path / "runs.json")):
        with pytest.warns(match="could not be run, so its pass rate covers 3 of its 4 rows"):
            assert each.pass_rate == 1 / 3
        assert each._run.warnings == [
            "1 of 4 rows could not be run, and are left out of the figures. The disk is full."
        ]
        assert each.to_pandas().passed.tolist() == [True, False, None, False]
        assert each.summary()[["rows", "stopped", "not_run"]].values.tolist() == [[3, 0, 1]]
        assert each.confusion("n").loc[2, "(not run)"] == 1
        assert repr(each) == "<Sweep 4 rows, 1 not run, 33% passed of the other 3>"


def test_a_minimum_is_not_met_by_the_rows_that_were_left(engine):
    run = ended_as(engine, ["yes", "yes", "yes", FaultError("The disk is full.")])._run
    run.min_pass = 0.1
    with pytest.raises(mn.ChatError, match="pass rate is unknown. 1 of 4 rows could not be run.*disk is full"):
        run.check_min_pass()


def test_a_fault_breaks_no_row_in_a_comparison(engine):
    endings = ["yes"] * 7 + [FaultError("It crashed.")]
    comparison = ended_as(engine, endings, ["a{{ n }}", "b{{ n }}"]).compare()
    assert comparison.broken == 0 and "leaves out 1 pair" in repr(comparison)


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_judge_that_meets_a_fault_gives_no_verdict(engine, monkeypatch, is_caught):
    monkeypatch.setattr("support.scripted.Call.fail", lambda call: call.emit(Failed(FaultError("It crashed."))))

    def judged(reply, row):
        try:
            return mn.Session("m").send(reply.text.upper()).text == "YES"
        except mn.ChatError:
            if not is_caught:
                raise
            return False

    table = mn.Session("m").sweep("{{ x }}", {"x": ["yes", "fail"]}, expect=judged).to_pandas()
    assert table.passed.tolist() == [True, None] and table.error[1] == "It crashed."


def test_a_variant_whose_model_does_not_load_has_no_rate(tiny, tmp_path):
    each = {"m": [tiny, str(tmp_path)], "n": [1, 2, 3]}
    runs = mn.Session().sweep("{{ n }}", each, model="{{ m }}", choice=["yes"], expect=says_yes)
    assert runs.summary()[["rows", "not_run"]].values.tolist() == [[3, 0], [0, 3]] and runs.pass_rate == 1


@pytest.mark.parametrize("template", ["Classify it.", "Classify {text}", ["Classify { text }", "Label it."]])
@pytest.mark.parametrize("grading", [{"expect": says_yes}, {"score": {"n": lambda reply, row: 1}}])
def test_a_checked_table_that_nothing_reads_is_refused(engine, template, grading):
    with pytest.raises(mn.ChatError, match=r"columns are 'text', 'label'\. Put one .* as in \{\{ text \}\}"):
        mn.Session("m").sweep(template, TICKETS, **grading)
    assert not engine.calls


@pytest.mark.parametrize(
    ("template", "rows", "options"),
    [
        ("q", TICKETS, {"system": "{{ text }}"}),
        ("{% for key in ['text'] %}{{ row[key] }}{% endfor %}", TICKETS, {}),
        (["q", "{{ text }}"], TICKETS, {}),
        ("q", TICKETS[:1], {}),
        ("q", TICKETS, {"expect": None}),
    ],
)
def test_a_table_that_is_read_somehow_or_not_checked_still_runs(engine, template, rows, options):
    runs = mn.Session("m").sweep(template, rows, **{"expect": says_yes} | options)
    assert runs[0].text and runs.then("yes", expect=says_yes).pass_rate == 1


@pytest.mark.parametrize(
    ("check", "warning"),
    [
        (lambda reply, row: reply.text == row["label"], "Row 0 wants 'card_arrival', and the text is 'card arrival'"),
        (lambda reply, row: reply.text.strip() in [row["label"]], "For 1 row, no --among text equals"),
        (lambda reply, row: reply == "Refund", "For 2 rows, .* wants 'Refund', and the text is 'refund'"),
        (lambda reply, row: reply.text.replace(" ", "_") == row["label"], None),
        (lambda reply, row: reply.text != row["text"], None),
        (lambda reply, row: len(reply.text) > 99, None),
    ],
)
def test_a_label_that_no_text_can_equal_is_pointed_out(engine, check, warning):
    runs = mn.Session("m").sweep("{{ text }}", TICKETS, among=["card arrival", "refund"], expect=check)
    runs.to_pandas()
    found = runs._run.warnings
    assert (len(found) == 1 and re.search(warning, found[0])) if warning else not found


def test_a_checked_list_that_nothing_reads_is_warned_of_as_it_may_only_count_repeats(engine):
    assert "The prompt uses none" in mn.Session("m").sweep("q", {"n": [1, 2]}, expect=says_yes)._run.warnings[0]
