import json
import threading

import huggingface_hub
import pytest
from support.hub import NAME, serving
from support.kernels import run_python

import mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.engine.loading import model_thread
from mlx_notebook.engine.loading.download import fetch
from mlx_notebook.protocol.request import ModelSpec

COMMIT = "c" * 40


@pytest.fixture
def hub(tiny, tmp_path):
    with serving(tmp_path) as hub:
        hub.publish(COMMIT, tiny)
        yield hub


def failure(name, revision=None):
    return str(pytest.raises(mn.ChatError, fetch, ModelSpec(name, revision), False, lambda *_: None).value)


def test_a_download_reports_its_bytes_prints_nothing_and_then_needs_no_network(hub, capfd):
    feed, seen = feed_of(mn.Session(NAME).send("Hi", max_tokens=1)), []
    feed.watch(lambda: seen.append(feed.progress))
    assert feed.wait().revision == COMMIT
    size = sum(map(len, hub.commits[COMMIT].values()))
    assert [(each.done, each.total) for each in seen if each and each.stage == "download"][-1] == (size, size)
    hub.offline = True
    mn.unload()
    assert mn.Session(NAME).send("Hi", max_tokens=1).error is None
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "bert"}, "model_type 'bert', which mlx-lm cannot run"), ({"model_file": "own.py"}, "runs code")],
)
def test_a_model_that_cannot_be_run_is_refused_before_its_weights_are_fetched(hub, config, cause):
    hub.commits[COMMIT]["config.json"] = json.dumps(config).encode()
    assert cause in failure(NAME)
    assert [path.rpartition("/")[2] for path in set(hub.requests) if "/resolve/" in path] == ["config.json"]


def test_without_a_network_the_error_is_one_line(hub):
    hub.offline = True
    assert "cannot be reached" in failure(NAME) and "\n" not in failure(NAME)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_an_unknown_model_is_told_from_an_unknown_revision(hub, is_mirror):
    hub.is_mirror = is_mirror
    for revision in (None, "d" * 40):
        assert "neither a folder nor on the Hugging Face Hub" in failure("owner/unknown", revision)
    for revision in ("d" * 40, "branch"):
        assert f"has no revision '{revision}'" in failure(NAME, revision)


@pytest.mark.parametrize(
    ("revision", "part", "status"),
    [(None, "/tree/", 404), (None, "/tree/", 403), (None, "safetensors", 404), (COMMIT, "safetensors", 404)],
)
def test_a_model_whose_files_cannot_be_fetched_is_not_called_unknown(hub, revision, part, status):
    hub.refused[part] = status
    assert f"The files of {NAME} cannot be fetched: the Hugging Face Hub answered {status}" in failure(NAME, revision)


@pytest.mark.parametrize("part", ["/api/", "/tree/", "safetensors"])
@pytest.mark.parametrize(("status", "words"), [(429, "429, too many requests"), (503, "503, so it is down")])
@pytest.mark.parametrize("partly_cached", [False, True])
def test_a_busy_hub_is_reported_as_that(hub, monkeypatch, part, status, words, partly_cached):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    if partly_cached:
        huggingface_hub.hf_hub_download(NAME, "config.json")
    hub.refused[part] = status
    assert words in failure(NAME)
    hub.refused.clear()
    assert (fetch(ModelSpec(NAME), False, lambda *_: None) / "model.safetensors").exists()


def test_a_download_that_broke_off_after_the_weights_is_completed(hub):
    hub.commits[COMMIT] = dict(sorted(hub.commits[COMMIT].items()))
    hub.refused["tokenizer.json"] = 404
    failure(NAME)
    hub.refused.clear()
    assert (fetch(ModelSpec(NAME), False, lambda *_: None) / "tokenizer.json").exists()


def test_a_cached_model_with_a_stale_index_needs_no_network(hub):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    hub.commits[COMMIT]["model.safetensors.index.json"] = json.dumps(index).encode()
    folder = fetch(ModelSpec(NAME), False, lambda *_: None)
    hub.requests.clear()
    assert fetch(ModelSpec(NAME), False, lambda *_: None) == folder and not hub.requests


def test_weights_cut_off_in_the_cache_get_the_command_that_mends_them(hub):
    (fetch(ModelSpec(NAME), False, lambda *_: None) / "model.safetensors").write_bytes(b"")
    error = str(mn.Session(NAME).send("Hi").error)
    assert "is cut off" in error and f"hf download {NAME} --revision {COMMIT} --force-download" in error


def test_a_gguf_repository_is_refused_before_anything_is_downloaded(hub):
    hub.commits[COMMIT] = {"config.json": b"{}", "tiny-Q4_K_M.gguf": b"GGUF"}
    for name in (NAME, f"{NAME}/tiny-Q4_K_M.gguf", f"{NAME}-GGUF:Q4_K_M"):
        assert "GGUF format" in failure(name)
    assert not any("/resolve/" in path for path in hub.requests)


def thread_named(name):
    (thread,) = (thread for thread in threading.enumerate() if thread.name == f"mlx_notebook {name}")
    return thread


@pytest.mark.parametrize("part", ["/tree/", "model.safetensors"])
def test_stop_gives_up_a_stalled_download_and_the_next_request_starts_anew(hub, part):
    hub.commits[COMMIT], hub.stalls_at = dict(sorted(hub.commits[COMMIT].items())), part
    reply = mn.Session(NAME).send("Hi")
    assert hub.stalled.wait(60)
    model, download = thread_named("model"), thread_named("download")
    reply.cancel()
    model.join(20)
    assert feed_of(reply).lost and not model.is_alive() and download.is_alive()
    hub.resume.set()
    download.join(20)
    assert not download.is_alive() and not any("tokenizer" in path for path in hub.requests)
    assert mn.Session(NAME).send("Hi", max_tokens=1).error is None


def test_a_download_goes_on_for_whatever_still_waits_for_it(hub, monkeypatch):
    monkeypatch.setattr(model_thread, "POLL_SECONDS", 0.01)
    hub.stalls_at = "model.safetensors"
    stopped, kept = (mn.Session(NAME).send("Hi", max_tokens=1) for _ in range(2))
    assert hub.stalled.wait(60)
    stopped.cancel()
    threading.Timer(0.2, hub.resume.set).start()
    assert kept.error is None and feed_of(kept).finished


def test_a_download_goes_on_for_the_labels_of_a_replayed_reply(hub, monkeypatch):
    monkeypatch.setattr(model_thread, "POLL_SECONDS", 0.05)
    hub.stalls_at = "model.safetensors"
    threading.Thread(target=lambda: hub.stalled.wait(60) and threading.Timer(0.3, hub.resume.set).start()).start()
    assert default_runtime.router.route([]).token_labels(ModelSpec(NAME), [0]) == ["!"]


@pytest.mark.slow
def test_python_exits_without_waiting_for_a_stalled_download(hub, tmp_path):
    hub.stalls_at = "model.safetensors"
    code = f"""
import time, mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
feed = feed_of(mn.Session({NAME!r}).send("Hi"))
while not (feed.ending or feed.progress and feed.progress.stage == "download"):
    time.sleep(0.05)
time.sleep(1)
"""
    result = run_python(code, HF_ENDPOINT=huggingface_hub.constants.ENDPOINT, HF_HOME=str(tmp_path / "home"))
    assert result.returncode == 0 and hub.stalled.is_set(), result.stderr
    assert not list(tmp_path.glob("home/**/model.safetensors"))
