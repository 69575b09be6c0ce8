import pytest
from support.hub import NAME, serving

import mlx_notebook as mn
from mlx_notebook.chat.reply import feed_of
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
