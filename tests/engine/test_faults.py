import gc
import json
import sys
import threading
from pathlib import Path

import mlx.core as mx
import pytest
from support.by_hand import ByHand, ids
from support.fused import on_linux_cpus
from support.kernels import run_python
from support.tiny import LLAMA, write_model, write_tokenizer

import mlx_notebook as mn
from mlx_notebook.engine import backend
from mlx_notebook.engine.decoding.constraints import Constraint
from mlx_notebook.engine.decoding.sampling import Sampler
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.runners.fused.runner import PagedBatch
from mlx_notebook.engine.runners.mlx_lm import batch_cache
from mlx_notebook.engine.runners.mlx_lm.batch_cache import PaddedBatch
from mlx_notebook.engine.runners.mlx_lm.runner import MlxLmRunner
from mlx_notebook.engine.scheduling import reuse
from mlx_notebook.engine.scheduling.batch import Batch
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.engine.scheduling.scheduler import Scheduler
from mlx_notebook.protocol.stops import StopFilter

LETTERS = {"regex": "[a-z]{4000}"}
DOOMED = {"seed": 13, "stop": "never", "max_tokens": 12, **LETTERS}


def break_when(monkeypatch, owner, name, condition, error=None):
    original = getattr(owner, name)

    def broken(*args, **kwargs):
        if condition(*args):
            raise error or RuntimeError("injected")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, broken)


