"""The conversation follows the page, where the JupyterLab extension reports it."""

import threading

import pytest
from support import scripted
from support.front_end import Page

import mlx_notebook as mn
from mlx_notebook.chat.history import History
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.notebook import extension
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.protocol.events import Failed


def chats(notebook, cells, **sources):
    """A page with a cell for each letter, which asks that letter unless it is given a source."""
    return Page(notebook, **{cell: sources.get(cell, f"%%chat\n{cell}") for cell in cells})


def asked(name="default"):
    return "".join(message["content"] for message in mn.sessions[name].messages if message["role"] != "assistant")


def last_request(engine):
    return "".join(message.text for message in engine.calls[-1].request.messages if message.role != "assistant")


@pytest.fixture
def page(notebook):
    page = chats(notebook, "ABC")
    page.run_all()
    return page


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
    assert page.stale() == "BC" and 'cell 2 ("b") has changed or raised' in page.text("C")
    page.edit("B", "%%chat\nB")
    assert page.stale() == ""
    page.edit("B", "%%chat --tmep 1\nB")
    assert page.attempt("B") and page.stale() == "C"
    page.edit("B", "%%chat -o b\nB")
    page.run("B")
    assert (page.stale(), asked(), len(engine.calls)) == ("", "ABC", 3)


def test_a_stopped_cell_is_named_with_its_system_prompt(notebook, engine):
    page, engine.manual = chats(notebook, "AB", A="%%chat --system S -o a\nA"), True
    page.run("A")
    notebook.shell.user_ns["a"].cancel()
    page.run("B")
    engine.calls[-1].finish("!")
    assert 'cell 1 ("A"), which was stopped, and its system prompt' in page.text("B")
    assert notebook.outputs["B"][0]["metadata"]["mlx_notebook"]["aside"].startswith("\n[Left out")


@pytest.mark.parametrize("line", ["", "--once", "--each x=[1]", "fork --from default"])
def test_every_kind_of_reply_says_what_it_lacks_and_goes_stale(notebook, line):
    page = chats(notebook, "SAQ", S="%%chat --role system\nS", Q=f"%%chat {line}\nQ")
    page.run("A", "Q")
    assert 'cell 1 ("S"), which has not run in this kernel, and its system prompt' in page.text("Q")
    page.run("S")
    assert page.stale() == "AQ"
    page.run("A", "Q")
    assert "[" not in page.text("Q")


def test_a_command_that_has_not_run_is_named_too(page):
    page.put("R", 2, "x = 1\n%chat reset")
    assert 'cell 3 ("x = 1 %chat reset"), which has not run' in page.text("C")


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


@pytest.mark.parametrize(
    ("command", "dropped", "left"), [("undo", "C", "AB"), ("reset", "ABC", ""), ("load default f.json", "ABC", "L")]
)
def test_a_command_marks_what_it_drops_and_acts_where_it_stands(page, notebook, tmp_path, command, dropped, left):
    (tmp_path / "f.json").write_text('[{"role": "user", "content": "L"}]')
    page.put("U", 3, f"%chat {command}")
    page.put("D", 4, "%%chat\nD")
    for _ in range(2):
        page.run_all()
        assert (page.stale(), asked()) == (dropped, f"{left}D")
    assert "aside" in notebook.outputs["C"][0]["metadata"]["mlx_notebook"]
    page.run("C")
    assert "Further down, cell 4" in page.text("C") and "C" not in page.stale()
    page.delete("U")
    assert (page.stale(), asked()) == ("D", "ABC")


def test_undo_never_drops_the_turn_above_a_stale_one_in_its_place(page, engine):
    page.put("U", 3, "%chat undo")
    page.run("U")
    page.edit("B", "%%chat\nb")
    page.run("B")
    assert asked() == "Ab"


def test_a_reset_above_empties_the_session_and_its_cells_come_back_at_once(page, engine):
    page.put("R", 0, "%chat reset")
    page.run("R")
    assert (page.stale(), asked()) == ("ABC", "")
    page.run("B")
    assert 'cell 2 ("A"), which is stale' in page.text("B")
    page.run_all()
    assert (page.stale(), asked()) == ("", "ABC")


def test_commands_that_read_see_only_the_cells_above(notebook, capsys, tmp_path):
    reads = "%chat history\n%chat list\n%chat save default f.json\n%chat inspect"
    page = chats(notebook, "ARBO", R=reads, O="%%chat other\nO")
    seen = []
    for _ in range(2):
        page.run_all()
        seen.append((page.text("R"), capsys.readouterr().out, (tmp_path / "f.json").read_text()))
    assert seen[0] == seen[1] and seen[0][1] == "default: 1 turn, scripted\n"


