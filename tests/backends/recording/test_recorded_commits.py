"""Verify must use the Hub commit that a recording names, wherever the model's `main` has moved since."""

import shutil

import huggingface_hub
import pytest
from support.hub import NAME, serving
from support.tiny import write_model

import mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.protocol.request import ModelSpec

OLD, NEW = "a" * 40, "b" * 40


def ask(prompt, **options):
    return mn.Session(NAME, **options).send(prompt, max_tokens=20)


@pytest.fixture
def start_ci(hub, tmp_path):
    """Verify as a new process with an empty model cache would."""

    def start(mode="verify"):
        runtime.shut_down()
        shutil.rmtree(tmp_path / "cache")
        hub.requests.clear()
        mn.record(tmp_path / "replies.jsonl", mode)

    return start


@pytest.fixture
def hub(tiny, tmp_path):
    """A Hub whose `main` moved to other weights after the prompt "old" was recorded."""
    with serving(tmp_path / "cache") as hub:
        hub.publish(OLD, tiny)
        mn.record(tmp_path / "replies.jsonl", "auto")
        assert ask("old").text
        hub.publish(NEW, write_model(tmp_path / "new", seed=7))
        yield hub


def test_verify_and_inspect_load_the_recorded_commit_once_and_unload_finds_it(hub, start_ci):
    start_ci()
    reply = ask("old")
    assert reply.error is None
    labels = runtime.router.token_labels(ModelSpec(NAME), reply.prompt_ids, feed_of(reply).ending)
    assert "old" in "".join(labels)
    assert hub.requests and all(OLD in path for path in hub.requests)
    assert [model.name for model in mn.status().models] == [NAME]
    mn.unload(NAME)
    assert mn.status().models == ()


def test_each_entry_is_checked_against_its_own_commit(hub, start_ci):
    start_ci("auto")
    assert feed_of(ask("new")).wait().revision == NEW
    start_ci()
    endings = [feed_of(ask(prompt)).wait() for prompt in ("old", "new")]
    assert [(ending.source, ending.revision) for ending in endings] == [("verified", OLD), ("verified", NEW)]


def test_a_revision_that_the_notebook_names_is_followed(hub, start_ci):
    hub.main = OLD
    assert ask("old", revision="main").text
    hub.main = NEW
    start_ci()
    assert "drifts at token" in str(ask("old", revision="main").error)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_commit_that_is_gone_is_named_with_the_repair(hub, start_ci, is_mirror):
    hub.is_mirror = is_mirror
    del hub.commits[OLD]
    start_ci()
    error = ask("old").error
    assert isinstance(error, mn.RecordingError)
    for words in (f"commit {OLD} of {NAME}, which is no longer on the Hub", "hf download", "--regenerate"):
        assert words in str(error)


def test_the_advised_download_moves_a_cache_that_holds_the_old_commit(hub):
    huggingface_hub.hf_hub_download(NAME, "config.json")
    runtime.shut_down()
    assert feed_of(ask("new")).wait().revision == NEW
