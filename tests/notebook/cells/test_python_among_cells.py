"""Python's calls, threads and consoles beside a page's cells."""

import threading

import pytest
from support.front_end import asked, chats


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
