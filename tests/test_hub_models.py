"""The suite's own guard against a model's `main` moving on the Hub."""

import huggingface_hub
import pytest
from support.hub_models import COMMITS, SMOL, pinned_hub
from support.kernels import run_python

FIND = f"import huggingface_hub; print(huggingface_hub.snapshot_download({SMOL!r}))"


@pytest.mark.slow
def test_main_is_the_pinned_commit_here_and_in_children_whatever_the_developers_cache_says(tmp_path, monkeypatch):
    theirs = tmp_path / "hub" / f"models--{SMOL.replace('/', '--')}"
    for commit in (COMMITS[SMOL], "f" * 40):
        (theirs / "snapshots" / commit).mkdir(parents=True)
    (theirs / "refs").mkdir()
    (theirs / "refs" / "main").write_text("f" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    with pinned_hub({SMOL: theirs / "snapshots" / COMMITS[SMOL]}):
        assert huggingface_hub.snapshot_download(SMOL).endswith(COMMITS[SMOL])
        assert run_python(FIND).stdout.strip().endswith(COMMITS[SMOL])
    assert (theirs / "refs" / "main").read_text() == "f" * 40
    assert (theirs / "snapshots" / COMMITS[SMOL]).is_dir()


def test_tests_are_offline():
    assert huggingface_hub.is_offline_mode()
