import pytest
from support.front_end import chats


@pytest.fixture
def page(notebook):
    """A page with the cells A, B and C, all run."""
    page = chats(notebook, "ABC")
    page.run_all()
    return page
