"""What follows a failed or a stopped turn."""

import pytest
from support.front_end import chats, last_request

import mlx_notebook as mn
from mlx_notebook.chat.log.log import History
from mlx_notebook.output_comparison import comparable
from mlx_notebook.protocol.events import Failed


def test_a_stopped_cell_is_named_with_its_system_prompt(notebook, engine):
    page, engine.manual = chats(notebook, "AB", A="%%chat --system S -o a\nA"), True
    page.run("A")
    notebook.shell.user_ns["a"].cancel()
    page.run("B")
    engine.calls[-1].finish("!")
    assert 'cell 1 ("A"), which was stopped, and its system prompt' in page.text("B")
    [compared], _ = comparable([notebook.outputs["B"][0] | {"output_type": "display_data"}], [])
    assert "\n[Left out" in page.text("B") and "Left out" not in compared["data"]["text/plain"]


@pytest.mark.parametrize("cells_before_the_failure", range(1, 5))
def test_what_follows_a_failure_is_refused_however_soon_it_comes(notebook, engine, cells_before_the_failure):
    sources = {"C": "%%chat --once -o c\nC", "D": "%%chat --each x=[1] -o d\nD", "B": "%%chat -o b\nB"}
    page, engine.manual = chats(notebook, "ABCD", **sources), True
    page.run(*page.order[:cells_before_the_failure])
    engine.calls[0].fail()
    page.run(*page.order[cells_before_the_failure:])
    names = notebook.shell.user_ns
    errors = {str(reply.error) for reply in (names["b"], names["c"], names["d"][0])}
    assert errors == {
        'Refused, only because default turn 1 failed above, in cell 1 ("A"). '
        "Mend or delete that cell, or run `%chat reset default`."
    }
    assert len(engine.calls) == 1 and "Failed: Refused" in page.text("B") and page.stale() == ""


@pytest.mark.parametrize("remedy", ["mend", "delete", "reset above", "reset below"])
def test_a_refusal_ends_with_the_failure(notebook, engine, remedy):
    page = chats(notebook, "AB", A="%%chat\nFAIL")
    page.run_all()
    if remedy == "mend":
        page.edit("A", "%%chat\nA")
        page.run("A")
    elif remedy == "delete":
        page.delete("A")
    else:
        page.put("R", 0 if remedy == "reset above" else 2, "%chat reset")
        page.run("R")
    page.run("B")
    assert last_request(engine) == ("AB" if remedy == "mend" else "B")
    assert ("Left out" in page.text("B")) == remedy.startswith("reset")


def test_a_failure_in_one_session_refuses_no_other(notebook):
    page = chats(notebook, "AB", A="%%chat other\nFAIL")
    page.run_all()
    assert page.text("B") == "default · turn 1 · scripted\nB"


def test_cells_that_were_stopped_with_the_one_above_say_only_that(notebook, engine):
    page, engine.manual = chats(notebook, "ABCD"), True
    page.run_all()
    engine.calls[0].cancel()
    assert page.stale() == "" and all("Stopped" in page.text(cell) for cell in page.order)


def test_a_failure_just_before_a_cell_starts_still_refuses_it(notebook, engine, monkeypatch):
    page, engine.manual = chats(notebook, "AB", B="%%chat -o b\nB"), True
    page.run("A")
    start = History.start

    def fail_first(history, turn):
        # The event thread has ended the turn, and its callbacks are waiting for the lock.
        turn.past.pending.feed.ending = Failed(mn.ChatError("It broke."))
        start(history, turn)

    monkeypatch.setattr(History, "start", fail_first)
    page.run("B")
    assert "Refused" in str(notebook.shell.user_ns["b"].error)
