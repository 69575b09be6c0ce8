"""The scores of `among` in a recording."""

import json
from datetime import date

import pytest
from support.by_hand import write_bfloat16_model
from support.kernels import run_python
from support.tiny import write_model

import mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.engine.runners.cpu.tuning import Tuning
from mlx_notebook.store.recording.file import RecordingFile

TEXTS = ["yes", "no", "not"]
REPLAY = """
import sys
sys.modules["mlx"] = None
import json, mlx_notebook as mn
mn.record({path!r}, "replay")
print(json.dumps(mn.Session("m").send("not", among={texts!r}, prefill="n").probs))
"""


def ask(path, mode, model, texts=TEXTS, prompt="not", **options):
    mn.record(path, mode)
    reply = mn.Session(model).send(prompt, among=texts, **options)
    feed_of(reply).wait()
    mn.record(None)
    return reply


def edit_entry(path, change):
    file = RecordingFile(path, date.today())
    (entry,) = map(file.read().get, file.read().entries)
    change(entry)
    file.keep_only([entry], file.day)


@pytest.mark.slow
def test_scores_replay_with_no_mlx(engine, path):
    recorded = ask(path, "auto", "m", prefill="n").probs
    result = run_python(REPLAY.format(path=str(path), texts=TEXTS))
    assert json.loads(result.stdout) == recorded == {"yes": 0, "no": 0.5, "not": 0.5}, result.stderr
    assert '"scores":[null,-9.0,-9.0]' in path.read_text()


def test_a_request_without_among_records_neither_texts_nor_scores(engine, path):
    assert ask(path, "auto", "m", texts=None).text
    assert "among" not in path.read_text() and "scores" not in path.read_text()


@pytest.mark.parametrize("scores", ["[-1,-2]", '[-1,-2,"3"]', "[-1,-2,NaN]", "[null,null,null]", "7", "[]"])
def test_damaged_scores_are_reported_with_their_line(engine, path, scores):
    ask(path, "auto", "m")
    path.write_text(path.read_text().replace("[-10.0,-9.0,-9.0]", scores))
    pytest.raises(mn.RecordingError, mn.record, path, "replay").match("line 3: the entry is cut short or damaged")


@pytest.mark.parametrize("prefill", ["", "n"])
def test_a_verified_reply_has_the_recorded_scores(path, model, prefill):
    mn.configure(verify_tolerance=1e-3)
    assert ask(path, "auto", model, prefill=prefill).probs == ask(path, "verify", model, prefill=prefill).probs


def shift(index, by):
    return lambda entry: entry["scores"].__setitem__(index, by and entry["scores"][index] + by)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (shift(0, -0.9), None),
        (shift(0, -1.1), "The score of 'yes' drifts"),
        (shift(1, 1.1), "The score of 'no' drifts"),
        (shift(2, None), "The score of 'not' drifts"),
        (lambda entry: entry.update(text="yes"), "has been edited"),
        (lambda entry: entry["tokens"].pop(), "not those of the text with the highest score"),
    ],
)
def test_an_edit_past_the_tolerance_fails(path, model, change, message):
    assert ask(path, "auto", model).text == "no"
    edit_entry(path, change)
    reply = ask(path, "verify", model)
    assert message in str(reply.error) if message else reply.text == "no"


def test_drifted_weights_fail(path, model, tmp_path):
    ask(path, "auto", model)
    write_model(tmp_path / "model", seed=5)
    assert "drifts: the recording has" in str(ask(path, "verify", model).error)


def test_a_near_tie_that_falls_the_other_way_in_bfloat16_verifies(path, model, tmp_path, monkeypatch, on_mlx_lm):
    texts = [first + second for first in "abcdefghijklmnopqrst" for second in "abcdefghijklmnopqrst"]
    wide = mn.Session(model).send("not", among=texts).probs
    mn.unload()
    with monkeypatch.context() as patch:
        patch.setattr(Tuning, "is_on", False)
        narrow = mn.Session(write_bfloat16_model(tmp_path / "narrow")).send("not", among=texts).probs
        mn.unload()
    # This is the pair whose order the narrower precision reverses most clearly.
    pair = max(
        ([a, b] for a in texts for b in texts), key=lambda p: min(wide[p[0]] / wide[p[1]], narrow[p[1]] / narrow[p[0]])
    )
    assert ask(path, "auto", model, pair).text == pair[0]
    write_bfloat16_model(tmp_path / "model")
    monkeypatch.setattr(Tuning, "is_on", False)
    assert mn.Session(model).send("not", among=pair).text == pair[1]
    assert ask(path, "verify", model, pair).text == pair[0]
