"""A new scheduler, which stands for a new process, reuses the long prompts that an earlier one computed."""

import errno
import json
import os
import random
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest
from support.by_hand import ByHand, assert_scores_match_cold, files_of, ids, request_for, text, write_bfloat16_model
from support.kernels import run_python
from support.tiny import FAMILIES, LLAMA, SLIDING, assert_matches_cold, reference, write_model

import mlx_notebook as mn
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.console.wording import status_report
from mlx_notebook.engine.kv.disk import reader, writer
from mlx_notebook.engine.kv.disk.folder import FOLDER_VARIABLE, Folder
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.cpu.tuning import Tuning
from mlx_notebook.engine.runners.mlx_lm.runner import MlxLmRunner
from mlx_notebook.engine.scheduling import disk_cache, loaded_model
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.protocol.request import Expected, ModelSpec

# The tiny models have a token for each letter, so with the template's three this fills five chunks and a little more.
DOCUMENT = "".join(random.Random(0).choices("abcdefgh ", k=340))
ON_DISK = 320
SHORT = {"max_tokens": 3, "regex": "[a-z]{99}"}


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    """The cache's folder. No outcome depends on how fast this machine is, unless the test says so."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "kv"))
    monkeypatch.setattr(reader, "HEAD_START_SECONDS", 60)
    monkeypatch.setattr(disk_cache, "DISK_SPEED", 1e15)
    return tmp_path / "kv"


@pytest.fixture
def written(monkeypatch):
    """The names of the entries that were copied out of a cache, in order."""
    names, post = [], writer.Writer.post

    def counting(self, folder, entries, prompt):
        names.extend(entry.name for entry in entries)
        post(self, folder, entries, prompt)

    monkeypatch.setattr(writer.Writer, "post", counting)
    return names


@pytest.fixture
def held_disk(monkeypatch):
    """A function that makes a method of the folder hang from its nth call on, until the returned event is set."""
    release = threading.Event()

    def hold(method, after=0):
        original, calls = getattr(Folder, method), []

        def held(*args):
            calls.append(threading.current_thread())
            assert calls[-1] is not threading.main_thread()
            if len(calls) > after:
                release.wait(60)
            return original(*args)

        monkeypatch.setattr(Folder, method, held)
        return release

    yield hold
    release.set()


def ask_anew(folder, prompt=DOCUMENT, settings=None, **options):
    engine = ByHand(**settings or {})
    feed = engine.ask(folder, prompt, **SHORT | options)
    engine.scheduler.disk.close()
    assert feed.finished, feed.ending
    return feed


def check(folder, feed, reused):
    assert feed.finished and feed.cached_tokens == reused
    assert_matches_cold(reference(folder), feed.prompt_ids, feed.tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_another_question_on_the_same_document_reads_it_from_disk(family, family_model):
    folder = family_model(family)
    assert ask_anew(folder, DOCUMENT + "What is it about?").cached_tokens == 0
    feed = ask_anew(folder, DOCUMENT + "Who wrote it?")
    check(folder, feed, ON_DISK)
    assert feed.cache_note.startswith("Tokens 1 to 320 were read from disk")


def test_on_the_mlx_lm_runner_bfloat16_comes_back_to_the_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(Tuning, "is_on", False)
    monkeypatch.setattr(loaded_model, "load_runner", MlxLmRunner)
    folder, first = write_bfloat16_model(tmp_path / "model"), ByHand()
    first.ask(folder, DOCUMENT[: ON_DISK - 3] + "!", **SHORT)
    first.scheduler.disk.close()
    assert first.scheduler.status().models[0].precision == "bfloat16"
    from_disk, from_memory = ask_anew(folder), first.ask(folder, DOCUMENT, **SHORT)
    assert from_disk.cached_tokens == from_memory.cached_tokens == ON_DISK
    assert from_disk.tokens == from_memory.tokens


@pytest.mark.parametrize("config", [LLAMA, SLIDING, SLIDING | {"sliding_window": 300}], ids=["plain", "24", "300"])
def test_only_what_memory_lacks_is_read(config, tmp_path, monkeypatch):
    folder, read, original = write_model(tmp_path / "model", config), [], Folder.read

    def asking(question):
        # The start of the last message is a checkpoint, so memory can go back there in any model.
        return [{"role": "system", "content": DOCUMENT[:150]}, {"role": "user", "content": question}]

    ask_anew(folder, asking(DOCUMENT[150:] + "x" * 20))
    monkeypatch.setattr(Folder, "read", lambda self, name: read.append(name) or original(self, name))
    engine = ByHand()
    engine.ask(folder, asking("Why?"), **SHORT)
    feed = engine.ask(folder, asking(DOCUMENT[150:]), **SHORT)
    check(folder, feed, ON_DISK)
    assert feed.cache_note.startswith("Tokens 15")
    assert len([name for name in read if not name.endswith(".state")]) == 3
    engine.scheduler.store.check()


def test_a_state_is_written_where_two_processes_prompts_part(family_model):
    folder = family_model("lfm2")
    feeds = [ask_anew(folder, DOCUMENT + letter * 150) for letter in "xyz"]
    assert [feed.cached_tokens for feed in feeds[:2]] == [0, 0]
    check(folder, feeds[2], ON_DISK)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_sweep_writes_its_document_once_and_none_of_its_short_ends_and_reads_it_once(family, family_model, written):
    folder = family_model(family)
    for is_warm in (False, True):
        engine = ByHand()
        feeds = [engine.send(folder, DOCUMENT + end * 70, background=True, **SHORT) for end in "wxyz"]
        engine.run()
        engine.scheduler.disk.close()
        # The first row cannot know that it shares only the document, so its own end is written too.
        assert len(written) == len(set(written)) == (6 if family == "llama" else 8)
        assert ["disk" in feed.cache_note for feed in feeds].count(True) == (is_warm and 1 + (family != "llama"))
    for feed in feeds:
        assert_matches_cold(reference(folder), feed.prompt_ids, feed.tokens)


def test_a_follow_up_writes_only_what_is_new_and_a_reply_is_kept_too(tiny, written):
    first = ask_anew(tiny, max_tokens=50)
    assert len(written) == 6
    turns = zip(("user", "assistant", "user"), (DOCUMENT, text(first), "y" * 60), strict=True)
    check(tiny, ask_anew(tiny, [{"role": role, "content": content} for role, content in turns]), 384)
    assert len(written) == len(set(written)) == 7


def test_texts_are_scored_after_a_prompt_from_disk(tiny):
    ask_anew(tiny)
    feed = ByHand().ask(tiny, DOCUMENT, among=["a", "bcd"])
    assert feed.cached_tokens == ON_DISK
    assert_scores_match_cold(reference(tiny), tiny, feed, ["a", "bcd"])


def test_other_weights_and_another_earlier_text_never_hit(tiny, tmp_path):
    ask_anew(tiny)
    assert ask_anew(write_model(tmp_path / "other", seed=1)).cached_tokens == 0
    assert ask_anew(tiny, "!" + DOCUMENT[1:]).cached_tokens == 0
    assert ask_anew(str(shutil.copytree(tiny, tmp_path / "twin"))).cached_tokens == ON_DISK


def test_weights_that_were_replaced_after_they_were_hashed_neither_read_nor_write(tiny, tmp_path, written):
    twin = str(shutil.copytree(tiny, tmp_path / "twin"))
    assert files_of(twin).content_id == files_of(tiny).content_id
    write_model(Path(twin), seed=1)
    ask_anew(tiny)
    check(twin, ask_anew(twin), 0)
    assert len(written) == 5


def test_an_adapter_a_config_and_a_precision_each_have_their_own_entries(tiny, tmp_path, monkeypatch, on_mlx_lm):
    ask_anew(tiny)
    assert ask_anew(write_model(tmp_path / "config", LLAMA | {"rope_theta": 500.0})).cached_tokens == 0
    (tmp_path / "adapter_config.json").write_text('{"fine_tune_type": "full"}')
    for scale, reused in ((2.0, 0), (3.0, 0), (2.0, ON_DISK)):
        mx.save_safetensors(str(tmp_path / "adapters.safetensors"), {"model.norm.weight": mx.full(64, scale)})
        session = mn.Session(tiny, adapter_path=str(tmp_path))
        assert session.send(DOCUMENT, max_tokens=1).usage.cached_tokens == reused
        default_runtime.router.close()
    monkeypatch.setattr("mlx_notebook.engine.runners.mlx_lm.runner.precision", lambda network: "float16")
    assert ask_anew(tiny).cached_tokens == 0


def test_a_download_that_was_edited_in_place_is_other_weights(tiny, tmp_path):
    snapshot = shutil.copytree(tiny, tmp_path / ("a" * 40))

    def disk_key():
        return LoadedModel(ModelFiles(ModelSpec("owner/model"), snapshot, trust_remote_code=False)).disk_key

    before = disk_key()
    assert disk_key() == before
    config = json.loads((snapshot / "config.json").read_text())
    (snapshot / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0}))
    assert disk_key() != before


def test_verifying_computes_the_whole_prompt(tiny):
    recorded, engine, feed = ask_anew(tiny), ByHand(), Feed()
    expected = Expected(tuple(recorded.prompt_ids), tuple(ids(recorded)), tolerance=0.01)
    engine.submit(replace(request_for(tiny, DOCUMENT, **SHORT), expected=expected), feed.push)
    engine.run()
    check(tiny, feed, 0)


def test_a_cache_that_the_store_could_not_copy_is_not_written(tiny, written, monkeypatch):
    def fail(*args):
        raise RuntimeError("The device failed")

    engine = ByHand()
    feed = engine.send(tiny, DOCUMENT, max_tokens=50, regex="[a-z]{99}")
    while not feed.tokens:
        engine.step()
    monkeypatch.setattr(engine.scheduler.store, "insert", fail)
    engine.run()
    engine.scheduler.disk.close()
    assert feed.finished and len(written) == 5, "the prompt's chunks, and not the reply's"


@pytest.mark.parametrize(("family", "index", "left"), [("llama", 3, 192), ("lfm2", 3, 0), ("lfm2", -1, 0)])
def test_reuse_ends_before_a_damaged_entry_which_is_written_again(family, index, left, family_model, disk, written):
    folder, prompt = family_model(family), DOCUMENT + "x" * 20
    ask_anew(folder, prompt)
    data = bytearray((disk / written[index]).read_bytes())
    data[-2] ^= 64
    (disk / written[index]).write_bytes(data)
    check(folder, ask_anew(folder, prompt), left)
    check(folder, ask_anew(folder, prompt), ON_DISK)


def test_one_run_mends_a_cache_whose_files_were_all_emptied(tiny, disk):
    ask_anew(tiny, DOCUMENT)
    for path in disk.glob("*.kv"):
        path.write_bytes(b"")
    assert [ask_anew(tiny, DOCUMENT).cached_tokens for _ in range(2)] == [0, ON_DISK]


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_cannot_be_written_costs_only_reuse_and_status_says_so(fault, tiny, disk, monkeypatch, caplog):
    def refuse(*args, **options):
        raise OSError(fault, "The disk refused")

    engine = ByHand()
    engine.ask(tiny, "Load it", **SHORT)
    monkeypatch.setattr(Path, "replace" if fault == errno.ENOSPC else "mkdir", refuse)
    check(tiny, engine.ask(tiny, DOCUMENT, **SHORT), 3)
    engine.scheduler.disk.close()
    assert "The disk refused" in engine.scheduler.status().notice and not caplog.records
    assert not list(disk.glob("*.*")) and engine.scheduler.disk.writer.room() == 0


def test_nothing_is_written_if_it_is_off_or_the_prompt_is_short_or_computing_is_quicker(tiny, disk, monkeypatch):
    ask_anew(tiny, settings={"disk_cache_bytes": 0})
    ask_anew(tiny, DOCUMENT[:200])
    monkeypatch.setattr(disk_cache, "DISK_SPEED", 1.0)
    ask_anew(tiny)
    assert not disk.exists()


def test_the_folder_stays_within_the_setting(tiny, disk):
    ask_anew(tiny, settings={"disk_cache_bytes": 110_000})
    assert sum(path.stat().st_size for path in disk.iterdir()) <= 110_000
    check(tiny, ask_anew(tiny), 192)


def test_writes_that_wait_for_the_disk_hold_bounded_memory_and_delay_no_reply(tiny, held_disk, written, monkeypatch):
    monkeypatch.setattr(writer, "MAX_PENDING_BYTES", 60_000)
    release, engine = held_disk("write"), ByHand()
    assert engine.ask(tiny, DOCUMENT, **SHORT).finished and len(written) == 2
    release.set()
    engine.scheduler.disk.close()
    check(tiny, ask_anew(tiny), 128)


def test_other_replies_go_on_during_a_read_and_a_cancel_ends_it(tiny, held_disk):
    ask_anew(tiny)
    release, engine = held_disk("read"), ByHand()
    first, second, short = (engine.send(tiny, prompt, **SHORT) for prompt in (DOCUMENT, DOCUMENT, "Hi"))
    engine.step(5)
    assert short.finished and not first.prompt_ids and not second.prompt_ids
    assert engine.scheduler.step(), "waiting for the disk must not count as a lack of memory"
    first.stop()
    engine.step()
    assert first.ending
    release.set()
    engine.run()
    check(tiny, second, ON_DISK)


def test_a_read_that_falls_behind_computing_is_given_up_and_what_arrived_is_used(tiny, held_disk, monkeypatch):
    ask_anew(tiny)
    held_disk("read", after=2)
    engine = ByHand()
    feed = engine.send(tiny, DOCUMENT, **SHORT)
    engine.step()
    read = engine.scheduler.disk.read
    while len(read._blocks) < 2:
        engine.step()
    read.reader._deadline -= 120
    engine.run()
    check(tiny, feed, 128)


def test_a_read_is_not_used_if_the_tokens_before_it_were_evicted_meanwhile(tiny, held_disk):
    ask_anew(tiny)
    release, engine = held_disk("read"), ByHand()
    engine.ask(tiny, DOCUMENT[:150], **SHORT)
    feed = engine.send(tiny, DOCUMENT, **SHORT)
    engine.step()
    engine.scheduler.store.resize(0)
    release.set()
    engine.run()
    check(tiny, feed, 0)


def test_a_model_can_be_unloaded_during_a_read(tiny, held_disk):
    ask_anew(tiny)
    held_disk("read")
    engine = ByHand()
    feed = engine.send(tiny, DOCUMENT, **SHORT)
    engine.step()
    engine.scheduler.unload(None, "unloaded")
    assert feed.ending.note == "unloaded" and not engine.scheduler.step()


@pytest.mark.slow
def test_a_script_that_exits_at_once_leaves_its_prompt_and_status_shows_it(tiny, disk):
    script = f"""
