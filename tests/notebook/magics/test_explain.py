"""`%chat explain` asks about the last error."""

import pytest
from support.front_end import chats

import mlx_notebook as mn


def question_after(notebook, engine, *cells):
    for cell in cells:
        notebook.attempt(cell)
    notebook.run("%chat explain")
    return engine.calls[-1].contents[-1]


def test_the_model_gets_the_cell_and_its_traceback_and_the_output_shows_them(notebook, engine):
    cell = "x = '{{ raw }} <b>'\nhalf(0)"
    question = question_after(notebook, engine, "def half(n):\n    return 1 // n", cell, "fine = 1")
    assert question.startswith(
        f"This Python cell failed:\n\n```python\n{cell}\n```\n\n```\nTraceback (most recent call last):\n"
        "  A cell, line 2\n    half(0)\n  A cell, line 2, in half\n    return 1 // n\nZeroDivisionError: "
    )
    shown = notebook.outputs[None][0]["data"]
    assert shown["text/plain"] == question and "&lt;b&gt;" in shown["text/html"]


def test_it_is_a_turn_that_can_be_followed_up_and_that_a_rerun_replaces(notebook, engine):
    page = chats(notebook, "FEQ", F="{}['a']", E="%chat explain fix", Q="%%chat fix\nQ")
    page.attempt("F")
    page.run("E", "Q")
    assert "KeyError: 'a'" in engine.calls[-1].contents[0]
    page.edit("F", "[][0]")
    page.attempt("F")
    page.run("E")
    assert page.stale() == "Q" and len(mn.sessions["fix"].messages) == 2


def test_a_cell_below_says_that_the_explanation_has_not_run(notebook):
    page = chats(notebook, "EQ", E="%chat explain")
    page.run("Q")
    assert '"%chat explain"' in page.text("Q")


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("x = 1\nif x\n  pass", "SyntaxError in line 2: expected ':'\n    if x"),
        ("import json\njson.loads('{')", "json.loads('{')\n  Inside Python's standard library\nJSONDecodeError"),
        (
            "import pandas\npandas.DataFrame({'a': [1]})['b']",
            "```\nTraceback (most recent call last):\n  Inside pandas\nKey",
        ),
        ("raise SystemExit(2)", "SystemExit: 2"),
        ("raise ValueError(object())", "ValueError: <object object at 0x…>"),
        ("try: [][0]\nexcept Exception: raise KeyError", "index out of range\n\nThat led to:\n\nTraceback"),
        ("raise ExceptionGroup('many', [KeyError(1)])", "\n  KeyError: 1"),
        ("def f(): f()\nf()", "f()\n  A cell, line 1, in f\n    def f(): f()\nRecursionError"),
        ("raise ValueError('\\ud83d' + 'a' * 10**6)", "characters left out]"),
        ("'''```'''; 1 / 0", "````python\n"),
        ("%%chat --tmep 1\nHi", "Inside mlx_notebook\nChatError"),
    ],
)
@pytest.mark.filterwarnings("ignore:To exit")
def test_the_question_is_short_and_the_same_on_every_run_and_machine(notebook, engine, cell, wanted):
    notebook.run("%xmode Minimal")  # IPython takes half a minute to draw its own traceback of a recursion.
    question = question_after(notebook, engine, cell)
    assert wanted in question and len(question) < 2000 and ".py" not in question
    assert question_after(notebook, engine, cell) == question


def test_neither_its_own_mistake_nor_an_interrupt_becomes_the_last_error(notebook, engine):
    assert "KeyError" in question_after(notebook, engine, "{}[1]", "%chat explain a b", "raise KeyboardInterrupt")


def test_with_no_error_it_says_so_each_time(notebook):
    assert all("No cell has failed" in str(notebook.attempt("%chat explain")) for _ in range(2))
