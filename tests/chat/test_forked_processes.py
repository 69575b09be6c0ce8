"""After `os.fork`, a request in the child works or raises ChatError, and the parent goes on as before."""

import asyncio
import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager

import pytest
from support import entries
from support.forks import in_child
from support.interrupts import elsewhere
from support.kernels import run_python
from support.scripted import ScriptedEngine

import mlx_notebook as mn
from mlx_notebook.chat.replies import feed
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.interrupts import uninterrupted

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def assert_refused(outcome, words):
    assert isinstance(outcome, mn.ChatError) and words in str(outcome), repr(outcome)


async def awaited(reply):
    return await reply


@pytest.mark.parametrize(
    "ask",
    [
        lambda: mn.Session("m").send("child").text,
        lambda: mn.Session().send("child").text,
        lambda: mn.complete([{"role": "user", "content": "child"}], model="m").text,
        lambda: mn.Session("m").sweep("{{ n }}", {"n": [1, 2]})[0].text,
    ],
)
def test_a_child_cannot_use_its_parents_engine_and_is_told_to_spawn(engine, ask):
    assert_refused(in_child(ask), "spawn")
    assert_refused(in_child(lambda: (runtime.shut_down(), ask())), "spawn")
    assert ask()


@pytest.mark.parametrize(
    "read",
    [
        lambda replies, sweep: replies[0].text,
        lambda replies, sweep: replies[1].text,
        lambda replies, sweep: list(replies[0].stream()),
        lambda replies, sweep: asyncio.run(awaited(replies[0])),
        lambda replies, sweep: sweep[-1].text,
        lambda replies, sweep: sweep.pass_rate,
        lambda replies, sweep: sweep.save(os.devnull),
    ],
)
def test_unfinished_work_fails_in_the_child_and_finishes_in_the_parent(engine, read):
    mn.configure(max_batch=1)
    engine.manual = True
    session = mn.Session("m")
    replies = [session.send("first"), session.send("second")]
    sweep = mn.Session("m").sweep("{{ n }}", {"n": range(5)}, expect=lambda reply, row: True)
    assert_refused(in_child(lambda: read(replies, sweep)), "parent process")
    engine.manual = False
    for call in list(engine.calls):
        call.finish("done")
    assert ([reply.text for reply in replies], sweep.pass_rate) == (["done", "second"], 1)


@contextmanager
def held_elsewhere(*locks):
    taken, released = threading.Event(), threading.Event()

    def hold(lock, *others):
        with lock:
            hold(*others) if others else (taken.set(), released.wait(30))

    thread = threading.Thread(target=hold, args=locks)
    thread.start()
    taken.wait(30)
    try:
        yield
    finally:
        released.set()
        thread.join()


def test_a_child_reads_what_had_finished_whichever_locks_other_threads_held(engine):
    session = mn.Session("m")
    reply = session.send("kept")
    engine.manual = True
    sweep = session.sweep("{{ n }}", {"n": range(2)}, expect=lambda reply, row: True)

    def use():
        runtime.pending.wait()
        sweep.cancel()
        mn.unload()
        return reply.text, len(session.messages), mn.status().running, repr(sweep)

    with held_elsewhere(runtime.history_lock, runtime.router._starting, feed._lock):
        assert in_child(use) == ("kept", 2, 0, "<Sweep 2 rows, 0 done>")


def test_a_child_replays_a_recording(engine, tmp_path):
    mn.record(tmp_path / "replies.jsonl", "auto")
    assert mn.Session("m").send("recorded").text
    engine.manual = True
    mn.Session("m").send("running")
    assert in_child(lambda: mn.Session("m").send("recorded").text) == "recorded"
    assert_refused(in_child(lambda: mn.Session("m").send("running").text), "spawn")


def test_a_child_records_although_its_parent_was_writing_and_holds_no_lock_on_the_parent(engine, tmp_path, monkeypatch):
    path = tmp_path / "replies.jsonl"
    mn.record(path, "auto")
    assert mn.Session("m").send("first").text
    syncing, disk, parent = threading.Event(), threading.Event(), os.getpid()
    monkeypatch.setattr(os, "fsync", lambda _: os.getpid() == parent and (syncing.set(), disk.wait(30)))
    mn.Session("m").send("second")
    assert syncing.wait(30)

    def record_and_linger():
        runtime.router.started_engine = ScriptedEngine()
        recorded.put(mn.Session("m").send("child").text)
        signal.pause()

    context = multiprocessing.get_context("fork")
    recorded, child = context.Queue(), context.Process(target=record_and_linger)
    child.start()
    try:
        disk.set()
        assert recorded.get(timeout=10) == "child"
        assert elsewhere(lambda: mn.Session("m").send("third").text, 10) == "third"
    finally:
        child.kill()
        child.join()
    assert entries.read(path).keys() == {"first", "second", "child", "third"}


def test_a_child_that_another_thread_forks_during_a_change_can_be_interrupted():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with uninterrupted():
            outcome = elsewhere(lambda: in_child(lambda: signal.raise_signal(signal.SIGINT)))
    finally:
        signal.signal(signal.SIGINT, before)
    assert isinstance(outcome, KeyboardInterrupt)


PROGRAM = """
import os, signal, sys
import mlx_lm  # An import alone leaves a child able to use MLX.
import mlx_notebook as mn

def ask(**options):
    return mn.Session(os.environ["MODEL"]).send("hi", **{"max_tokens": 3} | options)

def fork_and_ask():
    if not (child := os.fork()):
        signal.alarm(100)
        try:
            print(ask().finish_reason)
        except mn.ChatError:
            print("refused")
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

fork_and_ask()
running = ask(max_tokens=100, regex="a{200}")
fork_and_ask()  # The model is loading.
next(running.stream())
fork_and_ask()  # The engine is decoding.
print(running.finish_reason, flush=True)
fork_and_ask()  # The engine is idle.
print(ask().finish_reason)
"""


@pytest.mark.slow
def test_a_child_is_refused_if_its_parent_ran_mlx_itself():
    program = """
import os, mlx.core as mx, mlx_notebook as mn
mx.eval(mx.ones(8) + 1)
if not os.fork():
    try:
        mn.Session("m").send("hi")
    except mn.ChatError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "spawn" in run_python(program).stdout


@pytest.mark.slow
def test_children_of_a_real_engine_exit_normally(tiny):
    result = run_python(PROGRAM, MODEL=str(tiny), PYTHONWARNINGS="ignore::DeprecationWarning")
    refused = ["refused", "7"]
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split() == ["length", "7", *refused, *refused, "length", *refused, "length"]
