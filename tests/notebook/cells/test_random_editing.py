"""After any editing, the model has seen what the notebook shows. The oracle is the Python API, run from the top."""

import hashlib
import itertools
import random
import re

import pytest
from support import scripted
from support.front_end import Page

import mlx_notebook as mn

STEPS = 60
KINDS = [
    *["%%chat s\n{}"] * 6,
    "%%chat t\n{}",
    "%%chat s --system sys{0}\n{0}",
    "%%chat s --role user\n{}",
    "%%chat s --role system\n{}",
    "%%chat s --once\n{}",
    "%%chat f{0} --from s\n{0}",
    "%chat undo s",
    "%chat reset s",
    "%%chat s\n{0} {{{{ missing }}}}",
]


def answer(messages):
    """A reply that differs for every different request, so that a reply shows what it was made from."""
    return "r" + hashlib.sha256(repr(messages).encode()).hexdigest()[:10]


def finish(call):
    call.finish(answer([(message.role, message.text) for message in call.request.messages]))


def headless(page, engine, without=()):
    """Each cell's reply when the notebook runs from the top in new sessions, as far as its first error."""
    sessions, replies, known = {}, {}, len(engine.calls)
    for cell in (cell for cell in page.order if cell not in without):
        line, _, body = page.sources[cell].partition("\n")
        magic, name, *rest = line.split()
        reply = None
        if "missing" in body:
            continue
        try:
            if magic == "%chat":
                getattr(sessions[rest[0]], name)()
            elif "--role" in rest:
                sessions.setdefault(name, mn.Session()).add(rest[1], body)
            else:
                if "--from" in rest:
                    sessions[name] = sessions["s"].fork()
                options = {"system": rest[1]} if "--system" in rest else {"once": "--once" in rest}
                reply = sessions.setdefault(name, mn.Session()).send(body, **options)
                finish(engine.calls[-1])
        except (KeyError, mn.ChatError):
            break
        replies[cell] = reply and reply.text
    del engine.calls[known:]
    return replies


def is_stale(page, cell):
    """A reply that a command further down has dropped must still be the right reply, so it does not count."""
    text = page.text(cell)
    dropper = re.search(r"cell (\d+) .* has dropped this", text)
    is_dropped_below = dropper and int(dropper[1]) > page.order.index(cell) + 1
    return "[Stale" in text and not is_dropped_below


class Editor:
    def __init__(self, notebook, engine, seed):
        self.page, self.engine, self.random = Page(notebook), engine, random.Random(seed)
        self.words, self.undos = (f"w{number}" for number in itertools.count()), []
        self.checked = 0

    def running(self):
        return [call for call in self.engine.calls if not call.ended]

    def pick(self):
        cell = self.random.choice(self.page.order)
        self.undos.append((cell, self.page.order.index(cell), self.page.sources[cell]))
        return cell

    def insert(self):
        word = next(self.words)
        self.page.put(word, self.random.randint(1, len(self.page.order)), self.random.choice(KINDS).format(word))

    def edit(self):
        cell = self.pick()
        self.page.edit(cell, re.sub(r"\n.*", f"\n{next(self.words)}", self.page.sources[cell]))

    def rewrite(self):
        self.page.edit(self.pick(), self.random.choice(KINDS).format(next(self.words)))

    def move(self):
        self.page.put(self.pick(), self.random.randrange(len(self.page.order)))

    def delete(self):
        if len(self.page.order) > 2:
            self.page.delete(self.pick())

    def undo(self):
        if self.undos:
            self.page.put(*self.undos.pop())

    def run_one(self):
        self.page.attempt(self.random.choice(self.page.order))

    def finish_one(self):
        for call in self.running()[:1]:
            finish(call)

    def finish_all(self):
        while running := self.running():
            finish(running[0])

    def stop(self):
        for call in self.running()[:1]:
            call.cancel()

    def fail(self):
        for call in self.running()[:1]:
            call.fail()

    def start_run_all(self):
        for cell in self.page.order:
            if self.page.attempt(cell) and "missing" not in self.page.sources[cell]:
                break

    def run_all(self):
        self.start_run_all()
        self.finish_all()
        if any("missing" in self.page.sources[cell] for cell in self.page.order):
            return
        for cell, expected in headless(self.page, self.engine).items():
            text = self.page.text(cell)
            assert expected is None or text.split("\n")[1] == expected
            assert "Left out" not in text and not is_stale(self.page, cell)

    def check(self):
        """A reply that is not stale was made from exactly the cells above it, less those that it names."""
        self.page.report()
        runnable = headless(self.page, self.engine)
        for cell in runnable:
            text = self.page.text(cell)
            if not (reply := re.search(r"^r[0-9a-f]{10}$", text, re.MULTILINE)) or is_stale(self.page, cell):
                continue
            left_out = text.partition("Left out")[2]
            named = [self.page.order[int(number) - 1] for number in re.findall(r"cell (\d+) \(", left_out)]
            above = [self.page.sources[other] for other in self.page.order[: self.page.order.index(cell)]]
            # An undo counts a cell that is left out, so taking that cell away would change what it drops.
            has_gap = named or any("missing" in source for source in above)
            if not (has_gap and ("%chat undo s" in above or " more." in text)):
                expected = headless(self.page, self.engine, named) if named else runnable
                assert reply[0] == expected.get(cell, reply[0]), (cell, text, self.page.order, self.page.sources)
                self.checked += 1


ACTIONS = {
    "insert": 3,
    "edit": 2,
    "rewrite": 2,
    "move": 2,
    "delete": 2,
    "undo": 3,
    "stop": 2,
    "fail": 2,
    "run_one": 8,
    "finish_one": 4,
    "finish_all": 4,
    "start_run_all": 1,
    "run_all": 2,
}


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_each_reply_was_made_from_the_turns_above_it_or_says_otherwise(notebook, engine, monkeypatch, seed):
    editor, engine.manual = Editor(notebook, engine, seed), True
    editor.page.put("first", 0, "%%chat s\nfirst")
    for _ in range(4):
        editor.insert()
    editor.run_all()
    for action in editor.random.choices(list(ACTIONS), list(ACTIONS.values()), k=STEPS):
        getattr(editor, action)()
        editor.check()
    for cell in [cell for cell in editor.page.order if "missing" in editor.page.sources[cell]]:
        editor.page.delete(cell)
    editor.run_all()
    assert editor.checked > 0

    # A real headless run, in what is as good as a new kernel, gives the same replies as the page now shows.
    expected = {cell: reply for cell, reply in headless(editor.page, engine).items() if reply}
    mn.sessions.clear()
    engine.manual = False
    monkeypatch.setattr(scripted.Call, "echo", lambda call, _pause: finish(call))
    for cell in editor.page.order:
        result = notebook.run_headless(editor.page.sources[cell])
        assert cell not in expected or result.split("\n")[1] == expected[cell]
