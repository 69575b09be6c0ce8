"""Stopping a sweep whose check asks a model."""

import threading

import pytest

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime


@pytest.mark.parametrize("stop", [mn.Sweep.cancel, lambda runs: default_runtime.pending.cancel()])
@pytest.mark.parametrize("read", [str, lambda judge: "".join(judge.stream())])
def test_rows_that_still_need_the_judge_are_stopped_and_it_is_asked_no_more(engine, tmp_path, stop, read):
    asked = threading.Event()

    def check(reply, row):
        if row["n"] == 3:
            return True
        engine.manual = row["n"] > 0
        judge = mn.Session("judge").send("yes")
        if engine.manual:
            asked.set()
        return read(judge) == "yes"

    engine.manual = True
    runs = mn.Session("m").sweep("{{ n }}", {"n": range(4)}, expect=check)
    for call in list(engine.calls):
        call.finish("x")
    assert asked.wait(5)
    stop(runs)
    done = threading.Event()
    runs._run.when_done(done.set)
    assert done.wait(3) and len(engine.calls) == 4 + 2
    runs.save(tmp_path / "runs.json")
    for each in (runs, mn.Sweep.load(tmp_path / "runs.json")):
        assert [(row.passed, row.stopped, row.error) for row in each._run.rows] == [
            (True, False, None),
            (None, True, None),
            (None, True, None),
            (True, False, None),
        ]
        assert [reply.text for reply in each] == ["x"] * 4


def test_a_stopped_reply_does_not_pass_for_a_whole_one_even_if_the_check_hides_the_error(engine):
    engine.manual = True
    judge = mn.Session("judge").send("?")
    judge.cancel()
    engine.manual = False

    def check(reply, row):
        try:
            return "no" not in judge.text
        except mn.ChatError:
            return False

    assert repr(mn.Session("m").sweep("q", expect=check).summary().stopped.tolist()) == "[1]"
