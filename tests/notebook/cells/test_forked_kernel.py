"""A worker that a kernel forks has its own copy of the sessions, and no say in what the page shows."""

import pytest
from support.forks import in_child
from support.front_end import asked, chats

import mlx_notebook as mn


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_child_that_resets_a_session_marks_no_output(notebook):
    page = chats(notebook, "AB")
    page.run_all()
    assert not page.stale()

    def reset():
        mn.sessions["default"].reset()
        return asked(), page.stale()

    assert in_child(reset) == ("", "")
    assert asked() == "AB"
