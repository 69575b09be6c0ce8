"""A write that the system cuts off at any byte fails one request, and spoils nothing."""

import json
import resource
from contextlib import contextmanager

import pytest
from support import scripted
from support.entries import read
from support.forks import in_child
from support.interrupts import elsewhere

import mlx_notebook as mn
from mlx_notebook.backends.recording import environment

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@contextmanager
def room_until(size):
    """No file can grow past `size`. The limit is the whole process's, so use it only in a child."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def ask(text):
    return mn.Session("m").send(text)


def test_a_recording_that_runs_out_of_room_keeps_all_else(path):
    rooms = range(0, 400, 9)

    def record():
        scripted.install()
        mn.record(path, "auto")
        errors = [ask("first").error]
        for room in rooms:
            with room_until(path.stat().st_size + room):
                errors.append(ask(f"{'é' * 300} {room}").error)
            errors.append(ask(f"after {room}").error)
        return [type(error).__name__ for error in errors]

    assert in_child(record, 30) == ["NoneType", *["RecordingError", "NoneType"] * len(rooms)]
    assert read(path).keys() == {"first", *(f"after {room}" for room in rooms)}


@pytest.mark.parametrize("mode", ["replay", "verify"])
@pytest.mark.parametrize("room", [0, 5])
def test_a_journal_that_runs_out_of_room_fails_one_request_and_stays_readable(path, monkeypatch, mode, room):
    journal = path.with_name("journal.jsonl")
    monkeypatch.setenv(environment.JOURNAL, str(journal))

    def replay():
        scripted.install(pause=0.001)
        mn.record(path, "auto")
        assert ask("first").text
        mn.record(path, mode)
        with room_until(journal.stat().st_size + room):
            error = elsewhere(lambda: ask("first").error, 5)
        return type(error), ask("first").text

    assert in_child(replay) == (mn.RecordingError, "first")
    events = [json.loads(line)["event"] for line in journal.read_text().splitlines()]
    assert events == ["opened", "generated", "opened", {"replay": "replayed", "verify": "verified"}[mode]]