def test_a_fork_above_its_parent_is_refused_as_it_would_be_in_ci(notebook):
    page = chats(notebook, "AF", F="%%chat f --from default\nF")
    page.run_all()
    page.put("F", 0)
    assert page.stale() == "F" and "begins below this cell" in str(page.attempt("F"))


def test_unload_waits_for_the_replies_above_it(notebook, engine):
    page, engine.pause = chats(notebook, "ABU", B="%%chat -o b\none two", U="%chat unload"), 0.02
    page.run_all()
    assert notebook.shell.user_ns["b"].done and notebook.shell.user_ns["b"].text == "one two"


def test_an_interrupted_cell_stops_the_cells_replies_but_not_pythons(notebook, engine):
    python = "import mlx_notebook as mn; p = mn.Session().send('P'); raise KeyboardInterrupt"
    page, engine.manual = chats(notebook, "AP", A="%%chat -o a\nA", P=python), True
    page.run("A")
    assert isinstance(page.attempt("P"), KeyboardInterrupt)
    assert [notebook.shell.user_ns[name].done for name in "ap"] == [True, False]
    assert "Stopped: the kernel was interrupted" in page.text("A")


def test_a_python_turn_keeps_its_place_and_is_cut_when_a_cell_above_changes(notebook, engine):
    page = chats(notebook, "APB", P="import mlx_notebook as mn; mn.sessions['default'].send('P')")
    page.run_all()
    page.put("X", 2, "%%chat\nX")
    page.run("X", "B")
    assert asked() == "APXB"
    page.edit("A", "%%chat\na")
    page.run_all()
    assert (asked(), page.stale()) == ("aPXB", "")


@pytest.mark.parametrize("call", ["reset()", "undo()"])
def test_pythons_reset_and_undo_give_the_same_requests_in_every_run_all(notebook, call):
    sources = {"P": f"import mlx_notebook as mn; mn.sessions['default'].{call}", "F": "%%chat f --from default\nF"}
    page = chats(notebook, "AFPB", **sources)
    for _ in range(2):
        page.run_all()
        assert (asked(), asked("f"), page.stale()) == ("B", "AF", "A")
        assert "[" not in page.text("B")


def test_a_magic_in_a_thread_belongs_to_no_cell(notebook):
    def add():
        notebook.shell.run_cell_magic("chat", "--role user", "T")

    notebook.shell.user_ns["worker"] = threading.Thread(target=add)
    page = chats(notebook, "AW", W="worker.start(); worker.join()")
    page.run_all()
    page.edit("W", "pass")
    page.run("W")
    page.delete("W")
    assert asked() == "AT"


def test_two_notebooks_on_one_kernel_do_not_delete_each_others_cells(page, notebook):
    other = chats(notebook, "Z", Z="%%chat other\nZ")
    other.document = "other.ipynb"
    other.run_all()
    page.report()
    assert (asked(), asked("other"), page.stale()) == ("ABC", "Z", "")


def test_an_output_that_the_page_missed_is_sent_again_but_a_cleared_one_is_not(page, notebook):
    notebook.outputs["C"], notebook.page_messages = [], []
    page.report()
    assert notebook.page_messages == [{"cell": "C", "insert": True}]
    notebook.outputs["B"], notebook.page_messages = [], []
    page.report()
    assert [message["cell"] for message in notebook.page_messages] == ["C"]


@pytest.fixture
def restart(notebook, monkeypatch):
    """Start a new kernel under the same page."""

    def restart():
        notebook.run("%unload_ext mlx_notebook")
        mn.sessions.clear()
        monkeypatch.setattr(extension, "notebook", Notebook(default_runtime))
        notebook.run("%load_ext mlx_notebook")
        scripted.install()

    return restart


def saved_marks(page):
    page.front_end.page_messages.clear()
    page.report()
    return "".join(message["cell"] for message in page.front_end.page_messages if message.get("markup"))


def test_replies_of_an_earlier_kernel_are_marked_when_they_no_longer_follow(page, restart):
    restart()
    assert saved_marks(page) == ""
    page.run("A")
    assert saved_marks(page) == ""
    page.delete("B")
    assert saved_marks(page) == "C"
    page.put("B", 1)
    page.edit("A", "%%chat\na")
    page.run("A")
    assert saved_marks(page) == "BC"


