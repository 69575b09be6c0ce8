"""Running cells again where the front end sends cell ids but no order, as VS Code does."""

import pytest

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.notebook.cells import order
from mlx_notebook.notebook.views.pump import pump


@pytest.fixture
def run(notebook):
    notebook.run("%config ChatMagics.live = True", "setup")
    return lambda cell, line, body: notebook.run(f"%%chat {line}\n{body}", cell)


def said(name="default"):
    return [message["content"] for message in mn.sessions[name].messages]


def stale(notebook):
    pump.close()
    return [cell for cell in notebook.outputs if "Stale" in notebook.text(cell)]


def test_an_edit_replaces_its_turn_and_cuts_the_later_ones(notebook, run, engine):
    for cell in "abc":
        run(cell, "", cell)
    run("b", "-o r", "B")
    assert (said(), stale(notebook)) == (["a", "a", "B", "B"], ["c"])
    assert engine.calls[-1].request.draft == (1,)
    assert [reply.text for reply in notebook.shell.user_ns["r"].earlier] == ["b"]
    run("c", "", "c")
    assert (engine.calls[-1].contents, stale(notebook)) == (["a", "a", "B", "B", "c"], [])


def test_an_unchanged_run_is_instant_and_nothing_goes_stale(notebook, run, engine):
    cells = [
        ("s", "--role system", "S"),
        ("a", "", "a"),
        ("o", "--once", "o"),
        ("f", "f --from default", "f"),
        ("b", "", "b"),
    ]
    first = [run(*cell) for cell in cells]
    assert [run(*cell) for cell in cells] == first
    assert (len(engine.calls), stale(notebook), said()) == (4, [], ["S", "a", "a", "b", "b"])
    notebook.run("%chat reset")
    assert [run(*cell) for cell in cells] == first and len(engine.calls) == 4


def test_editing_a_system_prompt_keeps_the_written_messages_below_it(notebook, run):
    for role in ("system", "user", "assistant"):
        run(role, f"--role {role}", role)
    run("q", "", "q")
    run("note", "--role user", "note")
    run("system", "--role system", "edited")
    assert (said(), stale(notebook)) == (["edited", "user", "assistant", "note"], ["q"])


def test_sticky_options_are_replaced_too(notebook, run, engine):
    for undo in ("", "%chat undo"):
        run("a", "--system S -m other", "a")
        notebook.run(undo)
        run("a", "", "a")
        assert (said(), engine.calls[-1].request.model.name) == (["a", "a"], "scripted")


@pytest.mark.parametrize(
    "typo", ["%%chat --tmep 1\na", "%%chat\n{{ missing }}", "%%caht\na", "%%chat --regex a --choice b\na"]
)
def test_a_typo_destroys_nothing(notebook, run, typo):
    for cell in "ab":
        run(cell, "", cell)
    assert notebook.attempt(typo, "a")
    assert (said(), stale(notebook)) == (["a", "a", "b", "b"], [])
    run("a", "", "A")
    assert said() == ["A", "A"]


def test_a_run_cancels_its_unfinished_reply_and_keeps_messages_queued_behind_it(notebook, run, engine):
    engine.manual = True
    run("a", "", "a")
    run("note", "--role user", "note")
    run("b", "-o b", "b")
    run("a", "", "A")
    assert engine.calls[0].cancelled and notebook.shell.user_ns["b"].finish_reason == "cancelled"
    engine.calls[1].finish("!")
    assert (said(), stale(notebook)) == (["A", "!", "note"], [])
    assert "Stopped: a cell before it was changed" in notebook.text("b")


def test_a_loop_appends_and_is_undone_once_for_each_run(notebook, run, engine):
    def loop(words):
        notebook.run(f"for w in {words!r}:\n    get_ipython().run_cell_magic('chat', '', '{{{{ w }}}}')", "loop")

    loop("xy")
    run("after", "", "z")
    loop("xy")
    assert (said(), stale(notebook), len(engine.calls)) == (list("xxyyzz"), [], 3)
    loop("xyw")
    assert (said(), stale(notebook)) == (list("xxyyww"), ["after"])
    loop("x")
    assert said() == list("xx")
    loop("vu")
    assert said() == list("vvuu")


