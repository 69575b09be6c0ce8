"""Every family computes what transformers does. `tests/fixtures/families/write_references.py` wrote the values."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.by_hand import ByHand, ids, request_for
from support.fused import on_linux_cpus
from support.seeded_weights import PROMPT, REPLY, token_ids, write_seeded_weights
from support.tiny import write_tokenizer

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.engine.runners.fused.families import FAMILIES
from mlx_notebook.protocol.request import Expected

LINES = (Path(__file__).parents[2] / "fixtures" / "families" / "references.jsonl").read_text().splitlines()
CASES = {case["case"]: case for case in map(json.loads, LINES)}
FUSED = [name for name in CASES if CASES[name]["new"]["model_type"] in FAMILIES and name != "granitemoehybrid"]
LEAVING = "phi3 leaving its original context"


def write_case(folder, name, style="new"):
    write_seeded_weights(folder, CASES[name]["shapes"])
    (folder / "config.json").write_text(json.dumps(CASES[name][style]))
    write_tokenizer(folder)
    return str(folder)


def send(engine, folder, prompt=PROMPT, reply=REPLY, **fields):
    """A plain completion that is held to `reply`, whose log probabilities are still the model's own."""
    request, feed = request_for(folder, prompt, regex=f"{reply}.", max_tokens=len(reply)), Feed()
    engine.submit(replace(request, options=replace(request.options, task="continue"), **fields), feed.push)
    return feed


def assert_is_right(feed, name):
    assert feed.finished, feed.ending
    assert [*feed.prompt_ids, *ids(feed)] == token_ids(PROMPT + REPLY)
    np.testing.assert_allclose([token.logprob for token in feed.tokens], CASES[name]["expected"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("style", ["old", "new"])
@pytest.mark.parametrize("name", CASES)
def test_a_family_alone_and_in_a_batch(tmp_path, name, style, on_mlx_lm, monkeypatch):
    for module in ("merging", "row_cache"):
        monkeypatch.setattr(f"mlx_notebook.engine.runners.mlx_lm.{module}.MIN_SHARED_PREFIX", 16)
    engine, folder = ByHand(), write_case(tmp_path, name, style)
    feed = send(engine, folder)
    if style == "new":
        send(engine, folder, PROMPT[:25] + "-but-shorter")
    engine.run()
    assert_is_right(feed, name)


@on_linux_cpus
@pytest.mark.parametrize("style", ["old", "new"])
@pytest.mark.parametrize("name", FUSED)
def test_a_family_on_the_fused_runner(tmp_path, name, style):
    engine = ByHand()
    feed = send(engine, write_case(tmp_path, name, style))
    engine.run()
    assert_is_right(feed, name)
    assert engine.scheduler.status().models[0].runner == "fused"


def test_longrope_never_reuses_keys_that_were_made_at_the_other_frequencies(tmp_path, each_runner):
    engine, folder = ByHand(), write_case(tmp_path, LEAVING)
    feeds = [send(engine, folder, PROMPT * 2), send(engine, folder), send(engine, folder, PROMPT[:20])]
    engine.run()
    feeds += [send(engine, folder, draft=tuple(token_ids(REPLY)))]
    engine.run()
    assert_is_right(feeds[1], LEAVING)
    assert_is_right(feeds[3], LEAVING)


def test_a_reply_that_leaves_longropes_original_context_verifies(tmp_path, each_runner):
    engine, recorded = ByHand(), Expected(tuple(token_ids(PROMPT)), tuple(token_ids(REPLY)), tolerance=0.0)
    feed = send(engine, write_case(tmp_path, LEAVING), expected=recorded)
    engine.run()
    assert_is_right(feed, LEAVING)
