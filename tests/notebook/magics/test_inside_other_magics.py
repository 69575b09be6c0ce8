"""%%chat under %%time, %%capture and the like, and magics that a user's thread runs."""

import threading

import pytest
from support.front_end import asked, chats, last_request

import mlx_notebook as mn

TIMEIT = "%%timeit -n2 -r2"
OUTER = ["%%time", "%%capture", "%%prun -q", TIMEIT, "%%capture\n%%time", "%%time\n\n%%capture"]


@pytest.fixture
def third_party(notebook):
    """Registers %%run_it, which runs its body, and %%keep_it, which only keeps it."""
    shell, kept = notebook.shell, []
    shell.register_magic_function(lambda line, cell: shell.run_cell(cell).raise_error(), "cell", "run_it")
    shell.register_magic_function(lambda line, cell: kept.append((line, cell)), "cell", "keep_it")
    return kept


@pytest.mark.parametrize("outer", [*OUTER, "%%run_it", "%%time\n%%run_it\n%%capture"])
@pytest.mark.parametrize("body", [">>> n = 2\n... n\n2", "In [1]: a\n   ...: b", "It's (open '''", "    a\n  b\n c;"])
def test_the_body_arrives_as_typed(notebook, engine, third_party, outer, body):
    notebook.run(f"{outer}\n%%chat\n{body}")
    assert asked() == body and {call.contents[-1] for call in engine.calls} == {body}


def test_a_magic_that_does_not_run_its_body_gets_it_as_typed(notebook, third_party, tmp_path):
    cell = "%%chat\n>>> a\n"
    notebook.run(f"%%keep_it a b\n{cell}")
    notebook.run(f"%%writefile cell.txt\n{cell}")
    assert third_party == [("a b", cell)] and (tmp_path / "cell.txt").read_text() == cell


@pytest.mark.parametrize("outer", ["%%writefile cell.txt", "%%script false --no-raise-error"])
def test_a_cell_that_is_only_text_is_no_missing_turn(notebook, outer):
    page = chats(notebook, "AWB", W=f"{outer}\n%%chat\nW")
    page.run("A", "B")
    assert asked() == "AB" and "[" not in page.text("B")


@pytest.mark.parametrize("outer", OUTER)
@pytest.mark.parametrize("flags", ["", "--each n=[1,2]"])
def test_the_outer_magic_ends_after_the_reply_does(notebook, engine, outer, flags):
    engine.pause = 0.01
    chats(notebook, "A", A=f"{outer}\n%%chat -o r {flags}\none two three").run_all()
    assert notebook.shell.user_ns["r"].done and all(call.ended for call in engine.calls)


@pytest.mark.parametrize("cell", ["%%capture kept\n%%chat\nsay B;", "with capture_output() as kept: chat('say B;')"])
def test_capture_holds_the_finished_reply_and_the_cell_shows_nothing(notebook, engine, cell):
    notebook.run("from IPython.utils.capture import capture_output")
    notebook.run("chat = lambda body: get_ipython().run_cell_magic('chat', '', body)")
    engine.pause = 0.01
    page = chats(notebook, "B", B=cell)
    page.run_all()
    page.report()
    (output,) = notebook.shell.user_ns["kept"].outputs
    assert output.data["text/plain"].endswith("say B;") and set(output.data) == {"text/plain", "text/html"}
    # It may be shown in any cell, so it must not claim to be that cell's turn.
    assert not output.metadata["mlx_notebook"].get("place")
    assert page.text("B") == "" and notebook.page_messages == []


def test_a_captured_turn_comes_back_with_its_deleted_cell(notebook):
    page = chats(notebook, "ABC", B="%%capture\n%%chat\nB")
    page.run_all()
    page.delete("B")
    assert page.stale() == "C"
    page.put("B", 1)
    assert (asked(), page.stale()) == ("ABC", "")


def test_a_mistake_that_capture_swallows_loses_no_turn(notebook):
    page = chats(notebook, "AB", A="%%capture\n%%chat\nA")
    page.run_all()
    page.edit("A", "%%capture\n%%chat --tmep 1\nA")
    page.run("A")
    assert asked() == "AB"


def test_a_mistake_that_capture_swallows_is_named_below(notebook):
    notebook.run_headless("%%chat\nA")
    notebook.run_headless("%%capture\n%%chat --tmep 1\nB")
    assert 'the cell "B"' in notebook.run_headless("%%chat\nC")


@pytest.mark.parametrize("flags", ["", "--once", "--each n=[1]"])
def test_timeit_generates_the_same_request_in_every_loop_and_keeps_one_turn(notebook, engine, flags):
    page = chats(notebook, "ABC", B=f"{TIMEIT}\n%%chat {flags}\nB")
    page.run_all()
    for _ in range(2):
        assert [len(call.contents) for call in engine.calls if call.contents[-1] == "B"] == [3] * 4
        assert len(notebook.outputs["B"]) == 1
        assert (asked(), page.stale()) == ("AC" if flags else "ABC", "")
        engine.calls.clear()
        page.run("B")


def test_timeit_forks_and_writes_once(notebook, engine):
    chats(notebook, "AFW", F=f"{TIMEIT}\n%%chat f --from default\nF", W=f"{TIMEIT}\n%%chat f --role user\nW").run_all()
    assert (asked("f"), last_request(engine), len(engine.calls)) == ("AFW", "AF", 5)


def test_timeit_keeps_one_turn_in_a_console_too(notebook, engine):
    notebook.run(f"{TIMEIT}\n%%chat\nA")
    assert [call.contents for call in engine.calls] == [["A"]] * 4 and asked() == "A"


def test_a_failure_in_a_later_loop_is_not_timed_as_a_reply(notebook, engine, monkeypatch):
    submit = engine.submit

    def fail_after_the_first(request, emit):
        engine.manual = bool(engine.calls)
        cancel = submit(request, emit)
        engine.calls[-1].fail("It broke.")
        return cancel

    monkeypatch.setattr(engine, "submit", fail_after_the_first)
    error = notebook.attempt(f"{TIMEIT}\n%%chat\nA")
    assert isinstance(error, mn.ChatError) and "It broke." in str(error)


@pytest.mark.parametrize("cell", ["%%chat --role user\nT", "%%capture\n%%chat --role user\nT"])
def test_a_cell_that_a_thread_runs_belongs_to_no_cell(notebook, cell):
    notebook.shell.user_ns["worker"] = threading.Thread(target=notebook.shell.run_cell, args=[cell])
    page = chats(notebook, "AW", W="worker.start(); worker.join()")
    page.run("A")
    request = {"metadata": page._metadata() | {"cellId": "W"}, "content": {"allow_stdin": True}}
    assert notebook.attempt(page.sources["W"], "W", request) is None
    page.edit("W", "pass")
    page.run("W")
    assert asked() == "AT"


def test_a_cell_that_a_callback_runs_later_does_not_replace_the_last_cell(notebook):
    request = {"metadata": {"cellId": "A"}, "content": {"allow_stdin": True}}
    assert notebook.attempt("%%chat\nA", "A", request) is None
    notebook.shell.run_cell("%%chat --role user\nT")
    assert asked() == "AT"