STAGES = {
    "setup": (reuse, "begin", lambda row, *_: row.request.options.seed == 13),
    "prefill": (LoadedModel, "prefill", lambda self, row, tokens: len(tokens) > 40),
    "first sample": (Sampler, "choose", lambda self, *_: self.options.seed == 13),
    "later sample": (Sampler, "choose", lambda self, logits, position: self.options.seed == 13 and position == 5),
    "stop handling": (StopFilter, "feed", lambda self, text: self._stops and text),
    "constraint": (Constraint, "advance", lambda *_: True),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_in_one_request_fails_it_alone(tiny, each_runner, monkeypatch, stage):
    neighbours = [{"temp": 1, "seed": seed, "max_tokens": 12} for seed in (1, 2, 3)]
    alone = [ids(ByHand().ask(tiny, "Hi", **options)) for options in neighbours]
    break_when(monkeypatch, *STAGES[stage])
    engine = ByHand(max_batch=3)
    feeds = [engine.send(tiny, "Hi", **neighbours[0])]
    doomed = engine.send(tiny, "d" * 100, **DOOMED)
    feeds += [engine.send(tiny, "Hi", **options) for options in neighbours[1:]]
    engine.run()
    assert "injected" in str(doomed.error)
    assert [ids(feed) for feed in feeds] == alone
    assert engine.scheduler.reserved_bytes() == 0
    engine.scheduler.store.check()


@pytest.mark.parametrize("name", ["forward", "seat_newcomers", "remove"])
def test_a_failed_pass_fails_the_requests_in_it_and_the_next_one_works(tiny, each_runner, monkeypatch, name):
    batch_class = PaddedBatch if each_runner is MlxLmRunner else PagedBatch
    owner = {"forward": each_runner, "seat_newcomers": Batch, "remove": batch_class}[name]
    expected, engine = ids(ByHand().ask(tiny, "One", max_tokens=9, **LETTERS)), ByHand(max_batch=2)
    feeds = [engine.send(tiny, prompt, max_tokens=9, **LETTERS) for prompt in ("One", "Two", "One")]
    engine.step(2)
    with monkeypatch.context() as patch:
        break_when(patch, owner, name, lambda *_: True, MemoryError("out of memory"))
        if name == "remove":
            feeds[0].stop()
            engine.scheduler._retire()
        else:
            engine.step()
    engine.run()
    assert feeds[0].lost and "out of memory" in str(feeds[1].error) and "max_batch" in str(feeds[1].error)
    assert ids(feeds[2]) == expected


def test_a_cache_that_cannot_be_stored_costs_no_reply_and_is_logged(tiny, monkeypatch, caplog):
    break_when(monkeypatch, KVStore, "insert", lambda *_: True, MemoryError("no room"))
    assert ByHand().ask(tiny, "Hello", max_tokens=3).finished
    assert "KV store could not keep" in caplog.text and "MemoryError: no room" in caplog.text


def test_a_fault_in_the_scheduler_itself_hangs_no_caller_and_is_logged(tiny, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        break_when(patch, Scheduler, "_join", lambda *_: True)
        assert "injected" in str(mn.Session(tiny).send("Hi").error)
    assert "RuntimeError: injected" in caplog.text
    assert mn.Session(tiny).send("Hi", max_tokens=3, **LETTERS).text


def test_weights_that_give_nan_are_an_error(tmp_path, each_runner):
    folder = write_model(tmp_path)
    weights = {name: array * float("nan") for name, array in mx.load(f"{folder}/model.safetensors").items()}
    mx.eval(weights)
    mx.save_safetensors(f"{folder}/model.safetensors", weights)
    assert "invalid numbers" in str(mn.Session(folder).send("Hi").error)


def test_unload_cancels_one_models_requests_and_returns_its_memory(tiny, tmp_path, on_mlx_lm):
    big = write_model(tmp_path, LLAMA | {"intermediate_size": 4096})
    assert mn.Session(tiny).send("Stay", max_tokens=1).usage.completion_tokens == 1
    gc.collect()
    before, session = mx.get_active_memory(), mn.Session(big)
    running, queued = session.send("Go", **LETTERS), session.send("Then")
    next(running.stream())
    assert mx.get_active_memory() > before + 5_000_000
    mn.unload(big)
    assert (running.finish_reason, queued.finish_reason) == ("cancelled", "cancelled")
    assert mx.get_active_memory() < before + 100_000
    assert [model.name for model in mn.status().models] == [tiny]
    assert session.send("Again", max_tokens=2, **LETTERS).text
    with pytest.raises(mn.ChatError, match="not loaded"):
        mn.unload("other/model")


UNLOADING = """
import os, psutil, mlx_notebook as mn

def own_megabytes():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6

mn.Session(os.environ["TINY"]).send("Import everything", max_tokens=1).text
before, session = own_megabytes(), mn.Session(os.environ["MODEL"])
session.send("word " * 600, max_tokens=2, regex="[a-z]+").text
loaded = own_megabytes()
mn.unload()
print(loaded - before, own_megabytes() - before)
"""


@on_linux_cpus
def test_unload_gives_the_weights_the_caches_and_the_tokenizer_back_to_the_system(tiny, smol):
    result = run_python(UNLOADING, TINY=tiny, MODEL=smol)
    loaded, left = map(float, result.stdout.split())
    assert loaded > 300 and left < 30


def test_a_full_queue_and_a_huge_message_are_refused_at_once(tiny, monkeypatch):
    monkeypatch.setattr(backend, "MAX_QUEUE", 2)
    running = [mn.Session(tiny).send("Go", **LETTERS) for _ in range(2)]
    session = mn.Session(tiny)
    with pytest.raises(mn.ChatError, match="2 requests are already queued"):
        session.send("One more")
    with pytest.raises(mn.ChatError, match="limit is 4,000,000"):
        session.send("x" * 4_000_001)
    running[0].cancel()
    assert session.send("Now", max_tokens=1, **LETTERS).text
    assert len(session.messages) == 2


def test_shutting_down_leaves_no_thread(tiny):
    from mlx_notebook.chat.runtime import default_runtime as runtime

    runtime.shut_down()
    before = set(threading.enumerate())  # An earlier test's async tools have a loop that lasts.
    reply = mn.Session(tiny).send("Go", **LETTERS)
    next(reply.stream())
    runtime.shut_down()
    assert reply.finish_reason == "cancelled"
    assert not [thread.name for thread in set(threading.enumerate()) - before if "mlx_notebook" in thread.name]


@pytest.mark.slow
def test_exit_during_generation_is_clean(tiny):
    send = f"mn.Session({tiny!r}).send('Go', regex='[a-z]{{4000}}')"
    result = run_python(f"import mlx_notebook as mn\nreplies = [{send} for _ in range(3)]\nnext(replies[0].stream())")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_repositorys_code_runs_only_after_opting_in(tmp_path):
    folder, proof = Path(write_model(tmp_path / "model")), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(proof)!r}, 'w')\nfrom mlx_lm.models.llama import Model, ModelArgs")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_file": "custom.py"}))
    assert "trust_remote_code=True" in str(mn.Session(folder).send("Hi", max_tokens=1).error)
    assert not proof.exists()
    mn.configure(trust_remote_code=True)
    assert mn.Session(folder).send("Hi", max_tokens=1).error is None
    assert proof.exists()


