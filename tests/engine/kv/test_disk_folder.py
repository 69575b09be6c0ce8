"""The folder of entries: its format, its size, and processes that share it."""

import fcntl
import os
import shutil
import stat
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from mlx_notebook.engine.kv.disk import folder as folder_module
from mlx_notebook.engine.kv.disk import names
from mlx_notebook.engine.kv.disk.entry import Entry
from mlx_notebook.engine.kv.disk.folder import Folder, chosen_folder


def entries(prompt, count):
    return [Entry(f"{prompt:016x}{at:016x}.kv", {"kv": np.full(250, at, np.float32)}, 0.5) for at in range(count)]


def write(folder, prompt, count):
    written = entries(prompt, count)
    folder.write(written, [entry.name for entry in written])


def held(folder, prompt, count):
    return [folder.has(entry.name) for entry in entries(prompt, count)]


SIZE = len(entries(0, 1)[0].encode())


def test_an_entry_comes_back_whatever_its_arrays_strides():
    arrays = {"turned": np.arange(6, dtype=np.float32).reshape(2, 3).T, "one": np.array(7), "none": np.zeros((2, 0))}
    data = Entry("a", arrays, 0.25).encode()
    entry = Entry.decode("a", data)
    assert data.startswith(b"mlx_notebook KV 1\n") and entry.seconds == 0.25
    for name, array in arrays.items():
        np.testing.assert_array_equal(entry.arrays[name], array, strict=True)


def test_every_flipped_bit_every_cut_and_another_name_is_a_miss():
    data = Entry("a", {"kv": np.ones(4, np.float32)}, 0.25).encode()
    assert Entry.decode("a", data) and not Entry.decode("b", data) and not Entry.decode("a", data + b"\0")
    for at in range(len(data)):
        assert not Entry.decode("a", data[:at])
        assert not any(Entry.decode("a", data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]) for bit in range(8))


def test_only_the_owner_can_read_whatever_the_umask(tmp_path):
    folder, before = Folder(tmp_path / "kv", 10 * SIZE), os.umask(0)
    try:
        write(folder, 1, 2)
    finally:
        os.umask(before)
    assert stat.S_IMODE(folder.path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.path.iterdir()} == {0o600}


def test_the_end_of_the_least_recently_used_prompt_goes_first(tmp_path):
    folder = Folder(tmp_path, 6 * SIZE)
    write(folder, 1, 3)
    write(folder, 2, 3)
    folder.mark_used([entry.name for entry in entries(1, 3)])
    write(folder, 3, 2)
    assert held(folder, 1, 3) + held(folder, 3, 2) == [True] * 5 and held(folder, 2, 3) == [True, False, False]


def test_a_prompt_larger_than_the_folder_keeps_its_beginning_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.kv").write_bytes(bytes(10 * SIZE))
    killed = tmp_path / f"{0:032x}.unfinished"
    killed.write_bytes(b"left by a writer that was killed")
    folder = Folder(tmp_path, 2 * SIZE)
    write(folder, 1, 4)
    assert held(folder, 1, 4) == [True, True, False, False] and folder.used_bytes() == 2 * SIZE
    assert (tmp_path / "notes.kv").exists() and not killed.exists()


def test_it_never_takes_the_last_of_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=folder_module.MIN_FREE_DISK_BYTES + SIZE)
    )
    folder = Folder(tmp_path, 10 * SIZE)
    with pytest.raises(OSError, match="nearly full"):
        write(folder, 1, 3)
    assert held(folder, 1, 3) == [True, False, False]


def test_writers_that_share_it_never_take_it_past_its_size(tmp_path, monkeypatch):
    # Each write opens the lock anew, so threads exclude each other just as processes do.
    folder, sizes, put = Folder(tmp_path, 5 * SIZE), [], Folder._put

    def slow_put(self, name, data):
        time.sleep(0.002)
        put(self, name, data)
        sizes.append(self.used_bytes())

    monkeypatch.setattr(Folder, "_put", slow_put)
    writers = [threading.Thread(target=write, args=(folder, prompt, 4)) for prompt in range(6)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(sizes) == 24 and max(sizes) == folder.limit


def test_a_copy_of_the_lock_such_as_a_forked_child_has_does_not_keep_it(tmp_path, monkeypatch):
    copies, flock = [], fcntl.flock

    def copying_flock(lock, how):
        copies.append(os.dup(lock if isinstance(lock, int) else lock.fileno()))
        flock(lock, how)

    monkeypatch.setattr(fcntl, "flock", copying_flock)
    monkeypatch.setattr(folder_module, "LOCK_SECONDS", 0)
    folder = Folder(tmp_path, 5 * SIZE)
    write(folder, 1, 1)
    write(folder, 2, 1)
    assert folder.used_bytes() == 2 * SIZE
    fcntl.flock(copies[0], fcntl.LOCK_EX)
    with pytest.raises(TimeoutError):
        write(folder, 3, 1)
    for copy in copies:
        os.close(copy)


def test_it_is_in_the_users_cache_folder_unless_turned_off(tmp_path, monkeypatch):
    assert chosen_folder(1) is None, "tests must not reach the developer's cache"
    monkeypatch.delenv(folder_module.FOLDER_VARIABLE)
    assert chosen_folder(1).path.parts[-2:] == ("mlx_notebook", "kv") and chosen_folder(0) is None


def test_only_an_absolute_path_names_another_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(folder_module.FOLDER_VARIABLE, "~/kv")
    assert chosen_folder(1).path == tmp_path / "kv"
    for word in ("off", "false", "kv"):
        monkeypatch.setenv(folder_module.FOLDER_VARIABLE, word)
        assert chosen_folder(1) is None


def test_names_change_with_the_engines_source_and_with_a_librarys_version(tmp_path, monkeypatch):
    monkeypatch.setattr(names, "software_id", names.software_id.__wrapped__)
    assert (names.ENGINE_SOURCE / "runners" / "protocol.py").exists()
    monkeypatch.setattr(names, "ENGINE_SOURCE", tmp_path)
    found = []
    for source, mlx in (("a", "1"), ("a", "1"), ("b", "1"), ("a", "2")):
        (tmp_path / "kernel.c").write_text(source)
        monkeypatch.setattr(names, "version", lambda library, mlx=mlx: mlx if library == "mlx" else "1")
        found += names.ChunkNames("model").up_to([0] * 64, 64)
    assert found[0] == found[1] and len(set(found)) == 3