import time
import mlx_notebook as mn
from mlx_notebook.engine.kv.disk.folder import Folder
write = Folder.write
Folder.write = lambda *args: time.sleep(0.5) or write(*args)
mn.Session({tiny!r}).send({DOCUMENT!r}, max_tokens=1).text
"""
    result = run_python(script)
    assert (result.returncode, result.stderr) == (0, "")
    assert mn.Session(tiny).send(DOCUMENT, max_tokens=1).usage.cached_tokens == ON_DISK
    used = sum(path.stat().st_size for path in disk.iterdir())
    assert f"Disk      {used / 1000:.1f} kB of 4.0 GB in {disk}\n" in status_report(mn.status(), "")
    mn.configure(disk_cache_bytes=0)
    assert "Disk      off\n" in status_report(mn.status(), "")


@pytest.mark.parametrize(("days", "is_kept"), [(6.9, True), (7.1, False)])
def test_an_entry_goes_once_it_has_not_been_used_for_a_week(tiny, disk, days, is_kept):
    earlier = ByHand()
    earlier.ask(tiny, DOCUMENT, **SHORT)
    earlier.scheduler.disk.close()
    for path in disk.iterdir():
        os.utime(path, (time.time() - days * 86400,) * 2)
    ByHand().ask(tiny, "A prompt that is too short for the disk", **SHORT)
    assert bool(list(disk.glob("*.kv"))) == is_kept


def test_forget_deletes_the_entries_even_once_the_cache_is_off_and_nothing_else(tiny, disk):
    assert mn.Session(tiny).send(DOCUMENT, **SHORT).text
    mn.configure(disk_cache_bytes=0)
    disk.mkdir(exist_ok=True)
    (disk / "notes.txt").write_text("Mine")
    mn.forget()
    default_runtime.shut_down()
    assert sorted(path.name for path in disk.iterdir()) == ["lock", "notes.txt"]
