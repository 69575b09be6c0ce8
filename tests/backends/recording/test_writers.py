"""Writing a recording: kills, several writers, failures, cost, and which thread does the work."""

import errno
import hashlib
import io
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import scripted
from support.entries import DAY, by_question, entry_for, read, write
from support.kernels import child_environment
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.filesystem import fingerprint
from mlx_notebook.store.recording import file, recording
from mlx_notebook.store.recording.file import RecordingFile

WRITER = """
import sys, mlx_notebook as mn
from support import scripted
scripted.install(keep_calls=False)
mn.record(sys.argv[1], "auto")
for n in range(int(sys.argv[3])):
    print(mn.Session("m", system=f"{sys.argv[2]} {n % 7}\\n" * 200).send(f"{sys.argv[2]} {n}").text, flush=True)
    if n % 10 == 9:
        mn.record(sys.argv[1], "auto")  # This sorts the file.
"""


class Killed(BaseException):
    pass


@contextmanager
def killed_after(byte_count):
    """Let only that many bytes of an append reach the file, as if the process died there."""
    left = [byte_count]

    def allow(data):
        allowed = bytes(data[: max(left[0], 0)])
        left[0] -= len(data)
        return allowed

    class Mortal(io.FileIO):
        def write(self, data):
            super().write(allowed := allow(data))
            if len(allowed) < len(data):
                raise Killed

    def pwrite(descriptor, data, offset):
        if not real_pwrite(descriptor, allow(data), offset):
            raise Killed

    real_open, real_pwrite = Path.open, os.pwrite
    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(os, "pwrite", pwrite)
        patch.setattr(
            Path,
            "open",
            lambda path, mode="r", **more: Mortal(path, "r+") if mode == "r+b" else real_open(path, mode, **more),
        )
        yield


def small(number):
    return entry_for(f"Frage {number} über 日本", system=f"Régime {number % 3}\n" * 30, answer="Größe")


def test_a_kill_at_any_byte_of_an_append_loses_only_that_entry(path):
    write(path, [small(0)])
    before, added = path.read_bytes(), entry_for("日本", system="é")
    for byte_count in range(10_000):
        path.write_bytes(before)
        with killed_after(byte_count):
            RecordingFile(path, DAY).add(added, DAY)
        if (found := read(path)) != by_question([small(0)]):
            break
    assert byte_count > 200 and found == by_question([small(0), added])


STEP = st.tuples(
    st.integers(0, 1), st.sampled_from(["add", "add", "sort", "kill"]), st.integers(0, 9), st.integers(0, 2500)
)


@settings(max_examples=30)
@given(st.lists(STEP, max_size=12))
def test_two_writers_that_add_sort_and_are_killed_in_any_order_lose_nothing_finished(steps):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "replies.jsonl")
        writers, finished = [RecordingFile(path, DAY), RecordingFile(path, DAY)], []
        for who, action, number, byte_count in steps:
            if action == "sort":
                writers[who].sort()
            else:
                with killed_after(byte_count if action == "kill" else 10**9):
                    writers[who].add(small(number), DAY)
                    finished.append(small(number))
                if action == "kill":
                    writers[who] = RecordingFile(path, DAY)
            found = read(path)
            assert all(found.get(question) == entry for question, entry in by_question(finished).items())
            assert all(entry in map(small, range(10)) for entry in found.values())
        assert all(writer.read().entries.keys() == RecordingFile(path, DAY).read().entries.keys() for writer in writers)


def start_writer(path, name, count):
    command = [sys.executable, "-c", WRITER, path, name, str(count)]
    return subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_real_processes_lose_no_finished_reply_while_others_are_killed(path):
    steady, finished, chance = start_writer(path, "steady", 80), set(), random.Random(0)
    for name in "abc":
        with start_writer(path, name, 10**6) as victim:
            finished |= {victim.stdout.readline().strip() for _ in range(chance.randint(1, 30))}
            time.sleep(chance.random() / 50)
            victim.kill()
        assert finished <= read(path).keys()
    finished |= set(steady.communicate(timeout=120)[0].splitlines())
    assert "steady 79" in finished and finished <= read(path).keys()


def test_a_sweep_rewrites_the_file_only_to_create_and_to_sort_it(engine, path, monkeypatch):
    rewrites, write_atomically = [], file.write_atomically
    monkeypatch.setattr(file, "write_atomically", lambda *given: (rewrites.append(1), write_atomically(*given)))
    mn.record(path, "auto")
    assert all(reply.text for reply in mn.Session("m").sweep("Row {{ x }}", {"x": range(150)}))
    mn.record(None)
    assert len(rewrites) == 2 and len(read(path)) == 150


def test_the_file_is_sorted_in_a_pause_but_not_while_a_reply_is_on_its_way(engine, path, monkeypatch):
    def is_sorted():
        return path.read_text() == RecordingFile(path, DAY).read().text()

    monkeypatch.setattr(recording, "PAUSE_SECONDS", 0.01)
    mn.record(path, "auto")
    engine.manual = True
    slow = mn.Session("m").send("slow")
    engine.manual = False
    assert all(mn.Session("m").send(prompt).text for prompt in "abcdef")
    time.sleep(0.1)
    assert not is_sorted()
    slow.cancel()
    eventually(is_sorted)


def test_only_the_recordings_thread_syncs_files_or_hashes_large_ones(path, tmp_path, monkeypatch):
    threads = []
    for module, name in ((os, "fsync"), (hashlib, "file_digest")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *given, real=real: (threads.append(threading.current_thread().name), real(*given))[1]
        )
    monkeypatch.setattr(fingerprint, "QUICK_BYTES", 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    engine = scripted.install(pause=0.001)
    mn.record(path, "auto")
    assert [mn.Session(tmp_path).send(prompt).text for prompt in "abc"] == list("abc")
    (tmp_path / "model.safetensors").touch()
    assert mn.Session(tmp_path).send("a").text == "a"
    mn.record(None)
    assert set(threads) == {"mlx_notebook recording"} and len(engine.calls) == 3
    monkeypatch.setattr(fingerprint, "_digests", {})
    mn.record(path, "auto")
    threads.clear()
    assert mn.Session(tmp_path).send("a").done and not threads


def test_a_slow_disk_holds_up_neither_a_recorded_reply_nor_another_stream(engine, path, monkeypatch):
    mn.record(path, "auto")
    assert mn.Session("m").send("recorded").text
    syncing, disk = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (syncing.set(), disk.wait(30)))
    first = mn.Session("m").send("first")
    assert syncing.wait(30)
    assert mn.Session("m").send("recorded").done
    assert mn.Session("m").send("second").partial_text == "second" and not first.done
    disk.set()
    assert first.text == "first" and "first" in read(path)


@pytest.mark.parametrize("earlier", [[], ["earlier"]])
def test_a_failed_write_fails_its_own_request_and_no_later_one(engine, path, monkeypatch, earlier):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    mn.record(path, "auto")
    assert [mn.Session("m").send(prompt).text for prompt in earlier] == earlier
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in str(mn.Session("m").send("lost").error)
    engine.manual = True
    empty = mn.Session("m").send("empty")
    engine.calls[-1].finish()
    assert "cannot be recorded" in str(empty.error)
    engine.manual = False
    assert mn.Session("m").send("later").text == "later"
    assert read(path).keys() == {*earlier, "later"}
