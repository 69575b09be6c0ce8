"""Replies that an earlier kernel left on the page are marked only when they no longer follow."""

import pytest
from support.front_end import Page, chats


def saved_marks(page):
    page.report()
    return "".join(cell for cell in page.stale() if "has dropped" not in page.mark(cell))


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
        assert saved_marks(page) == "", cell
        page.run(cell)


@pytest.mark.parametrize(("changed", "marked"), [("A", "BCD"), ("B", "")])
def test_a_saved_reply_below_an_undo_is_stale_if_the_turn_that_it_followed_is(notebook, restart, changed, marked):
    page = chats(notebook, "ABUCD", U="%chat undo")
    page.run_all()
    restart()
    page.run("A")
    page.edit(changed, "%%chat\nnew")
    page.run(changed)
    assert saved_marks(page) == marked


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


def two_countries(notebook):
    sources = {"i": 'c = "Italy"', "A": "%%chat a -o a\n{{ c }}", "f": 'c = "France"', "B": "%%chat b\n{{ c }}"}
    return Page(notebook, s='%config ChatMagics.system = "S"', **sources, C="%%chat a\nC", R="%%chat r\n{{ a }}")


@pytest.mark.parametrize("was_headless", [False, True])
def test_a_name_is_unknown_until_the_cell_that_sets_it_has_run(notebook, restart, was_headless):
    page = two_countries(notebook)
    if was_headless:
        for cell, source in page.sources.items():
            notebook.run_headless(source)
            notebook.outputs[cell] = notebook.outputs.pop(None)
    else:
        page.run_all()
    restart()
    assert saved_marks(page) == ""
    for cell in "si":
        page.run(cell)
        assert saved_marks(page) == ""
    page.change("i", 'c = "Spain"')
    assert saved_marks(page) == "ACR" and page.mark("A") == "`c` has changed. Run the cell again."
    page.change("i", 'c = "Italy"')
    page.run("f")
    # What the last cell read is not bound yet, so its mark cannot come off.
    assert saved_marks(page) == "R"
    page.run("i", "A")
    page.change("f", 'c = "Peru"')
    assert saved_marks(page) == "B"


def test_a_file_that_changed_while_the_notebook_was_closed_marks_its_reply(notebook, restart, tmp_path):
    (tmp_path / "notes.md").write_text("one")
    page = Page(notebook, p="x = 1", A='%%chat\n{% include "notes.md" %}')
    page.run_all()
    restart()
    (tmp_path / "notes.md").write_text("two")
    assert saved_marks(page) == "A" and "the file `notes.md`" in page.mark("A")


def test_run_stale_cells_names_what_a_new_kernel_lacks(notebook, restart):
    page = two_countries(notebook)
    page.run_all()
    restart()
    page.change("i", 'c = "Spain"')
    assert "the default `system` from cell 1" in page.run_stale()[1]
    page.run("s")
    assert page.run_stale() == ("ACR", None) and saved_marks(page) == ""
