"""Replies that an earlier kernel left on the page are marked only when they no longer follow."""

import pytest
from support import scripted
from support.front_end import chats

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.notebook import extension
from mlx_notebook.notebook.cells.notebook import Notebook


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
