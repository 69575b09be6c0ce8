"""--among and --calibrate in a cell."""

import pytest

import mlx_notebook as mn

CELL = '%%chat -m m --each text=rows --among {{ labels }} --calibrate --expect "reply.text == text[-1]" -o runs\n{{ text }}'


def test_a_cell_answers_with_the_likeliest_text_whatever_the_defaults(notebook):
    notebook.run("%config ChatMagics.max_tokens = 1\n%config ChatMagics.temp = 0.7")
    assert notebook.run('%%chat -m m --among yes --among "not at all"\nnot at all').endswith("\nnot at all")


def test_a_calibrated_cell_shows_calibrated_answers_and_computes_only_new_rows(notebook, engine):
    notebook.run("labels, rows = ['x', 'y'], ['xxxx', 'yxxx', 'xxyy']")
    assert "3 of 3" in notebook.run(CELL, cell="sweep")
    notebook.run("rows.append('xxxxxxxx')")
    assert "3 of 4" in notebook.run(CELL, cell="sweep") and len(engine.calls) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--among a --among b --calibrate", "compares the rows of a sweep"),
        ("--among {{ [] }}", "--among was given an empty value"),
        ("--among a --max-tokens 1", "max_tokens would have no effect"),
    ],
)
def test_flags_that_cannot_apply_are_refused(notebook, engine, flags, message):
    pytest.raises(mn.ChatError, notebook.run, f"%%chat -m m {flags}\nHi").match(message)
    assert not engine.calls
