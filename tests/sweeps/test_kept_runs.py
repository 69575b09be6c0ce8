"""Runs that are kept in `.mlx_notebook/`. A new session stands for a new kernel, as it remembers nothing."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from datetime import date
from pathlib import Path

import pandas as pd
import pytest
from support.mock_server import HANG, MockServer, echo, error, says
from support.tiny import TEMPLATE, write_model, write_tokenizer
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.api.sweep import SweepWarning, rows_of
from mlx_notebook.backends.recording import environment
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.protocol.backend import ModelIdentity
from mlx_notebook.store.runs import database, run_store

FOLDER, FILE = Path(".mlx_notebook"), Path(".mlx_notebook/runs.sqlite")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "runs-v1.sqlite"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def engine(engine):
    engine.identity = ModelIdentity("weights", prints_date=False)
    return engine


@pytest.fixture
def server():
    with closing(MockServer()) as server:
        yield server


def sweep(numbers, template="q{{ n }}", model="m", **options):
    return mn.Session(model).sweep(template, {"n": numbers}, **options)


def texts(runs):
    return runs.to_pandas().reply.tolist()


def asked(engine):
    """What the model was asked since this was last called."""
    calls, engine.calls = engine.calls, []
    return [call.contents[-1] for call in calls]


def stop_after_two(engine, **options):
    engine.manual = True
    runs = sweep(range(4), **options)
    for call in engine.calls[:2]:
        call.finish("early")
    runs.cancel()
    rows_of(runs).wait()
    engine.manual, engine.calls = False, []


def test_any_kept_run_gives_its_rows_and_checks_run_afresh(engine):
    assert sweep([1, 2], expect=lambda reply, row: True).pass_rate == 1 and asked(engine) == ["q1", "q2"]
    again = sweep(["q2", "q3", "q1", "q4"], "{{ n }}", expect=lambda reply, row: reply.text == "q2")
    assert (again.pass_rate, texts(again), asked(engine)) == (0.25, ["q2", "q3", "q1", "q4"], ["q3", "q4"])
    assert rows_of(again).reused == 2 and [token.text for token in again[0].tokens] == ["q2"]


def test_a_row_is_reused_as_soon_as_its_reply_can_be_read(engine, monkeypatch):
    monkeypatch.setattr(run_store.RunStore, "_flush_soon", lambda self: None)
    engine.manual = True
    unfinished = sweep([1, 2])
    engine.calls[0].finish("early")
    engine.manual, engine.calls = False, []
    assert unfinished[0].text == "early" and texts(sweep([1, 3])) == ["early", "q3"]


@pytest.mark.parametrize("change", [{"seed": 1, "temp": 1}, {"system": "s"}, {"max_tokens": 5}, {"fresh": True}])
def test_another_request_or_fresh_reuses_nothing(engine, change):
    texts(sweep([1]))
    assert texts(sweep([1], **change)) == ["q1"] and asked(engine) == ["q1", "q1"]


def test_fresh_ignores_the_sessions_own_memory_and_its_rows_are_the_ones_reused_later(engine):
    session, engine.manual = mn.Session("m"), True
    for answer, options in (("old", {}), ("new", {"fresh": True})):
        runs = session.sweep("q{{ n }}", {"n": [1]}, **options)
        engine.calls.pop().finish(answer)
        assert texts(runs) == [answer]
    assert texts(sweep([1])) == ["new"]


def test_other_weights_or_another_chat_template_reuse_nothing(tmp_path):
    def reused():
        mn.unload()
        rows = rows_of(sweep([1, 2], model=str(folder), max_tokens=2))
        rows.wait()
        return rows.reused

    write_model(folder := tmp_path / "model")
    assert (reused(), reused()) == (0, 2)
    write_model(folder, seed=1)
    assert (reused(), reused()) == (0, 2)
    write_tokenizer(folder, template="!" + TEMPLATE)
    assert (reused(), reused()) == (0, 2)


@pytest.mark.parametrize("prints_date", [False, True])
def test_the_date_counts_only_if_the_template_prints_it(tmp_path, monkeypatch, prints_date):
    model = write_model(tmp_path / "model", template="{{ strftime_now('%d') }}" * prints_date + TEMPLATE)
    texts(sweep([1], model=model, max_tokens=1))
    monkeypatch.setattr(runtime.router, "first_day", date(2040, 1, 2))
    texts(again := sweep([1], model=model, max_tokens=1))
    assert rows_of(again).reused == (not prints_date)


def test_a_run_that_is_carried_on_the_next_day_keeps_its_date(engine, monkeypatch):
    engine.identity, began = ModelIdentity("weights", prints_date=True), runtime.router.today
    stop_after_two(engine)
    assert mn.runs().ended.to_dict() == {1: False}
    monkeypatch.setattr(runtime.router, "first_day", date(2040, 1, 2))
    assert texts(sweep(range(4))) == ["early", "early", "q2", "q3"] == texts(mn.Sweep.load(2))
    assert {call.request.today for call in engine.calls} == {began} and mn.runs().ended.to_dict() == {2: True}


def test_an_unfinished_run_stays_beside_a_sweep_that_only_begins_alike(engine):
    stop_after_two(engine, template="r{{ n }}")
    texts(sweep([0, 7, 8, 9], "r{{ n }}"))
    assert texts(mn.Sweep.load(1))[:2] == ["early", "early"]


@pytest.mark.filterwarnings("ignore:This run did not finish")
def test_an_unfinished_run_loads_under_its_rows_numbers(engine):
    engine.manual = True
    runs = sweep(range(5))
    engine.calls[3].finish("x")
    eventually(lambda: mn.runs().size and "1 done" in repr(runs) and not rows_of(runs).store.flush())
    assert mn.Sweep.load(1).to_pandas().n.to_dict() == {3: 3}


def test_a_fresh_run_that_was_stopped_is_finished_with_new_replies(server):
    session = mn.Session("m", base_url=server.url)
    texts(session.sweep("{{ n }}", {"n": range(4)}))
    server.answer = lambda body: [HANG]
    (stopped := session.sweep("{{ n }}", {"n": range(4)}, fresh=True)).cancel()
    texts(stopped)
    server.answer = lambda body: says("new")
    assert texts(session.sweep("{{ n }}", {"n": range(4)})) == ["new"] * 4


def test_small_trials_do_not_cost_a_session_its_large_sweep(server):
    session = mn.Session("m", base_url=server.url)
    for numbers in (range(2100), [-1], [-2], [-3], range(2100)):
        rows_of(session.sweep("{{ n }}", {"n": numbers})).wait()
    assert len(server.bodies) == 2103


def test_a_servers_rows_are_reused_only_to_finish_their_run(server):
    server.answer = lambda body: error(500) if body["messages"][-1]["content"] == "q1" else echo(body)
    with pytest.warns(SweepWarning):
        texts(sweep(range(3), base_url=server.url))
    server.answer, server.bodies = echo, []
    assert texts(sweep(range(3), base_url=server.url)) == ["q0", "q1", "q2"] and len(server.bodies) == 1
    assert texts(sweep(range(3), base_url=server.url)) == ["q0", "q1", "q2"] and len(server.bodies) == 4


def test_tools_run_again(engine):
    def count() -> int:
        """Count."""
        calls.append(1)
        return len(calls)

    calls = []
    assert [texts(sweep([""], "{{ n }}CALL count {}", tools=[count])) for _ in range(2)] == [["1"], ["2"]]
    assert len(engine.calls) == 3


def test_runs_are_listed_newest_first_and_load_as_they_were(engine):
    table = pd.DataFrame({"n": [1, 2], "when": pd.to_datetime(["2020-01-01", None])}, index=["a", "b"])
    options = {"expect": lambda reply, row: (row["n"] == 1, "why"), "score": {"size": lambda reply, row: row["n"] / 2}}
    first = mn.Session("m").sweep({"x": "x{{ n }}", "y": "y{{ n }}"}, table, **options)
    frame = first.to_pandas(details=True)
    texts(sweep([1], "Second\n {{ n }}"))
    assert mn.runs().drop(columns="when").fillna(-1).to_dict("index") == {
        2: {"model": "m", "prompt": "Second {{ n }}", "rows": 1, "ran": 1, "pass_rate": -1, "ended": True},
        1: {"model": "m", "prompt": "x{{ n }}", "rows": 4, "ran": 4, "pass_rate": 0.5, "ended": True},
    }
    loaded = mn.Sweep.load(mn.runs().index[1])
    pd.testing.assert_frame_equal(loaded.to_pandas(details=True), frame)
    pd.testing.assert_frame_equal(loaded.summary(), first.summary())
    assert texts(loaded.then("and {{ previous }}")) == [f"and {text}" for text in frame.reply]
    with pytest.raises(mn.ChatError, match="no kept run 9"):
        mn.Sweep.load(9)


def test_the_first_format_opens_whole():
    FOLDER.mkdir()
    shutil.copy(FIXTURE, FILE)
    assert mn.runs()[["rows", "pass_rate", "ended"]].values.tolist() == [[2, 0.5, True]]
    loaded = mn.Sweep.load(1)
    frame = loaded.to_pandas(details=True)
    assert frame[["text", "day", "reply", "passed", "reason", "half"]].to_dict("index") == {
        "a": {"text": "é", "day": date(2020, 1, 2), "reply": "é", "passed": True, "reason": "why", "half": 0.5},
        "b": {"text": "w " * 600, "day": None, "reply": "w w", "passed": False, "reason": "why", "half": 0.5},
    }
    assert [token.text for token in loaded[1].tokens] == ["w", " w"]


def test_the_folder_is_private_ignored_by_git_and_holds_no_key(server, monkeypatch):
    monkeypatch.setenv("MLX_NOTEBOOK_API_KEY", "sk-secret")
    subprocess.run(["git", "init", "-q"], check=True)
    texts(sweep([object], "{{ n.__name__ }}", base_url=server.url))
    assert not subprocess.run(["git", "status", "--porcelain"], capture_output=True, check=True).stdout
    assert FOLDER.stat().st_mode & 0o077 == FILE.stat().st_mode & 0o077 == 0
    assert b"sk-secret" not in (content := FILE.read_bytes()) and b"object" in content


def test_nothing_is_read_or_left_with_no_room_or_under_ci(engine, monkeypatch, tmp_path):
    mn.configure(runs_bytes=0)
    texts(sweep([1]))
    assert not FOLDER.exists() and mn.runs().empty
    mn.configure(runs_bytes=None)
    texts(sweep([1]))
    monkeypatch.setenv(environment.JOURNAL, str(tmp_path / "journal"))
    texts(sweep([1]))
    assert asked(engine) == ["q1"] * 3 and len(mn.runs()) == 1


def test_a_recording_gains_reused_rows_and_replay_reads_no_kept_run(engine):
    texts(sweep([1, 2]))
    mn.record("r.jsonl", "auto")
    texts(sweep([1]))
    mn.record("r.jsonl", "replay")
    assert texts(sweep([1])) == ["q1"] and asked(engine) == ["q1", "q2"]
    with pytest.raises(mn.RecordingError):
        _ = sweep([2])[0].text


def test_the_oldest_finished_runs_go_first_and_never_one_in_use(engine):
    def large(letter):
        return texts(sweep([letter + os.urandom(30_000).hex()]))

    stop_after_two(engine)
    engine.manual = True
    running = sweep([1], "still {{ n }}")
    engine.manual = False
    large("a"), large("b")
    with closing(sqlite3.connect(FILE)) as connection:
        mn.configure(runs_bytes=connection.execute("PRAGMA page_count").fetchone()[0] * 4096 + 20_000)
    large("c")
    assert mn.runs().index.tolist() == [5, 4, 2, 1]
    mn.configure(runs_bytes=1)
    large("d")
    assert mn.runs().index.tolist() == [6, 2]
    engine.calls[0].finish("late")
    assert texts(running) == texts(mn.Sweep.load(2)) == ["late"]


def test_forget_deletes_the_runs_and_costs_a_running_sweep_nothing(engine):
    texts(sweep([1]))
    engine.manual = True
    running = sweep([2])
    mn.forget()
    engine.calls[-1].finish("late")
    with pytest.warns(SweepWarning, match="not being kept"):
        assert texts(running) == ["late"]
    assert not FOLDER.exists()


def fill_the_disk(monkeypatch):
    connect = database.connect

    def limited(name, *arguments):
        connection = connect(name, *arguments)
        connection.execute("PRAGMA max_page_count = 16")
        return connection

    monkeypatch.setattr("mlx_notebook.store.runs.kept.connect", limited)


def make_read_only(monkeypatch):
    def connect(name, *_):  # Permissions would not stop root.
        return sqlite3.connect(f"file:{name}?mode=ro", uri=True, isolation_level=None, check_same_thread=False)

    monkeypatch.setattr("mlx_notebook.store.runs.kept.connect", connect)


def set_a_later_version(_):
    with closing(sqlite3.connect(FILE)) as connection:
        connection.execute("PRAGMA user_version = 99")


def put_a_file_in_its_place(_):
    shutil.rmtree(FOLDER)
    FOLDER.touch()


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (fill_the_disk, "disk is full.*Make room"),
        (make_read_only, "readonly.*permissions"),
        (lambda _: FILE.write_bytes(b"not a database" * 99), "damaged.*%chat forget"),
        (lambda _: FILE.write_bytes(FILE.read_bytes()[:5000]), "damaged.*%chat forget"),
        (set_a_later_version, "format 99.*Upgrade"),
        (put_a_file_in_its_place, "cannot be written"),
    ],
)
def test_a_store_that_cannot_be_used_costs_only_the_keeping(engine, monkeypatch, harm, cause):
    texts(sweep([0]))
    harm(monkeypatch)
    runs = sweep(range(300), expect=lambda reply, row: reply.text == f"q{row['n']}")
    with pytest.warns(SweepWarning, match=f"not being kept.*{cause}"):
        assert runs.pass_rate == 1


def test_a_reply_that_was_damaged_on_disk_is_computed_again(engine):
    texts(sweep(["uick"]))
    FILE.write_bytes(FILE.read_bytes().replace(b"quick", b"quack"))
    assert texts(sweep(["uick"])) == ["quick"] and len(engine.calls) == 2
    with pytest.raises(mn.ChatError, match="Row 0 of this run is damaged"):
        texts(mn.Sweep.load(1))
