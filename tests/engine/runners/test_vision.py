"""Images in the engine, on tiny random models. `tests/fixtures/families/write_vision_references.py` wrote the values."""

import functools
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import seeing
from support.by_hand import ByHand, files_of, prepared
from support.seeing import PARTS, PICTURES, REPLY, SPECIAL, write_seeing_model

import mlx_notebook as mn
from mlx_notebook.chat.messages import make_message
from mlx_notebook.chat.values.pictures import read_picture
from mlx_notebook.engine.runners.images import ImageReader
from mlx_notebook.engine.text.sight import FAMILIES
from mlx_notebook.protocol.messages import Message, Text

pytestmark = pytest.mark.slow  # mlx-vlm takes seconds to import.
LINES = (Path(__file__).parents[2] / "fixtures" / "families" / "vision.jsonl").read_text().splitlines()
REFERENCES = {case["case"]: case for case in map(json.loads, LINES)}
ONE, _, OTHER = PICTURES
HELD = {"regex": f"{REPLY}.", "max_tokens": len(REPLY)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def folder_of(family):
        reference = REFERENCES[family]
        write_seeing_model(folder := tmp_path_factory.mktemp(family), family, reference["config"], reference["shapes"])
        return str(folder)

    return folder_of


@pytest.fixture
def encoded(monkeypatch):
    """A list that gains the digest of each image that the vision encoder reads."""
    digests, encode = [], ImageReader._encode
    monkeypatch.setattr(ImageReader, "_encode", lambda self, at: digests.append(at.image.digest) or encode(self, at))
    return digests


def user(*parts):
    return Message("user", tuple(Text(part) if isinstance(part, str) else read_picture(part) for part in parts))


def logprobs(feed):
    assert feed.finished, feed.ending
    return [token.logprob for token in feed.tokens]


def test_every_family_has_a_reference():
    assert FAMILIES.keys() <= REFERENCES.keys()


@pytest.mark.parametrize("case", seeing.CASES)
def test_a_family_computes_what_transformers_does_beside_other_rows(model, case, each_runner, passes, monkeypatch):
    monkeypatch.setattr("mlx_notebook.engine.runners.fused.network.PASS_TOKENS", 25)
    (family, arguments), engine = seeing.CASES[case], ByHand()
    questions = [user(*PARTS), user("No image." * 12), user(PARTS[0], OTHER, *PARTS[2:])]
    # Every reply begins in the same step, so that they decode together.
    feed, _, other = (engine.send(model(family), [each], template_arg=arguments, **HELD) for each in questions)
    engine.run()
    assert list(feed.prompt_ids) == REFERENCES[case]["prompt"], feed.ending
    np.testing.assert_allclose(logprobs(feed), REFERENCES[case]["expected"], atol=1e-3, rtol=0)
    assert other.prompt_ids == feed.prompt_ids and not np.allclose(logprobs(other), logprobs(feed), atol=3e-3, rtol=0)
    assert max(rows for rows, _ in passes) > 1 and engine.scheduler.status().models[0].runner == each_runner.name


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"])
def test_a_follow_up_reuses_the_image_and_gets_the_reply_of_a_cold_engine(model, family, each_runner, encoded):
    engine, folder = ByHand(), model(family)
    first = engine.ask(folder, [user(*PARTS)], **HELD)
    messages = [user(*PARTS), make_message("assistant", REPLY), user("Why?")]
    follow_up, scored = engine.ask(folder, messages, **HELD), engine.ask(folder, messages, among=[REPLY, "no"])
    assert follow_up.cached_tokens >= len(first.prompt_ids) and len(encoded) == 2
    cold = ByHand().ask(folder, messages, regex=REPLY)
    np.testing.assert_allclose(logprobs(follow_up), logprobs(cold)[: len(REPLY)], atol=1e-3)
    np.testing.assert_allclose(scored.ending.scores[0], sum(logprobs(cold)), atol=1e-3)


def test_another_image_reuses_only_the_text_before_it(model):
    engine, folder = ByHand(), model("idefics3")
    first, other = (engine.ask(folder, [user("Look at this: ", each, "What?")], max_tokens=1) for each in (ONE, OTHER))
    assert other.cached_tokens == list(first.prompt_ids).index(files_of(folder).sight.token_id)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_disk_cache_tells_images_apart_and_may_end_within_one(model, family, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_NOTEBOOK_DISK_CACHE", str(tmp_path))
    feeds = []
    for image in (ONE, ONE, OTHER):
        engine = ByHand()
        feeds.append(engine.ask(model(family), [user("word " * 72, image, "What?")], **HELD))
        engine.scheduler.disk.close()
    assert [feed.cached_tokens for feed in feeds] == [0, 384, 320]
    np.testing.assert_allclose(logprobs(feeds[1]), logprobs(feeds[0]), atol=1e-3)


def test_drop_oldest_counts_images_and_so_drops_in_large_steps(model):
    options = {"overflow": "drop-oldest", "max_tokens": 1, "template_arg": {"do_image_splitting": True}}
    turn, folder = [user(ONE), make_message("assistant", "A")], model("idefics3")
    dropped = [prepared(folder, [*turn * count, user("Q")], **options).dropped_messages for count in range(22, 30)]
    assert min(dropped) > 0 and len(set(dropped)) <= 3


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_text_that_spells_an_images_tokens_is_no_image(model, family):
    spelt, folder = "".join(SPECIAL), model(family)
    (placed,) = (request := prepared(folder, [user(spelt, ONE, spelt)])).images
    assert len(placed.positions) == request.prompt.count(files_of(folder).sight.token_id) > 0


def test_an_image_that_the_processor_refuses_is_a_clear_error(model):
    with pytest.raises(mn.ChatError, match="cannot read an image of 1000 by 2 pixels.*aspect ratio"):
        prepared(model("qwen3_vl"), [user(ONE.resize((1000, 2)))])


def test_a_model_that_cannot_see_says_so(tiny):
    with pytest.raises(mn.ChatError, match="cannot see images.*SmolVLM"):
        _ = mn.Session(tiny).send("What?", images=[ONE]).text


def test_without_mlx_vlm_text_still_works_and_the_error_for_an_image_names_the_extra(
    model, tiny, monkeypatch, tmp_path
):
    folder, find_spec = str(shutil.copytree(model("gemma3"), tmp_path / "model")), importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda *given: None if given[0] == "mlx_vlm" else find_spec(*given)
    )
    assert mn.Session(folder).send("What?", regex="a").text == "a"
    for each in (folder, tiny):
        assert "[vision]" in str(mn.Session(each).send("What?", images=[ONE]).error)
