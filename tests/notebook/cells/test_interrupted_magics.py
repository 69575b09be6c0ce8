"""A magic that is interrupted at any moment leaves the model seeing just what the page shows."""

import random

import pytest
from support.front_end import asked, chats
from support.interrupts import elsewhere, interrupt_at

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.notebook.magics import chat_magics


def interrupt_magics(monkeypatch):
    """Returns a function that runs a cell, and interrupts its magic at the given moment."""
    moments = {}

    def wrap(owner, name):
        run = getattr(owner, name)

        def interrupted(*args):
            if "at" not in moments:
                return run(*args)
            moments["passed"] = interrupt_at(moments.pop("at"), lambda: run(*args))
            return None

        monkeypatch.setattr(owner, name, interrupted)

    def run_cell(page, cell, moment):
        moments["at"] = moment
        page.run(cell)
        return moments["passed"]

    wrap(chat_magics.ChatCell, "run")
    wrap(chat_magics.commands, "run")
    return run_cell


@pytest.mark.parametrize(
    ("source", "outcomes"),
    [
        ("%%chat\nB", {"AC", "ABC"}),
        ("%%chat --role user\nB", {"AC", "ABC"}),
        ("%%chat --each n=[1,2]\nB{{ n }}", {"AC"}),
        ("%chat undo", {"AC", "C"}),
        ("%chat reset", {"AC", "C"}),
        ("%chat load default saved.json", {"AC", "SC"}),
    ],
)
def test_an_interrupted_magic_either_happened_or_did_not(notebook, monkeypatch, source, outcomes):
    run_cell = interrupt_magics(monkeypatch)
    saved = mn.Session()
    saved.add("user", "S")
    saved.save("saved.json")
    page = chats(notebook, "ABC", B="pass")

    def trial(moment):
        page.edit("B", "pass")
        page.run("A", "B")
        page.edit("B", source)
        moments = run_cell(page, "B", moment)
        elsewhere(runtime.pending.wait)
        page.run("C")
        seen = elsewhere(asked)
        assert seen in outcomes
        assert "ABC" not in outcomes or ("B" in seen) == bool(page.text("B"))
        return moments

    for moment in random.Random(0).choices(range(1, trial(0) + 1), k=12):
        trial(moment)
