"""Stored KV is found by what the weights are, and not by what they are called."""

import json
import shutil
from dataclasses import astuple
from pathlib import Path

from support.by_hand import ByHand, files_of, write_bfloat16_model
from support.tiny import assert_matches_cold, reference, write_model

import mlx_notebook as mn
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.cpu.tuning import Tuning
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.filesystem.fingerprint import fingerprint
from mlx_notebook.protocol.request import ModelSpec

PROMPT = "The same prompt for every model"


def ask(folder):
    """How many tokens were cached, having checked that the reply is these weights' own."""
    reply = mn.Session(folder).send(PROMPT, max_tokens=4)
    assert_matches_cold(reference(folder), reply.prompt_ids, reply.tokens)
    return reply.usage.cached_tokens


def identity(folder, name=None, trust=False, adapter=None):
    return LoadedModel(ModelFiles(ModelSpec(name or str(folder), adapter_path=adapter), Path(folder), trust)).weights


def test_other_weights_of_the_same_shape_never_hit(tiny, tmp_path):
    other = write_model(tmp_path, seed=1)
    assert (ask(tiny), ask(other)) == (0, 0)
    assert ask(other) > len(PROMPT)
    write_model(tmp_path, seed=2)
    assert ask(other) == 0


def test_the_same_weights_under_two_names_share_until_both_are_unloaded(tiny, tmp_path):
    twin = str(shutil.copytree(tiny, tmp_path / "twin"))
    assert ask(tiny) == 0 and ask(twin) > len(PROMPT)
    mn.unload(tiny)
    assert ask(twin) > len(PROMPT)
    mn.unload(twin)
    assert mn.status().cache_bytes == 0


def test_a_reply_goes_on_when_the_name_that_computed_its_prefix_is_unloaded(tiny, tmp_path):
    twin, engine = str(shutil.copytree(tiny, tmp_path / "twin")), ByHand()
    engine.ask(tiny, PROMPT, max_tokens=1)
    feed = engine.send(twin, PROMPT, max_tokens=12, regex="[a-z]{20}")
    engine.step(3)
    engine.scheduler.unload(tiny, "")
    engine.run()
    assert feed.finished and feed.cached_tokens > len(PROMPT)
    assert_matches_cold(reference(twin), feed.prompt_ids, feed.tokens)
    engine.scheduler.store.check()


def test_the_identity_is_plain_text_that_another_process_would_also_find(tiny, tmp_path, each_runner):
    assert astuple(identity(tiny)) == (fingerprint(ModelSpec(tiny)), "float32", each_runner.name)
    snapshot = shutil.copytree(tiny, tmp_path / ("a" * 40))
    assert identity(snapshot, name="owner/model").content == "a" * 40


def test_the_same_files_in_another_precision_are_other_weights(tmp_path, monkeypatch, on_mlx_lm):
    write_bfloat16_model(tmp_path)
    found = []
    for is_on in (True, False):
        monkeypatch.setattr(Tuning, "is_on", is_on)
        found.append(identity(tmp_path))
    assert found[0].content == found[1].content and found[0] != found[1]


def test_the_same_weights_with_other_code_are_other_weights(tiny, tmp_path):
    found = []
    for name, version in (("a", 1), ("b", 1), ("c", 2)):
        folder = shutil.copytree(tiny, tmp_path / name)
        (folder / "custom.py").write_text(f"from mlx_lm.models.llama import Model, ModelArgs\nVERSION = {version}")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"model_file": "custom.py"}))
        found.append(identity(folder, trust=True))
    assert found[0] == found[1] != found[2]


def test_weights_that_were_replaced_after_they_were_hashed_share_with_none(tiny, tmp_path):
    twin, engine = str(shutil.copytree(tiny, tmp_path / "twin")), ByHand()
    assert files_of(twin).content_id == files_of(tiny).content_id
    write_model(Path(twin), seed=1)
    assert [engine.ask(folder, PROMPT, max_tokens=1).cached_tokens for folder in (twin, tiny)] == [0, 0]
