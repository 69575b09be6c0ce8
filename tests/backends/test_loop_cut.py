"""With no limit, a reply that only repeats itself is ended, at one place whatever the back end."""

import random

import pytest
from support.by_hand import make_model_want, request_for
from support.mock_server import HANG, MockServer, chunk, says
from support.seeded_weights import token_ids
from support.tiny import LLAMA, write_model

import mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.console import wording
from mlx_notebook.engine.decoding import row
from mlx_notebook.protocol.loop_cut import LoopCut

pytestmark = pytest.mark.filterwarnings("ignore:At the prompt that begins")
LOOP = "Once-upon-a-time." + "The-cat-sat." * 700
# The first 29 characters are new, and the cut comes at the next multiple of 100 that is 8,000 past them.
CUT = LOOP[:8100]


def passed(text, size):
    cut = LoopCut(request_for("m", "q"))
    return "".join(cut.feed(text[at : at + size]) for at in range(0, len(text), size))


@pytest.mark.parametrize("size", [1, 7, 100, 9999])
def test_the_place_depends_only_on_the_text(size):
    noise = "".join(random.Random(0).choices("abcdefgh ", k=20_000))
    assert passed(LOOP + noise, size) == CUT and len(passed(noise[:4000] * 9, size)) == 12_000
    counting = "".join(f"{number}. Feed the cat\n" for number in range(2000))
    for text in (noise * 2, LOOP[:8000] + "!" + LOOP[:8000], counting):
        assert passed(text, size) == text


@pytest.fixture
def looping(tmp_path, monkeypatch):
    make_model_want(monkeypatch, [*token_ids(LOOP), 257])
    sizes = {
        "max_position_embeddings": 9000,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    mn.configure(model=write_model(tmp_path / "model", LLAMA | sizes))


@pytest.mark.slow
def test_the_engine_cuts_it_and_the_recording_verifies_but_an_uncut_one_stays_whole(looping, tmp_path, monkeypatch):
    mn.record(tmp_path / "replies.jsonl", "auto")
    with monkeypatch.context() as older_release:
        older_release.setattr(row.LoopCut, "feed", lambda self, text: text)
        assert mn.Session().send("Old").text == LOOP
    for mode in ("auto", "replay", "verify"):
        mn.record(tmp_path / "replies.jsonl", mode)
        reply = mn.Session().send("New")
        assert (reply.text, reply.finish_reason) == (CUT, "length") and mn.Session().send("Old").text == LOOP
        assert "only repeated itself" in wording.ending(feed_of(reply))


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_a_servers_reply_is_cut_at_the_same_place_unless_it_has_a_limit_or_a_constraint(field):
    pieces = [chunk(**{field: LOOP[at : at + 333]}) for at in range(0, len(LOOP), 333)]
    server = MockServer(lambda body: [*pieces, HANG], owner="vllm")
    try:
        session = mn.Session("m", base_url=server.url)
        reply = session.send("q")
        assert (reply.thinking + reply.text, reply.finish_reason) == (CUT, "length")
        server.answer = lambda body: says(LOOP)
        assert session.send("q", max_tokens=9000).text == session.send("q", regex=".*").text == LOOP
    finally:
        server.close()
