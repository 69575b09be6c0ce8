import pytest
from support import scripted
from support.front_end import chats

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.notebook import extension
from mlx_notebook.notebook.cells.notebook import Notebook


@pytest.fixture
def page(notebook):
    """A page with the cells A, B and C, all run."""
    page = chats(notebook, "ABC")
    page.run_all()
    return page


@pytest.fixture
def restart(notebook, monkeypatch):
    """Start a new kernel under the same page."""

    def restart():
        notebook.run("%unload_ext mlx_notebook")
        mn.sessions.clear()
        default_runtime.defaults = {}
        notebook.shell.config.pop("ChatMagics", None)
        notebook.shell.reset(new_session=False)
        monkeypatch.setattr(extension, "notebook", Notebook(default_runtime))
        notebook.run("%load_ext mlx_notebook")
        scripted.install()

    return restart
