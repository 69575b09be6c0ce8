import copy
import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from support.tiny import write_model

import mlx_notebook as mn
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.protocol.request import ModelSpec

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "mine"))


def read(folder, adapter=None):
    return ModelFiles(ModelSpec(str(folder), adapter_path=adapter and str(adapter)), folder, False)


def refusal(folder, adapter=None):
    return str(pytest.raises(mn.ChatError, read, folder, adapter).value)


def logprobs(session):
    return [token.logprob for token in session.send("Hi", max_tokens=3).tokens]


def write_shards(folder, scale=1):
    """Save the weights again as two shards with their index, beside the single file."""
    weights = mx.load(str(folder / "model.safetensors"))
    places = {name: SHARDS[index % 2] for index, name in enumerate(weights)}
    for shard in SHARDS:
        mx.save_safetensors(
            str(folder / shard), {name: weights[name] * scale for name in places if places[name] == shard}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_adapter(folder):
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"fine_tune_type": "full"}')
    mx.save_safetensors(str(folder / "adapters.safetensors"), {"model.norm.weight": mx.full(64, 2.0)})
    return folder


def test_a_template_in_chat_template_json_is_used_unless_the_tokenizer_has_one(folder, tiny):
    jinja, as_json = folder / "chat_template.jinja", folder / "chat_template.json"
    as_json.write_text(json.dumps({"chat_template": "{{ raise_exception('unused') }}"}))
    expected = logprobs(mn.Session(tiny))
    assert logprobs(mn.Session(folder)) == pytest.approx(expected, abs=1e-3)
    as_json.write_text(json.dumps({"chat_template": jinja.read_text()}))
    jinja.unlink()
    assert logprobs(mn.Session(folder)) == pytest.approx(expected, abs=1e-3)
    as_json.write_text("[]")
    assert "chat_template.json of" in refusal(folder)


def test_tekken_json_is_ignored_even_where_mistral_common_is_installed(folder, monkeypatch):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mistral"}))
    expected = read(folder).tokenizer.encode("Hi")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setattr(
        "transformers.models.auto.tokenization_auto.TOKENIZER_MAPPING_NAMES", {"mistral": "MistralCommonBackend"}
    )
    assert read(folder).tokenizer.encode("Hi") == expected


def test_a_stale_or_damaged_index_changes_nothing(folder, tiny):
    write_shards(folder)
    for shard in SHARDS:
        (folder / shard).unlink()
    assert read(folder).weight_files == [folder / "model.safetensors"]
    assert logprobs(mn.Session(folder)) == pytest.approx(logprobs(mn.Session(tiny)), abs=1e-3)
    (folder / "model.safetensors.index.json").write_text("{")
    assert read(folder).weight_files == [folder / "model.safetensors"]


def test_shards_are_listed_and_a_missing_one_is_named(folder):
    write_shards(folder)
    (folder / "model.safetensors").unlink()
    assert [path.name for path in read(folder).weight_files] == SHARDS
    (folder / SHARDS[1]).unlink()
    assert SHARDS[1] in refusal(folder)


def test_two_saves_in_one_folder_are_refused_only_if_they_differ(folder):
    write_shards(folder)
    assert len(read(folder).weight_files) == 3
    write_shards(folder, scale=2)
    assert "are from different saves" in refusal(folder)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_cut_off_weights_are_refused(folder, length):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    assert "model.safetensors is cut off" in refusal(folder) and "download it again" in refusal(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(folder) and "git lfs pull" in refusal(folder)


def test_a_copied_snapshot_whose_links_are_broken_says_so(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../../blobs/0")
    assert "is a link to a file that is gone" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tiny.Q8_0.gguf", "GGUF format"),
        ("pytorch_model.bin", "save_pretrained"),
        ("consolidated.safetensors", "none named model*.safetensors"),
        ("adapter_config.json", "--adapter-path"),
        ("notes.txt", "has no weights"),
    ],
)
def test_weights_in_another_format_are_named(folder, name, words):
    (folder / "model.safetensors").rename(folder / name)
    assert words in refusal(folder)


def test_a_file_is_not_a_model(folder):
    (folder / "tiny.gguf").write_bytes(b"GGUF")
    assert "GGUF format" in str(mn.Session(folder / "tiny.gguf").send("Hi").error)
    assert "is a file" in str(mn.Session(folder / "model.safetensors").send("Hi").error)


def test_an_adapters_weights_are_checked_too(folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    weights = adapter / "adapters.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "adapters.safetensors is cut off" in refusal(folder, adapter)
    weights.rename(adapter / "adapter_model.safetensors")
    assert "PEFT" in refusal(folder, adapter)


@pytest.mark.parametrize("by_default", [False, True])
def test_relative_paths_keep_their_folders_where_the_same_names_mean_others(folder, tmp_path, monkeypatch, by_default):
    adapter, elsewhere = write_adapter(tmp_path / "adapter"), tmp_path / "data"
    other = write_model(elsewhere / "mine", seed=1)
    monkeypatch.chdir(tmp_path)
    if by_default:
        mn.configure(model="./mine")
    session = mn.Session(None if by_default else "./mine", adapter_path="adapter")
    monkeypatch.chdir(elsewhere)
    expected = logprobs(mn.Session(folder, adapter_path=adapter))
    assert logprobs(session.fork()) == pytest.approx(expected, abs=1e-3)
    assert logprobs(mn.Session(copy.deepcopy(session.send("Hi", max_tokens=1).model), adapter_path=adapter)) == (
        pytest.approx(expected, abs=1e-3)
    )
    assert logprobs(mn.Session("./mine")) == pytest.approx(logprobs(mn.Session(other)), abs=1e-3)


def test_a_relative_path_is_saved_recorded_and_unloaded_as_it_was_typed(folder, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    session = mn.Session("./mine")
    mn.record("replies.jsonl", "auto")
    monkeypatch.chdir("data")
    assert session.send("Hi", max_tokens=1).model == "./mine"
    session.save(tmp_path / "session.json")
    mn.unload("./mine")
    assert not mn.status().models
    mn.record(None)
    for name in ("replies.jsonl", "session.json"):
        text = (tmp_path / name).read_text()
        assert '"./mine"' in text and str(tmp_path) not in text
