import pytest
from IPython.core.interactiveshell import InteractiveShell
from support.front_end import FrontEnd
from traitlets.config import Config

from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.notebook import extension
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.views import pump


@pytest.fixture
def notebook(engine, monkeypatch, tmp_path):
    """A shell with the extension loaded, on the scripted engine."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setattr(extension, "notebook", Notebook(default_runtime))
    monkeypatch.setattr(pump, "FRAME_SECONDS", 0)
    monkeypatch.setattr(pump, "MESSAGES_A_SECOND", 1e9)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    notebook = FrontEnd(shell)
    notebook.run("%load_ext mlx_notebook")
    yield notebook
    notebook.run("%unload_ext mlx_notebook")
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
