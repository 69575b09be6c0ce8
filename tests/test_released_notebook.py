"""A notebook and its recording, exactly as a release saved them, must keep passing nbval. Never refresh them."""

import shutil

import nbformat
import pytest
from support.kernels import TESTS, failed_cells, nbval, run_module

FIXTURES = TESTS / "fixtures"
SUMMARIES = {"replay": "{} replies replayed, 0", "verify": "replayed, {} verified"}


def copy_of(release, tmp_path):
    (notebook,) = shutil.copytree(FIXTURES / f"released-{release}", tmp_path / "released").glob("*.ipynb")
    return notebook


@pytest.mark.slow
@pytest.mark.parametrize("mode", SUMMARIES)
def test_it_passes_and_its_recording_is_left_alone(tmp_path, mode):
    notebook = copy_of("0.2.0", tmp_path)
    recorded = notebook.with_suffix(".jsonl").read_bytes()
    result = nbval(notebook, "--chat-mode", mode)
    assert result.returncode == 0 and SUMMARIES[mode].format(46) in result.stdout, result.stdout
    assert notebook.with_suffix(".jsonl").read_bytes() == recorded


@pytest.mark.slow
def test_one_from_the_first_release_passes_after_a_refresh_that_generates_nothing(tmp_path):
    notebook = copy_of("0.1.0", tmp_path)
    assert "0 generated, 17 reused" in run_module("mlx_notebook", "refresh", notebook).stdout
    result = nbval(notebook, "--chat-mode", "verify")
    assert result.returncode == 0 and SUMMARIES["verify"].format(17) in result.stdout, result.stdout


@pytest.mark.slow
def test_each_kind_of_output_in_it_is_compared_by_text_and_not_by_markup(tmp_path):
    saved = nbformat.read(notebook := copy_of("0.2.0", tmp_path), 4)
    changed = set()
    for number, cell in enumerate(saved.cells):
        for output in cell.outputs:
            if "text/html" in output.get("data", {}):
                output.data["text/html"] += "<hr>"
                if "--temp" not in cell.source:
                    output.data["text/plain"] += "!"
                    changed.add(number)
    nbformat.write(saved, notebook)
    assert len(changed) == 12 and failed_cells(nbval(notebook)) == changed
