import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from mlx_notebook.notebook.cells import executions


class Notebook:
    """A real IPython shell whose cells have ids, as in JupyterLab."""

    def __init__(self, shell):
        self.shell = shell
        self.outputs = {}
        self._by_display_id = {}
        self._cell = None
        shell.display_pub.publish = self._publish

    def _publish(self, data, metadata=None, transient=None, update=False):
        if update:
            self._by_display_id[transient["display_id"]].update(data=data, metadata=metadata)
            return
        output = {"data": data, "metadata": metadata}
        self.outputs[self._cell].append(output)
        if transient:
            self._by_display_id[transient["display_id"]] = output

    def attempt(self, source, cell=None):
        self._cell, self.outputs[cell] = cell, []
        result = self.shell.run_cell(source, cell_id=cell)
        return result.error_before_exec or result.error_in_exec

    def run(self, source, cell=None):
        if error := self.attempt(source, cell):
            raise error
        return self.text(cell)

    def text(self, cell=None, kind="text/plain"):
        return "\n".join(output["data"].get(kind, "") for output in self.outputs[cell])


@pytest.fixture
def notebook(engine, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    notebook = Notebook(shell)
    notebook.run("%load_ext mlx_notebook")
    yield notebook
    notebook.run("%unload_ext mlx_notebook")
    executions._cells.clear()
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
