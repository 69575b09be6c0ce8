from dataclasses import astuple
from pathlib import Path

import pytest
from support.kernels import nbval, run_module, run_python, write_notebook
from support.mock_server import chunk, says, usage

import mlx_notebook as mn

FIXTURE = Path(__file__).parents[2] / "fixtures" / "recording-v2-server.jsonl"
LOGPROBS = {"content": [{"token": "A", "logprob": -0.123456789, "top_logprobs": [{"token": "B", "logprob": -3}]}]}
REPLAY = """
import sys
sys.modules["aiohttp"] = sys.modules["mlx"] = None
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


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replay", "verify"])
def test_a_committed_recording_replays_without_aiohttp_or_mlx(server, mode):
    replayed, refused = run_python(REPLAY.format(path=str(FIXTURE), mode=mode, url=server.url)).stdout.splitlines()
    assert replayed == "A R 7 None -0.123456789" and "mlx-notebook[remote]" in refused and not server.headers


@pytest.mark.slow
def test_a_notebook_passes_verify_once_its_server_has_gone_and_its_replies_count_as_unchecked(server, tmp_path):
    cells = f"%%chat -m m --base-url {server.url}\nHi", "%%chat --each n=[1, 2]\n{{ n }}"
    path = write_notebook(tmp_path / "n.ipynb", "%load_ext mlx_notebook\n%chat record replies.jsonl", *cells)
    assert "3 generated" in run_module("mlx_notebook", "refresh", path).stdout
    assert path.read_text().count("m · on a server") >= 2
    server.kill()
    result = nbval(path, "--chat-mode", "verify")
    assert result.returncode == 0 and "0 verified, 3 unchecked (a server's" in result.stdout


def test_two_servers_and_the_local_engine_never_share_an_entry(server, other, engine, tmp_path):
    path = tmp_path / "replies.jsonl"
    server.answer = lambda body: says("first")
    for mode in ("auto", "replay"):
        mn.record(path, mode)
        texts = [mn.Session().send("Hi", base_url=url).text for url in (server.url, other.url, "local")]
        assert texts == ["first", "other", "Hi"]
    # With two to choose from, a replay does not guess which one a new address stands for.
    assert isinstance(mn.Session().send("Hi", base_url=f"{other.url}/moved").error, mn.RecordingError)


def test_a_replay_takes_a_new_address_but_not_another_recorded_server(server, other, tmp_path):
    mn.record(path := tmp_path / "replies.jsonl", "auto")
    assert mn.Session().send("Hi").text and mn.Session().send("Ho", base_url=other.url).text
    mn.record(path, "replay")
    assert mn.Session().send("Hi", base_url=f"{other.url}/moved").text == "Hi"
    assert isinstance(mn.Session().send("Hi", base_url=other.url).error, mn.RecordingError)


def test_two_folders_on_a_server_never_share_an_entry(server, tmp_path):
    server.answer = lambda body: says(body["model"][1])
    for run in "AB":
        mn.record(None)
        mn.record(tmp_path / "replies.jsonl", "auto")
        assert mn.Session(f"/{run}/final").send("Hi").text == run


def test_a_reply_that_failed_its_constraint_is_not_recorded(server, tmp_path):
    mn.record(path := tmp_path / "replies.jsonl", "auto")
    assert mn.Session().send("Hi", schema={"type": "integer"}).error and not path.exists()
