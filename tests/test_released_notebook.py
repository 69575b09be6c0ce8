"""A notebook and its recording, exactly as version 0.1.0 saved them, must keep passing nbval."""

import hashlib
import shutil

import nbformat
import pytest
from support.kernels import TESTS, failed_cells, nbval

FOLDER = TESTS / "fixtures" / "released"
REPLIES = 17


@pytest.fixture
def notebook(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "released") / "released.ipynb"


def test_the_files_have_not_been_refreshed():
    """They stand for users' files. If a change makes them fail, mend the change and not these hashes."""
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in FOLDER.iterdir()} == {
        "released.ipynb": "8e5eb238197c3ef36918dcf22fbc1241629fc4b4187caafae8fb145ac7c2b7b0",
        "released.jsonl": "8ea18ff59e3efa6d0f53653f7493518a0eb0e38c9ab8e800bcb5acf2cc55cb4e",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "summary"), [("replay", f"{REPLIES} replies replayed, 0"), ("verify", f"replayed, {REPLIES} verified")]
)
def test_it_passes_and_its_recording_is_left_alone(notebook, mode, summary):
    result = nbval(notebook, "--chat-mode", mode)
    assert result.returncode == 0 and summary in result.stdout, result.stdout
    assert notebook.with_suffix(".jsonl").read_bytes() == (FOLDER / "released.jsonl").read_bytes()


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