@pytest.mark.parametrize("is_needed", [True, False])
def test_a_tokenizers_code_is_not_run_until_the_user_opts_in(tmp_path, monkeypatch, is_needed):
    # transformers copies a repository's code to this folder, and puts it on the path.
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, proof = Path(write_model(tmp_path / "model")), tmp_path / "ran"
    (folder / "custom.py").write_text(
        f"open({str(proof)!r}, 'w').close()\nfrom transformers import PreTrainedTokenizerFast\n"
        "class Custom(PreTrainedTokenizerFast): pass"
    )
    # If the config also names a class that transformers has, it uses that class and refuses nothing.
    custom = {"auto_map": {"AutoTokenizer": [None, "custom.Custom"]}} | (
        {"tokenizer_class": "Custom"} if is_needed else {}
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | custom))
    error = mn.Session(folder).send("Hi", max_tokens=1).error
    assert not proof.exists()
    assert "runs code from its repository" in str(error) if is_needed else error is None
    mn.unload()
    mn.configure(trust_remote_code=True)
    try:
        assert mn.Session(folder).send("Hi", max_tokens=1).error is None
    finally:
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]
    assert proof.exists()


def test_a_damaged_tokenizer_is_not_blamed_on_its_code(tmp_path):
    write_model(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"auto_map": {"AutoTokenizer": [None, "custom.Custom"]}})
    )
    (tmp_path / "tokenizer.json").write_text("{")
    assert "cannot be read" in str(mn.Session(tmp_path).send("Hi").error)


def damage(folder, how):
    if how == "no template":
        (folder / "chat_template.jinja").unlink()
    elif how == "bad template":
        write_tokenizer(folder, template="{{ bos_token }}\n{% for m in messages %}")
    elif how == "bad weights":
        (folder / "model.safetensors").write_bytes(b"not weights")
    elif how == "no config":
        (folder / "config.json").unlink()


@pytest.mark.parametrize(
    ("how", "options", "expected"),
    [
        ("no template", {}, "has no chat template"),
        ("bad template", {}, "does not parse (line 2"),
        ("bad weights", {}, "is not a safetensors file"),
        ("no config", {}, "has no config.json"),
        ("", {"adapter_path": "nowhere"}, "adapter_config.json"),
        ("", {"model": "./no/such/folder"}, "There is no folder"),
        ("", {"max_tokens": 4090}, "is 9 tokens and --max-tokens is 4090, but the context of"),
        ("", {"system": "x" * 5000}, "The prompt is 5013 tokens and the context of"),
    ],
)
def test_a_mistake_is_one_line_and_the_next_request_works(tiny, tmp_path, how, options, expected):
    damage(Path(write_model(tmp_path)), how)
    session = mn.Session(tiny)
    error = str(session.send("Hi", **{"model": tmp_path} | options).error)
    assert expected in error and "\n" not in error
    assert not mn.status().models
    assert session.send("Hi", max_tokens=2, **LETTERS).text
    assert len(session.messages) == 2


def test_a_reply_ends_at_the_end_of_the_context(tmp_path):
    session = mn.Session(write_model(tmp_path, LLAMA | {"max_position_embeddings": 30}))
    reply = session.send("Hi", **LETTERS)
    assert (reply.finish_reason, reply.usage.prompt_tokens + reply.usage.completion_tokens) == ("length", 30)
    assert session.messages[-1]["content"] == reply.text


def test_unload_stops_a_sweep_rather_than_let_it_load_the_model_again(tiny):
    sweep = mn.Session(tiny).sweep("{{ n }}", {"n": range(200)}, **LETTERS)
    next(sweep[0].stream())
    mn.unload()
    assert all(reply.done for reply in sweep) and not mn.status().models


def test_a_failure_while_one_row_leaves_a_batch_still_ends_that_row(tiny, on_mlx_lm, monkeypatch):
    engine = ByHand()
    leaving, staying = (engine.send(tiny, "Hi", max_tokens=count, **LETTERS) for count in (3, 9))
    break_when(monkeypatch, batch_cache, "evaluate", lambda *_: True, MemoryError("out of memory"))
    engine.run()
    assert leaving.finished and "out of memory" in str(staying.error)
