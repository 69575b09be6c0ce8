"""nbval, the pytest plugin, `mlx-notebook refresh`, nbconvert and papermill."""

import shutil
import sys

import nbformat
import papermill
import pytest
from support.kernels import (
    child_environment,
    edit_cell,
    failed_cells,
    nbval,
    run_module,
    run_python,
    scripted_setup,
    write_notebook,
)

SETUP = scripted_setup() + '\n%config ChatMagics.model = "m"'


def refresh(path, *flags):
    return run_module("mlx_notebook", "refresh", path, *flags)


def set_source(path, index, source):
    edit_cell(path, index, lambda cell: cell.update(source=source))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    cells = [f"{SETUP}\n%chat record replies.jsonl", "%%chat\nThe first", "%%chat\nThe second"]
    path = write_notebook(tmp_path_factory.mktemp("recorded") / "n.ipynb", *cells)
    assert "2 generated, 0 reused" in refresh(path).stdout
    return path


@pytest.fixture
def recorded(original, tmp_path):
    return shutil.copytree(original.parent, tmp_path / "copy") / original.name


@pytest.mark.slow
def test_nbval_fails_when_a_reply_changes_and_counts_nothing_without_a_recording(tmp_path):
    path = write_notebook(tmp_path / "n.ipynb", f"{SETUP}\nword = 'one'", "%%chat\n{{ word }}")
    assert "no recording" in refresh(path).stdout
    passed = nbval(path)
    assert passed.returncode == 0 and "mlx_notebook:" not in passed.stdout
    set_source(path, 0, f"{SETUP}\nword = 'two'")
    failed = nbval(path)
    assert failed_cells(failed) == {1} and "Cell outputs differ" in failed.stdout


@pytest.mark.slow
def test_replay_is_the_default_and_a_miss_or_a_bad_flag_fails_even_lax(recorded):
    assert "mlx_notebook: 2 replies replayed, 0 verified" in nbval(recorded).stdout
    set_source(recorded, 1, "%%chat --tmep 1\nThe first")
    result = nbval(recorded, "--nbval-lax")
    assert "2 failed, 1 passed" in result.stdout and "mlx-notebook refresh" in result.stdout
    assert "2 replies" not in result.stdout


@pytest.mark.slow
def test_chat_mode_overrides_the_notebook(recorded):
    set_source(recorded, 0, f"{SETUP}\n%chat record replies.jsonl --mode replay")
    set_source(recorded, 2, "%%chat\nNew")
    result = nbval(recorded, "--nbval-lax", "--chat-mode", "auto")
    assert result.returncode == 0 and "1 replies replayed, 0 verified, 1 generated" in result.stdout


@pytest.mark.slow
def test_refresh_rewrites_outputs_and_drops_unused_entries_only_if_it_succeeds(recorded):
    recording = recorded.with_name("replies.jsonl")
    set_source(recorded, 1, "%%chat\nEdited")
    set_source(recorded, 2, "%%chat\nFAIL")
    before = recorded.read_bytes(), recording.read_bytes()
    failed = refresh(recorded)
    assert failed.returncode == 1 and "Cell 3" in failed.stderr and "It broke" in failed.stderr
    assert (recorded.read_bytes(), recording.read_bytes()) == before
    set_source(recorded, 1, "%%chat\nThe first")
    set_source(recorded, 2, "%%chat\nEdited")
    assert "1 generated, 1 reused" in refresh(recorded).stdout
    assert "The second" not in recording.read_text() + recorded.read_text()
    assert nbformat.read(recorded, 4).cells[2].outputs[0].data["text/plain"].endswith("\nEdited")
    good = recording.read_text()
    recording.write_text(good[:-9])
    assert "2 generated, 0 reused" in refresh(recorded, "--regenerate").stdout
    assert recording.read_text() == good


@pytest.mark.slow
def test_refresh_explains_a_file_that_is_no_notebook(tmp_path):
    (tmp_path / "n.ipynb").write_text("{")
    assert "is not a notebook" in refresh(tmp_path / "n.ipynb").stderr
    assert "Cannot read" in refresh(tmp_path / "missing.ipynb").stderr


@pytest.mark.slow
def test_refresh_and_nbval_keep_no_prompts_on_disk_unless_a_folder_is_named(tmp_path):
    cell = "from mlx_notebook.engine.kv.disk.folder import chosen_folder\nassert chosen_folder(1) is None"
    path = write_notebook(tmp_path / "n.ipynb", cell)
    assert run_module("mlx_notebook", "refresh", path, MLX_NOTEBOOK_DISK_CACHE="").returncode == 0
    assert nbval(path, MLX_NOTEBOOK_DISK_CACHE="").returncode == 0
    assert failed_cells(nbval(path, MLX_NOTEBOOK_DISK_CACHE=str(tmp_path))) == {0}


@pytest.mark.slow
def test_the_plugin_is_light_to_import():
    code = "import sys, pytest; before = set(sys.modules); import mlx_notebook.pytest_plugin; print(*set(sys.modules) - before)"
    imported = run_python(code).stdout.split()
    assert "mlx_notebook.pytest_plugin" in imported and "mlx_notebook.chat" not in imported
    assert {name.partition(".")[0] for name in imported} <= {"mlx_notebook", *sys.stdlib_module_names}


@pytest.mark.slow
def test_papermill_with_a_parameter_then_nbconvert(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    path = write_notebook(
        tmp_path / "n.ipynb", "city = 'Oslo'", SETUP, "%%chat\n**{{ city }}** <script>x</script> $x^2$"
    )
    edit_cell(path, 0, lambda cell: cell.metadata.update(tags=["parameters"]))
    papermill.execute_notebook(path, tmp_path / "out.ipynb", {"city": "Lima"}, progress_bar=False)
    assert "Lima" in nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[0].data["text/plain"]
    page = run_module("nbconvert", "--to", "html", "--stdout", tmp_path / "out.ipynb").stdout
    assert "<strong>Lima</strong> &lt;script&gt;" in page and "<msup>" in page


@pytest.mark.slow
def test_a_failure_that_the_notebook_expects_refuses_nothing_below_it(tmp_path):
    path = write_notebook(tmp_path / "n.ipynb", SETUP, "%%chat\nFAIL", "%%chat\nafter")
    assert "2 failed, 1 passed" in nbval(path, "--nbval-lax").stdout
    edit_cell(path, 1, lambda cell: cell.metadata.update(tags=["raises-exception"]))
    assert "3 passed" in nbval(path, "--nbval-lax").stdout
