"""A recording that changes under a kernel whose notebook stays open."""

from datetime import date

import pytest
from support.entries import read
from support.kernels import Kernel, run_module, scripted_setup, write_notebook

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.store.recording.contents import Contents
from mlx_notebook.store.recording.file import RecordingFile

# The scripted engine echoes its prompt. This makes it add the text of a file, which stands for the model's weights.
SETUP = f"""{scripted_setup()}
%config ChatMagics.model = "m"
scripted.Call.finish = lambda call, cause: (call.say(open("weights").read()), call.emit(scripted.Finished(cause)))"""
CELLS = ["%chat record replies.jsonl", "%%chat -o a\nOne", "%%chat -o b\nTwo"]


@pytest.mark.slow
def test_run_all_follows_a_recording_that_is_deleted_or_refreshed(path, tmp_path):
    def run_all():
        for number, source in enumerate(CELLS):
            assert all(output["kind"] != "error" for output in kernel.run(source, f"cell {number}"))
        return kernel.value("a.text, b.text, len(engine.calls)")

    (tmp_path / "weights").write_text(" old")
    notebook, kernel = write_notebook(tmp_path / "n.ipynb", SETUP, *CELLS), Kernel(tmp_path)
    try:
        kernel.run(SETUP)
        assert run_all() == run_all() == "One old Two old 2"
        path.unlink()
        assert run_all() == "One old Two old 4" and read(path).keys() == {"One", "Two"}
        (tmp_path / "weights").write_text(" new")
        path.write_text(Contents(date(2020, 2, 3)).text())
        assert "Run All there and then save" in run_module("mlx_notebook", "refresh", notebook, "--regenerate").stdout
        refreshed = path.read_bytes()
        assert run_all() == "One new Two new 4" and path.read_bytes() == refreshed
    finally:
        kernel.close()


@pytest.mark.parametrize("change", ["deleted", "regenerated"])
def test_continuing_a_reply_that_the_file_has_lost_gives_a_notice(engine, path, change):
    runtime.notify = (notices := []).append
    mn.record(path, "auto")
    session = mn.Session("m")
    assert session.send("One").text and session.send("Two").text and not notices
    if change == "deleted":
        path.unlink()
    else:
        file = RecordingFile(path, date.today())
        file.keep_only([read(path)["One"] | {"text": "Other"}], file.day)
    assert session.send("Three").text == "Three"
    assert len(notices) == 1 and "no longer in replies.jsonl" in notices[0] and "Run All" in notices[0]


def test_a_replay_says_that_its_file_was_deleted(engine, path):
    mn.record(path, "auto")
    assert mn.Session("m").send("One").text
    mn.record(path, "replay")
    path.unlink()
    assert "The file has been deleted" in str(mn.Session("m").send("One").error)
