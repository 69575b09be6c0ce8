import json
from dataclasses import astuple
from pathlib import Path

import pytest
from support.kernels import run_python
from support.mock_server import MockServer, chunk, says, usage

import mlx_notebook as mn
from mlx_notebook.backends.recording import environment

FIXTURE = Path(__file__).parents[2] / "fixtures" / "recording-v2-server.jsonl"
LOGPROBS = {"content": [{"token": "A", "logprob": -0.123456789, "top_logprobs": [{"token": "B", "logprob": -3}]}]}
REPLAY = """
import sys
sys.modules["openai"] = sys.modules["mlx"] = None
import mlx_notebook as mn
mn.record({path!r}, {mode!r})
reply = mn.Session("m", base_url={url!r}).send("Hi")
print(reply.text, reply.thinking, reply.usage.prompt_tokens, reply.usage.cached_tokens, reply.tokens[0].logprob)
mn.record(None)
try:
    mn.Session("m", base_url={url!r}).send("Hi")
except mn.ChatError as error:
    print(error)
"""


def facts(reply):
    return reply.text, reply.thinking, reply.finish_reason, astuple(reply.usage), reply.tokens, reply.prompt_ids


@pytest.mark.parametrize("items", [says("A"), says(), [chunk("length", LOGPROBS, content="A", reasoning="R"), usage()]])
def test_a_replay_gives_all_that_the_server_did_and_asks_it_nothing(server, tmp_path, items):
    server.answer, path = lambda body: items, tmp_path / "replies.jsonl"
    mn.record(path, "auto")
    live = facts(mn.Session().send("Hi"))
    server.headers.clear()
    for mode in ("auto", "replay", "verify"):
        mn.record(path, mode)
        assert facts(mn.Session().send("Hi")) == live
    assert not server.headers and "127.0.0.1" not in path.read_text()


@pytest.mark.parametrize("mode", ["replay", "verify"])
def test_a_committed_recording_replays_without_openai_or_mlx(server, mode):
    replayed, refused = run_python(REPLAY.format(path=str(FIXTURE), mode=mode, url=server.url)).stdout.splitlines()
    assert replayed == "A R 7 None -0.123456789" and "mlx-notebook[remote]" in refused and not server.headers


def test_verify_counts_a_servers_reply_as_unchecked(server, tmp_path, monkeypatch):
    monkeypatch.setenv(environment.JOURNAL, str(journal := tmp_path / "journal"))
    journal.touch()
    mn.record(FIXTURE, "verify")
    assert mn.Session().send("Hi").text == "A"
    assert [json.loads(line)["event"] for line in journal.read_text().splitlines()] == ["opened", "unchecked"]


def test_two_servers_and_the_local_engine_never_share_an_entry(server, engine, tmp_path):
    other, path = MockServer(lambda body: says("other")), tmp_path / "replies.jsonl"
    server.answer = lambda body: says("first")
    for mode in ("auto", "replay"):
        mn.record(path, mode)
        texts = [mn.Session().send("Hi", base_url=url).text for url in (server.url, other.url, "local")]
        assert texts == ["first", "other", "Hi"]
    # With two to choose from, a replay does not guess which one a new address stands for.
    assert isinstance(mn.Session().send("Hi", base_url=f"{other.url}/moved").error, mn.RecordingError)
    other.close()


def test_a_reply_that_failed_its_constraint_is_not_recorded(server, tmp_path):
    mn.record(path := tmp_path / "replies.jsonl", "auto")
    assert mn.Session().send("Hi", schema={"type": "integer"}).error and not path.exists()