@pytest.mark.parametrize("line", ["--once", "fork --from default", "--each x=[1]"])
def test_a_branch_keeps_its_point_while_that_turn_is_in_the_history(notebook, run, engine, line):
    run("a", "", "a")
    run("branch", line, "q")
    run("b", "", "b")
    run("branch", line, "q2")
    assert engine.calls[-1].contents == ["a", "a", "q2"]
    run("a", "", "A")
    run("b", "", "b")
    run("branch", line, "q2")
    assert engine.calls[-1].contents == ["A", "A", "q2"]
    notebook.run("%chat reset")
    run("c", "", "c")
    run("branch", line, "q2")
    assert engine.calls[-1].contents == ["c", "c", "q2"]


def test_editing_a_fork_cell_cuts_only_the_fork(notebook, run):
    run("a", "", "a")
    run("f", "f --from default", "f")
    run("g", "f", "g")
    run("f", "f --from default", "F")
    assert (said(), said("f"), stale(notebook)) == (list("aa"), list("aaFF"), ["g"])
    run("f", "f", "F")
    assert (said(), said("f")) == (list("aa"), list("FF"))


def test_a_cell_that_moves_stops_chatting_or_is_deleted_takes_its_turn_away(notebook, run, engine):
    for cell in "abcd":
        run(cell, "", cell)
    run("d", "--once", "d")
    assert (said(), len(engine.calls)) == (list("aabbcc"), 4)
    run("c", "other", "c")
    assert (said(), said("other")) == (list("aabb"), list("cc"))
    notebook.run("1 + 1", "c")
    notebook.attempt("pass", "next", {"metadata": {"deletedCells": ["a"]}})
    assert (said(), said("other"), stale(notebook)) == ([], [], ["b", "d"])


def test_python_calls_are_not_undone(notebook, run):
    run("a", "", "a")
    for _ in range(2):
        notebook.run("import mlx_notebook as mn; mn.sessions['default'].send('p')", "python")
    assert said() == list("aapppp")


def test_a_random_seed_a_new_recording_or_a_failure_is_never_reused(notebook, run, engine):
    for _ in range(2):
        run("a", "a --seed random", "a")
        notebook.attempt("%%chat b\nFAIL", "b")
    run("c", "c -m m", "c")
    for _ in range(2):
        notebook.run("%chat record r.jsonl --mode auto")
        run("c", "c -m m", "c")
    assert len(engine.calls) == 6


@pytest.mark.slow
def test_superseded_replies_and_finished_widgets_are_released(notebook, run, engine):
    import gc

    from ipywidgets.widgets.widget import _instances

    engine.pause, engine._keep_calls = 0.001, False

    def replies_alive():
        gc.collect()
        return sum(type(each) is mn.Reply for each in gc.get_objects())

    before, widgets = replies_alive(), len(_instances)
    for number in range(30):
        run("a", "", f"take {number}")
        runtime.pending.wait()
    pump.close()
    assert replies_alive() - before <= 12 and len(_instances) == widgets


def test_a_failed_edit_keeps_its_place_and_its_last_reply(notebook, run, engine):
    run("a", "", "a")
    run("note", "--role user", "note")
    assert "Failed: It broke" in run("a", "", "FAIL")
    run("a", "", "a")
    assert (said(), len(engine.calls)) == (["a", "a", "note"], 2)


def test_a_question_asked_too_early_sees_the_document_but_not_later_turns(notebook, run, engine):
    run("q", "--once", "q")
    run("document", "--role user", "document")
    run("later", "", "later")
    run("q", "--once", "q")
    assert engine.calls[-1].contents == ["document", "q"]


def test_from_never_drops_another_cells_turns_but_a_stopped_fork_can_be_retried(notebook, run, engine):
    run("a", "", "a")
    run("b", "b", "b")
    assert "already has turns" in str(notebook.attempt("%%chat b --from default\nq", "new"))
    run("f", "f --from default", "FAIL")
    run("f", "f --from default", "f")
    assert (said("b"), said("f")) == (list("bb"), list("aaff"))


def test_reset_keeps_the_first_model_until_its_cell_drops_it(notebook, run):
    run("a", "-m first", "a")
    run("b", "-m second", "b")
    notebook.run("%chat reset")
    assert "first" in run("once", "--once", "q")
    assert "scripted" in run("a", "", "a")


@pytest.mark.parametrize("cells", ["axbc", "acb", "cab", "ac", "xa"])
def test_one_run_all_makes_the_requests_of_the_notebooks_new_order(notebook, run, engine, cells):
    for cell in "abc":
        run(cell, "", cell)
    notebook.run("pass", "setup")
    for cell in cells:
        run(cell, "", cell)
    assert said()[::2] == list(cells) and not set(cells) & set(stale(notebook))


