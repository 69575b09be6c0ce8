"""After any editing of variables, files, defaults and tools, a reply with no mark is the one that a headless run gives."""

import hashlib
import random
import re

import pytest
from support import scripted
from support.front_end import Page

SETUP = """a, b, items = 0, 0, [0]
def tool(): return a
open("f.txt", "w").write("0")
%config ChatMagics.system = "0"
%config ChatMagics.seed = 0"""
PYTHON = [
    "a = {}",
    "b = a + {}",
    "items = [{}]",
    "items.append({})",
    "for a in range({} + 1): b = a",
    "print(a, items, {})",
    "def tool(): return b + {}",
    "open('f.txt', 'w').write('{}')",
    '%config ChatMagics.system = "{}"',
    "%config ChatMagics.seed = {}",
]
CHATS = [
    "%%chat s\n{{{{ a }}}} {}",
    "%%chat t -o r\n{{{{ b }}}} {{{{ items }}}} {}",
    "%%chat u\n{{{{ r }}}} {}",
    "%%chat s --system own\n{{% include 'f.txt' %}} {}",
    "%%chat t --tool tool\n{}",
    "%%chat s --role user\n{{{{ b }}}} {}",
    "%%chat t --once\n{}",
]


def answer(call, _pause):
    """A reply that differs for every different request, and shows what the tool gives if there is one."""
    request = call.request
    if request.tools and not request.messages[-1].result:
        call.emit(scripted.Called((scripted.ToolCall("call", "tool", "{}"),)))
        call.finish()
    else:
        call.finish("r" + hashlib.sha256(repr((call.contents, request.options.seed)).encode()).hexdigest()[:10])


def reply_in(text):
    return (found := re.search(r"^r[0-9a-f]{10}$", text, re.MULTILINE)) and found[0]


def is_python(source):
    return not source.startswith("%%chat")


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_a_reply_with_no_mark_is_the_one_that_a_headless_run_gives(notebook, restart, monkeypatch, seed):
    monkeypatch.setattr(scripted.Call, "echo", answer)
    choose = random.Random(seed)
    page = Page(notebook, setup=SETUP, first="%%chat first -o r\nfirst")

    def source():
        return choose.choice(choose.choice([PYTHON, CHATS])).format(choose.randrange(3))

    for number in range(12):
        page.put(str(number), len(page.order), source())
    page.run_all()
    assert page.stale() == ""
    for step in range(choose.randrange(1, 8)):
        cell, place = choose.choice(page.order[2:]), choose.randrange(2, len(page.order))
        match choose.choice(["edit", "edit", "insert", "move", "delete", "run"]):
            case "edit":
                page.change(cell, re.sub(r"\d(?=\D*$)", str(choose.randrange(3)), page.sources[cell]))
            case "insert":
                page.put(f"new{step}", place, source())
                page.run(f"new{step}")
            case "move":
                page.put(cell, place)
            case "delete":
                page.delete(cell)
            case "run":
                page.run(cell)
    # The Python cells are brought up to date, and some of the chat cells run among them.
    page.run(*(cell for cell in page.order if is_python(page.sources[cell]) or choose.random() < 0.2))
    page.report()
    unmarked = {cell: reply_in(text) for cell in page.order if not re.search("Stale|Left out", text := page.text(cell))}

    restart()
    headless = {cell: reply_in(notebook.run_headless(page.sources[cell])) for cell in page.order}
    assert unmarked["first"] and unmarked == {cell: headless[cell] for cell in unmarked}
