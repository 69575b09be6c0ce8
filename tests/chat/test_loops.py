"""A reply that falls into a loop is reported."""

import json
from pathlib import Path

import nbformat
import pytest
from support.kernels import nbval, run_module, scripted_setup, write_notebook

import mlx_notebook as mn
from mlx_notebook.chat.replies.loops import loop_at_end
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.chat.runtime import default_runtime as runtime

SENTENCE = "The cat sat on the mat. "
PROSE = (Path(__file__).parents[2] / "notebooks" / "handbook.txt").read_text()


@pytest.mark.parametrize(
    ("text", "repeated"),
    [
        ("Once upon a time. " + SENTENCE * 40 + "The c", SENTENCE),
        ("Well" + "!" * 800, "!"),
        ("猫が座った。" * 200, "猫が座った。"),
        ("".join(f"{number}. Feed the cat\n" for number in range(200)) + "20", "N. Feed the cat\n"),
    ],
    ids=["a sentence", "one character", "no spaces", "a numbered list"],
)
def test_a_loop_is_found(text, repeated):
    assert loop_at_end(text) == repeated


def test_a_long_passage_is_a_loop_at_its_fourth_round():
    passage = PROSE[:1500]
    assert (len(loop_at_end("So:" + passage * 4)), loop_at_end("So:" + passage * 3)) == (len(passage), "")


@pytest.mark.parametrize(
    "text",
    [
        PROSE,
        SENTENCE * 20 + PROSE,
        ", ".join(map(str, range(2000))),
        json.dumps([{"id": number, "word": word} for number, word in enumerate(PROSE.split())]),
        "".join(f"{number}. Feed the cat\n" for number in range(50)),
        "|" + "---|" * 60,
    ],
    ids=["prose", "a refrain", "counting", "records", "a short list", "a table's rule"],
)
def test_ordinary_text_is_no_loop_at_any_point(text):
    assert not any(loop_at_end(text[:end]) for end in range(0, len(text), 37))


@pytest.fixture
def log():
    lines = []
    runtime.notify = lines.append
    return lines


@pytest.mark.parametrize("thinking", [False, True])
def test_a_loop_is_reported_once_while_the_reply_goes_on(engine, log, thinking):
    engine.manual = True
    reply = mn.Session("m").send("Tell a story")
    for word in (SENTENCE * 100).split():
        engine.calls[0].say(f"{word} ", thinking)
    notice = feed_of(reply).notice
    assert not reply.done and SENTENCE in notice and "--max-tokens" in notice
    assert log == [f"At the prompt that begins 'Tell a story': {notice}"]
    engine.calls[0].finish()
    assert reply.thinking + reply.text == SENTENCE * 100


def test_a_loop_is_reported_even_if_the_journal_cannot_be_written(engine, log, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_NOTEBOOK_JOURNAL", str(tmp_path))
    engine.manual = True
    reply = mn.Session("m").send("Tell a story")
    for word in (SENTENCE * 100).split():
        engine.calls[0].say(f"{word} ")
    assert SENTENCE in feed_of(reply).notice and len(log) == 1


def test_a_reply_with_max_tokens_is_not_reported(engine, log):
    assert mn.Session("m").send(SENTENCE * 100, max_tokens=5000).text == (SENTENCE * 100).strip()
    assert log == []


@pytest.mark.slow
def test_a_headless_run_logs_a_loop_and_nbval_compares_none_of_it(tmp_path):
    without_extension = (
        "import mlx_notebook as mn\nfrom support import scripted\nengine = scripted.install()\n"
        "len(mn.Session('m').send('ho ' * 500).text)"
    )
    path = write_notebook(tmp_path / "n.ipynb", without_extension, scripted_setup(), "%%chat\n{{ 'ha ' * 500 }}")
    refreshed = run_module("mlx_notebook", "refresh", path)
    assert "fallen into a loop" in refreshed.stderr and refreshed.stdout.count("fallen into a loop") == 2
    notebook = nbformat.read(path, 4)
    (shown,) = notebook.cells[2].outputs
    assert "loop" not in shown.data["text/plain"] + shown.data["text/html"]
    # This is the notebook as a version that reported no loops saved it.
    warning, notebook.cells[0].outputs = notebook.cells[0].outputs[0], notebook.cells[0].outputs[1:]
    assert "RuntimeWarning" in warning.text
    nbformat.write(notebook, path)
    checked = nbval(path)
    assert checked.returncode == 0 and "mlx_notebook: warning: At the prompt that begins 'ha ha" in checked.stdout