def test_a_saved_reply_is_not_marked_for_what_a_new_kernel_cannot_know(notebook, restart):
    sources = {
        "S": "%%chat --role system\nS",
        "P": "import mlx_notebook as mn; mn.sessions['default'].send('P')",
        "U": "%chat undo",
        "F": "%%chat f --from default\nF",
        "O": "%%chat --once --before 1\nO",
    }
    page = chats(notebook, "SAPBUCFOD", **sources)
    page.run_all()
    restart()
    for cell in page.order:
        assert saved_marks(page) == ""
        page.run(cell)


def test_cells_that_were_stopped_with_the_one_above_say_only_that(notebook, engine):
    page, engine.manual = chats(notebook, "ABCD"), True
    page.run_all()
    engine.calls[0].cancel()
    assert page.stale() == "" and all("Stopped" in page.text(cell) for cell in page.order)


def test_running_a_reset_again_leaves_the_commands_below_it_in_force(notebook, engine):
    page = chats(notebook, "ZRAUB", R="%chat reset", U="%chat undo")
    page.run_all()
    page.run("R", "A", "B")
    assert (last_request(engine), asked()) == ("B", "B")


def test_deleting_a_reset_restores_the_turns_below_it(page):
    page.put("R", 1, "%chat reset")
    page.run("R")
    assert page.stale() == "ABC"
    page.delete("R")
    assert (page.stale(), asked()) == ("", "ABC")


@pytest.mark.parametrize("edited", ["%chat undo 2", "# %chat undo", "pass"])
def test_an_edited_command_makes_what_follows_it_stale(page, edited):
    page.put("U", 2, "%chat undo")
    page.run("U", "C")
    page.edit("U", "x = 1\n%chat undo")
    assert page.stale() == "B"
    page.edit("U", edited)
    assert page.stale() == "BC"


@pytest.mark.parametrize("line", ["--once", "other"])
def test_a_cell_that_was_edited_into_a_session_is_named_until_it_runs(notebook, line):
    page = chats(notebook, "AB", A=f"%%chat {line}\nA")
    page.run_all()
    page.edit("A", "%%chat\nA")
    assert 'Left out of the conversation: cell 1 ("A")' in page.text("B")


def test_a_reset_that_found_no_session_is_named_once_there_are_turns_above_it(notebook):
    page = chats(notebook, "RAB", R="%chat reset")
    page.run_all()
    assert "[" not in page.text("B")
    page.put("A", 0)
    assert 'cell 2 ("%chat reset"), which must run again' in page.text("B")


def test_a_cell_that_raised_is_said_to_have(page):
    page.put("X", 1, "%%chat\n{{ missing }}")
    assert page.attempt("X") and "which raised an error" in page.text("B")


@pytest.mark.parametrize("text", ["P", "FAIL"])
def test_a_python_turn_that_was_cut_or_failed_is_named_until_its_cell_runs_again(notebook, text):
    page = chats(notebook, "APB", P="import mlx_notebook as mn; mn.sessions['default'].send(text)")
    notebook.shell.user_ns["text"] = text
    page.run_all()
    page.edit("A", "%%chat\na")
    page.run("A", "B")
    assert "Left out of the conversation: Python's turn in cell 2" in page.text("B")
    notebook.shell.user_ns["text"] = "P"
    page.run("A", "P")
    assert asked() == "aBP" and "Python's turn" not in page.text("B")


def test_a_python_call_that_went_to_the_end_is_named_by_the_cells_that_it_passed(page):
    page.put("P", 1, "import mlx_notebook as mn; mn.sessions['default'].add('user', 'P')")
    page.put("D", 4, "%%chat\nD")
    page.run_all()
    assert asked() == "ABCPD" and "which went to the end of the session" in page.text("C")
    assert "[" not in page.text("D")


def test_a_turn_from_a_console_is_named(page, notebook):
    notebook.run("%%chat\nelsewhere", "console cell")
    page.put("D", 3, "%%chat\nD")
    page.run("D")
    assert 'also continues the cell "elsewhere", which is not in this notebook' in page.text("D")
    assert "[" not in page.text("C")


def test_save_says_what_it_left_out(page):
    page.put("X", 2, "%%chat\nX")
    page.put("S", 4, "%chat save default f.json")
    page.run("S")
    assert "Left out of the conversation: cell 3" in page.text("S")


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


@pytest.mark.parametrize(("changed", "marked"), [("A", "BCD"), ("B", "")])
def test_a_saved_reply_below_an_undo_is_stale_if_the_turn_that_it_followed_is(notebook, restart, changed, marked):
    page = chats(notebook, "ABUCD", U="%chat undo")
    page.run_all()
    restart()
    page.run("A")
    page.edit(changed, "%%chat\nnew")
    page.run(changed)
    assert saved_marks(page) == marked
