import pytest

from mlx_notebook.cli import report
from mlx_notebook.cli.main import main
from mlx_notebook.engine.runners.mlx_lm import prefix_attention


@pytest.fixture(autouse=True)
def a_short_prefix(monkeypatch, on_mlx_lm):
    monkeypatch.setattr(report, "RULES", report.RULES[:300])
    monkeypatch.setattr(report.time, "sleep", lambda seconds: None)


def test_a_sound_engine_passes_every_check(tiny, capsys):
    assert main(["report", "-m", tiny]) == 0
    names = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()[3:]]
    assert names == ["One stream", "Burst", "Sweep", "Labels", "Follow-up"]


def test_wrong_attention_over_a_shared_prefix_is_reported(tiny, capsys, monkeypatch):
    monkeypatch.setattr(prefix_attention, "attend_after_prefix", lambda queries, *_: queries)
    assert main(["report", "-m", tiny]) == 1
    assert "Sweep: FAILED" in capsys.readouterr().out
