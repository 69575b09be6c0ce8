"""A notebook and its recording, exactly as a release saved them, must keep passing nbval. Never refresh them."""

import shutil

import nbformat
import pytest
from support.kernels import TESTS, failed_cells, nbval

FIXTURES = TESTS / "fixtures"


@pytest.fixture
def notebook(tmp_path):
    return shutil.copytree(FIXTURES / "released-0.1.0", tmp_path / "released") / "released.ipynb"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "summary"), [("replay", "{} replies replayed, 0"), ("verify", "replayed, {} verified")]
)
@pytest.mark.parametrize(("release", "replies"), [("0.1.0", 17), ("0.2.0", 46)])
def test_it_passes_and_its_recording_is_left_alone(tmp_path, release, replies, mode, summary):
    (notebook,) = shutil.copytree(FIXTURES / f"released-{release}", tmp_path / "released").glob("*.ipynb")
    recorded = notebook.with_suffix(".jsonl").read_bytes()
    result = nbval(notebook, "--chat-mode", mode)
    assert result.returncode == 0 and summary.format(replies) in result.stdout, result.stdout
    assert notebook.with_suffix(".jsonl").read_bytes() == recorded


@pytest.mark.slow
def test_each_kind_of_output_in_it_is_compared_by_text_and_not_by_markup(notebook):
    saved = nbformat.read(notebook, 4)
    changed = set()
    for number, cell in enumerate(cell for cell in saved.cells if cell.cell_type == "code"):
        for output in cell.outputs:
            if "text/html" in output.get("data", {}):
                output.data["text/html"] += "<hr>"
                if "inspect" not in cell.source and cell.source != "%chat history copy":
                    output.data["text/plain"] += "!"
                    changed.add(number)
    nbformat.write(saved, notebook)
    assert len(changed) == 14 and failed_cells(nbval(notebook)) == changed
