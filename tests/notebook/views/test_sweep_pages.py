"""The rows that a table asks the kernel for."""

import re

import pytest
from support.markup import parse, text_of
from support.waiting import eventually

from mlx_notebook.notebook.views.sweep_pages import Query, answer, shown_runs
from mlx_notebook.protocol.backend import ModelIdentity

WATCHED = {"content": {"allow_stdin": True}}
SWEEP = '%%chat --each n=range(120) --expect "n % 3 > 0" --score "left=-n" --wait -o runs\nq{{ n }}'


@pytest.fixture
def token(notebook, engine):
    engine.identity = ModelIdentity("weights", prints_date=False)
    assert notebook.attempt(SWEEP, "a", WATCHED) is None
    eventually(lambda: "mlxn-run-" in notebook.text("a", "text/html"))
    return re.search(r"mlxn-run-(\w+)", notebook.text("a", "text/html"))[1]


def numbers(token, **query):
    page = answer(token, Query(**query))
    header, *rows = ([text_of(cell) for cell in row] for row in parse(page["table"]).iter("tr"))
    return [int(row[header.index("n")]) for row in rows], page["total"]


@pytest.mark.parametrize("is_reopened", [False, True])
def test_pages_come_sorted_and_filtered_from_the_sweep_or_its_kept_run(token, is_reopened):
    if is_reopened:
        shown_runs.clear()
    failures, passes = list(range(0, 120, 3)), [n for n in range(120) if n % 3]
    assert numbers(token) == ((failures + passes)[:50], 120)
    assert numbers(token, start=100) == (passes[-20:], 120)
    assert numbers(token, sort="n", start=50) == (list(range(50, 100)), 120)
    assert numbers(token, sort="left", failures=True) == (failures[::-1], 40)
    assert numbers(token, sort="reply", descending=True)[0][:2] == [119, 118]


def test_the_commands_list_the_runs_and_forget_them(notebook, token):
    assert notebook.attempt(SWEEP, "b", WATCHED) is None
    eventually(lambda: "120 of them were reused. Kept as run 2" in notebook.text("b", "text/html"))
    assert "reused" not in notebook.text("b") and "Kept" not in notebook.text("b")
    notebook.run("%chat runs", "c")
    assert re.search(r"(?s)2 .* scripted · 120 rows, 67% passed · q\{\{ n \}\}.* 1 ", notebook.text("c"))
    shown_runs.clear()
    assert answer(token, Query())
    notebook.run("%chat forget")
    assert answer(token, Query()) == {}
