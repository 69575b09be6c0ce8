"""The conversation follows the page, where the JupyterLab extension reports it."""

import pytest
from support.front_end import asked, chats, last_request


def test_an_inserted_cell_takes_its_place(page, engine):
    page.put("X", 1, "%%chat\nX")
    assert 'Left out of the conversation: cell 2 ("X"), which has not run in this kernel.' in page.text("C")
    page.run("X")
    assert (last_request(engine), page.stale()) == ("AX", "BC")
    page.run("B", "C")
    assert (asked(), page.stale(), page.text("C")) == ("AXBC", "", "default · turn 4 · scripted\nC")


def test_a_move_makes_replies_stale_and_moving_back_restores_them(page, engine):
    page.put("C", 1)
    assert (page.stale(), asked()) == ("C", "AB")
    assert "cell 2" in page.text("B")
    page.put("C", 2)
    assert (page.stale(), asked(), len(engine.calls)) == ("", "ABC", 3)
    page.put("C", 1)
    page.run_all()
    assert (page.stale(), asked()) == ("", "ACB")


def test_undoing_a_deletion_restores_its_turn_even_after_other_cells_ran(page, engine):
    page.delete("B")
    assert (page.stale(), asked()) == ("C", "A")
    page.run("A")
    page.put("B", 1)
    page.run("C")
    assert (page.stale(), asked(), len(engine.calls)) == ("", "ABC", 3)


def test_an_edit_is_marked_before_it_is_run_and_taking_it_back_clears_that(page, engine):
    page.edit("B", "%%chat\nb")
    assert page.stale() == "BC" and 'cell 2 ("b"), which has changed or raised' in page.text("C")
    page.edit("B", "%%chat\nB")
    assert page.stale() == ""
    page.edit("B", "%%chat --tmep 1\nB")
    assert page.attempt("B") and page.stale() == "C"
    page.edit("B", "%%chat -o b\nB")
    page.run("B")
    assert (page.stale(), asked(), len(engine.calls)) == ("", "ABC", 3)


@pytest.mark.parametrize("line", ["", "--once", "--each x=[1]", "fork --from default"])
def test_every_kind_of_reply_says_what_it_lacks_and_goes_stale(notebook, line):
    page = chats(notebook, "SAQ", S="%%chat --role system\nS", Q=f"%%chat {line}\nQ")
    page.run("A", "Q")
    assert 'cell 1 ("S"), which has not run in this kernel, and its system prompt' in page.text("Q")
    page.run("S")
    assert page.stale() == "AQ"
    page.run("A", "Q")
    assert "[" not in page.text("Q")


def test_a_fork_above_its_parent_is_refused_as_it_would_be_in_ci(notebook):
    page = chats(notebook, "AF", F="%%chat f --from default\nF")
    page.run_all()
    page.put("F", 0)
    assert page.stale() == "F" and "begins below this cell" in str(page.attempt("F"))


def test_an_output_that_the_page_missed_is_sent_again_but_a_cleared_one_is_not(page, notebook):
    notebook.outputs["C"], notebook.page_messages = [], []
    page.report()
    assert notebook.page_messages == [{"cell": "C", "insert": True}]
    notebook.outputs["B"], notebook.page_messages = [], []
    page.report()
    assert [message["cell"] for message in notebook.page_messages] == ["C"]


@pytest.mark.parametrize("line", ["--once", "other"])
def test_a_cell_that_was_edited_into_a_session_is_named_until_it_runs(notebook, line):
    page = chats(notebook, "AB", A=f"%%chat {line}\nA")
    page.run_all()
    page.edit("A", "%%chat\nA")
    assert 'Left out of the conversation: cell 1 ("A")' in page.text("B")


def test_a_cell_that_raised_is_said_to_have(page):
    page.put("X", 1, "%%chat\n{{ missing }}")
    assert page.attempt("X") and "which raised an error" in page.text("B")


def test_a_deletion_just_after_the_notebook_is_renamed_counts(page):
    page.document = "renamed.ipynb"
    page.delete("B")
    assert (page.stale(), asked()) == ("C", "A")


def test_a_cell_that_comes_back_without_its_reply_has_not_run(page, notebook):
    page.delete("B")
    notebook.outputs["B"] = []  # This is what turning a cell into Markdown and back does.
    page.put("B", 1)
    page.run("C")
    assert asked() == "AC" and 'cell 2 ("B"), which has not run' in page.text("C")
