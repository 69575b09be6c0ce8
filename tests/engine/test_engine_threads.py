"""Slow work happens on a model's own thread, where it holds up neither the caller nor other replies."""

import threading

import mlx.core as mx
import pytest
from support.by_hand import request_for
from support.kernels import run_python
from support.tiny import write_model

import mlx_notebook as mn
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.engine.backend import Engine
from mlx_notebook.engine.loading import download, model_files
from mlx_notebook.engine.text.chat_template import ChatTemplate
from mlx_notebook.protocol.backend import EngineSettings

PATIENCE = 30
SLOW_IMPORTS = {"mlx_lm", "transformers", "huggingface_hub", "tokenizers", "llguidance"}
FIRST_SEND = """
import sys, threading
imported = {True: set(), False: set()}
def note(event, arguments):
    if event == "import":
        imported[threading.current_thread() is threading.main_thread()].add(arguments[0].partition(".")[0])
sys.addaudithook(note)
import mlx_notebook as mn
mn.Session(MODEL).send("Hi", max_tokens=1).error
print(sorted(imported[True] & SLOW), "mlx_lm" in imported[False])
"""


@pytest.fixture
def real_engine():
    engine = Engine(EngineSettings())
    yield engine
    engine.close()


def send(engine, folder, prompt="Hi", max_tokens=2):
    feed, ended = Feed(), threading.Event()
    feed.when_done(ended.set)
    feed.ends = lambda: ended.wait(PATIENCE)
    engine.submit(request_for(folder, prompt, max_tokens=max_tokens, regex="[a-z]{99}"), feed.push)
    return feed


def hold(monkeypatch, owner, name, condition):
    """Make matching calls wait. Returns an event that such a call sets, and one that lets it go on."""
    original, reached, released = getattr(owner, name), threading.Event(), threading.Event()

    def held(*args):
        if condition(*args):
            reached.set()
            released.wait(2 * PATIENCE)
        return original(*args)

    monkeypatch.setattr(owner, name, held)
    return reached, released


def model_threads():
    return {thread for thread in threading.enumerate() if thread.name == "mlx_notebook model"}


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False])
def test_the_first_send_leaves_slow_imports_to_another_thread(tiny, named):
    result = run_python(f"MODEL, SLOW = {tiny if named else None!r}, {SLOW_IMPORTS}\n{FIRST_SEND}", HF_HUB_OFFLINE="1")
    assert result.stdout == "[] True\n", result.stderr


@pytest.mark.parametrize(
    ("owner", "name", "spec_of"),
    [
        (download, "fetch", lambda spec, *_: spec),
        (model_files, "fingerprint", lambda spec: spec),
        (ChatTemplate, "prompt", lambda self, request: request.model),
    ],
)
def test_one_models_slow_work_holds_up_no_other_reply(real_engine, tiny, tmp_path, monkeypatch, owner, name, spec_of):
    other = write_model(tmp_path, seed=1)
    reached, released = hold(monkeypatch, owner, name, lambda *args: spec_of(*args).name == other)
    slow = send(real_engine, other)
    assert reached.wait(PATIENCE)
    quick = send(real_engine, tiny)
    assert quick.ends() and quick.finished and not slow.ending
    assert real_engine.status().waiting == 1 and slow.progress.stage == "load"
    released.set()
    assert slow.ends() and slow.finished


def test_tokenizing_a_long_prompt_holds_up_no_reply_of_the_same_model(real_engine, tiny, monkeypatch):
    reached, released = hold(monkeypatch, ChatTemplate, "prompt", lambda _, request: request.messages[0].text == "Long")
    streaming, long = send(real_engine, tiny, max_tokens=30), send(real_engine, tiny, "Long")
    assert reached.wait(PATIENCE) and streaming.ends() and streaming.finished and not long.ending
    released.set()
    assert long.ends() and long.finished


def test_a_reply_finishes_on_the_old_weights_when_its_files_change_and_they_are_then_freed(real_engine, tmp_path):
    folder = write_model(tmp_path)
    assert send(real_engine, folder).ends()
    old = send(real_engine, folder, max_tokens=60)
    (tmp_path / "generation_config.json").write_text("{}")
    new = send(real_engine, folder)
    assert old.ends() and new.ends() and old.finished and new.finished
    assert old.cached_tokens > 0 == new.cached_tokens
    assert len(real_engine.status().models) == 1


def test_a_model_that_failed_to_load_or_was_unloaded_leaves_no_thread(tiny, tmp_path):
    before = model_threads()
    assert "has no config.json" in str(mn.Session(tmp_path).send("Hi").error)
    assert mn.Session(tiny).send("Hi", max_tokens=1).error is None
    started = model_threads() - before
    mn.unload(tiny)
    for thread in started:
        thread.join(PATIENCE)
    assert started and model_threads() <= before


def test_each_thread_that_has_touched_mlx_clears_its_streams_as_it_ends(tiny, monkeypatch):
    """Otherwise the interpreter may abort at exit, though only if it loses a race."""
    cleared, clear = [], mx.clear_streams
    monkeypatch.setattr(mx, "clear_streams", lambda: cleared.append(threading.current_thread().name) or clear())
    assert mn.Session(tiny).send("Hi", max_tokens=1).finish_reason
    runtime.shut_down()
    assert set(cleared) == {"mlx_notebook model", "mlx_notebook engine"}