def test_a_cell_run_long_after_the_first_cell_keeps_its_place(notebook, run, monkeypatch):
    for cell in "abc":
        run(cell, "", cell)
    monkeypatch.setattr(order, "RUN_ALL_GAP_SECONDS", 0)
    notebook.run("pass", "setup")
    run("c", "", "C")
    assert said()[::2] == list("abC")


def test_a_cell_below_a_stale_one_stays_in_place_and_names_it(notebook, run):
    for cell in "abc":
        run(cell, "", cell)
    run("a", "", "A")
    assert 'the cell "b", which is stale' in run("c", "", "c")
    run("b", "", "b")
    assert (said()[::2], stale(notebook)) == (["A", "b"], ["c"])


def test_a_deleted_cell_that_runs_again_is_back_in_its_place(notebook, run):
    for cell in "abc":
        run(cell, "", cell)
    notebook.attempt("pass", "next", {"metadata": {"deletedCells": ["b"]}})
    run("b", "", "b")
    assert (said()[::2], stale(notebook)) == (list("abc"), [])


def test_a_scratch_cells_commands_act_on_the_whole_session_each_time(notebook, run):
    for cell in "abc":
        run(cell, "", cell)
    for _ in range(2):
        notebook.run("%chat undo", "scratch")
    assert (said()[::2], stale(notebook)) == (["a"], ["b", "c"])
    notebook.run("%chat reset", "scratch")
    for cell in "xba":
        run(cell, "", cell)
    assert (said()[::2], stale(notebook)) == (list("xba"), ["c"])


def test_a_headless_run_refuses_what_follows_a_failure_but_a_console_may_try_again(notebook):
    notebook.run_headless("%%chat ci\nFAIL")
    assert 'ci turn 1 failed above, in the cell "FAIL"' in str(notebook.run_headless("%%chat ci\nnext"))
    assert notebook.attempt("%%chat console\nFAIL")
    assert notebook.run("%%chat console\nagain").endswith("again")


def test_misses_that_only_follow_from_a_cell_above_say_so(notebook):
    for line in ("%config ChatMagics.model = 'm'", "%chat record r.jsonl --mode auto", "%%chat other\nrecorded"):
        notebook.run_headless(line)
    notebook.run_headless("%chat record r.jsonl --mode replay")
    first = notebook.run_headless("%%chat -o first\nchanged")
    assert "is not in r.jsonl" in str(first)
    notebook.run_headless("%%chat typo\n{{ missing }}")
    for source in ("%%chat\nq", "%%chat --each x=[1]\nq", "%%chat new\n{{ first }}", "%%chat typo\nq"):
        error = notebook.run_headless(source)
        assert isinstance(error, mn.RecordingError) and "only" in str(error).partition(".")[0]


def test_a_miss_says_when_the_change_is_in_a_written_message_above(notebook):
    notebook.run("%config ChatMagics.model = 'm'\n%chat record r.jsonl --mode auto")
    for source in ("%%chat --role user\nold notes", "%%chat --once\nq", "%chat record r.jsonl --mode replay"):
        notebook.run_headless(source)
    assert "only follows" not in str(notebook.run_headless("%%chat --once\nanother q"))
    notebook.run_headless("%%chat new --role user\nnew notes")
    assert "only follows from a change" in str(notebook.run_headless("%%chat new --once\nq"))


def test_a_typo_in_a_new_cell_leaves_no_trace_once_it_is_mended(notebook, run):
    assert notebook.attempt("%%chat\n{{ missing }}", "a")
    assert "[" not in run("a", "", "a") + run("b", "", "b")


def test_a_cell_queued_behind_the_first_names_what_it_jumped_and_can_be_put_back(notebook, run):
    for cell in "abc":
        run(cell, "", cell)
    notebook.run("pass", "setup")
    assert 'the cell "a", which was skipped; the cell "b", which was skipped' in run("c", "", "c")
    for cell in "cbc":
        run(cell, "", cell)
    assert (said()[::2], stale(notebook)) == (list("abc"), []) and "[" not in notebook.text("c")


def test_a_headless_undo_counts_a_failed_turn_as_the_page_does(notebook, engine):
    for source in ("%%chat\na", "%%chat\nFAIL", "%chat undo", "%%chat\nc"):
        notebook.run_headless(source)
    assert engine.calls[-1].contents == ["a", "a", "c"]
