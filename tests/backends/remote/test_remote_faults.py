"""Servers that are busy, die or turn the key down."""

import json
import logging
import os
import signal
import ssl
from contextlib import closing

import pytest
import trustme
from aiohttp import web
from support.mock_server import CUT, HANG, MockServer, busy, chunk, echo, error, says
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.backends.remote import connection, liveness
from mlx_notebook.backends.remote.api_key import KEY_VARIABLE

KEY = "sk-very-secret"
pytestmark = pytest.mark.filterwarnings("ignore:.*got no reply")


def sweep(session, rows):
    return session.sweep("{{ n }}", {"n": range(rows)}).to_pandas()


def test_a_sweep_keeps_max_batch_rows_in_flight_and_a_chat_does_not_wait_for_them(server):
    mn.configure(max_batch=5)
    server.answer = lambda body: says("chat") if body["messages"][0]["content"] == "Hi" else [HANG]
    runs = [mn.Session().sweep("{{ n }}", {"n": range(20)}) for _ in range(4)]
    eventually(lambda: server.open == 5)
    assert mn.Session().send("Hi").text == "chat" and len(server.bodies) == 6
    for each in runs:
        each.cancel()
    eventually(lambda: server.open == 0)


@pytest.mark.parametrize("status", [429, 503])
def test_rows_wait_for_a_busy_server_for_as_long_as_it_answers_any(server, status, monkeypatch):
    monkeypatch.setattr(connection, "BUSY_SECONDS", 1)
    steady = [*[chunk(content=""), 0.05] * 30, *says("long")]
    server.answer = lambda body: busy(status) if server.open else steady if len(server.bodies) == 1 else echo(body)
    mn.configure(max_batch=3)
    long = mn.Session().send("Hi")
    eventually(lambda: server.open)
    assert list(sweep(mn.Session(), 5).reply) == list("01234") and long.done and len(server.bodies) > 6


def test_a_server_may_say_that_it_is_busy_within_a_stream(server):
    server.answer = lambda body: echo(body) if len(server.bodies) > 1 else [{"error": {"code": 503, "message": "full"}}]
    assert mn.Session().send("Hi").text == "Hi"


@pytest.mark.parametrize("fault", ["a long wait", "a proxy with no server"])
def test_a_fault_of_the_whole_server_ends_the_sweep_cleanly(server, fault):
    def answer(body):
        if len(server.bodies) != 10:
            return [0.01, *echo(body)]
        server.list_models = lambda path: error(502)
        return error(429, **{"retry-after": "300"}) if fault == "a long wait" else error(502)

    server.answer = answer
    with pytest.warns(Warning, match="of 500 rows could not be run, and are left out of the figures"):
        (cause,) = set(sweep(mn.Session(), 500).error.dropna())
    assert ("two minutes" if fault == "a long wait" else "does not answer (502)") in cause and len(server.bodies) < 150


def test_a_passing_fault_or_a_missing_v1_does_not_make_a_known_server_unknown(server):
    server.owner, listing = "vllm", server.list_models
    server.list_models = lambda path: error(500)
    assert "500" in str(mn.Session().send("Hi").error)
    server.list_models = lambda path: listing(path) if path == "/v1/models" else error(404)
    assert "lacks its /v1" in str(mn.Session(base_url=server.url.removesuffix("/v1")).send("Hi").error)
    assert mn.Session().send("Hi").text and [body["top_k"] for body in server.bodies] == [-1]


def test_rows_that_were_never_sent_have_no_counts(server):
    server.answer = lambda body: [HANG]
    runs = mn.Session().sweep("{{ n }}", {"n": range(100)})
    runs.cancel()
    assert {reply.usage.prompt_tokens for reply in runs} == {None}


def test_a_server_that_stays_busy_fails_the_whole_sweep_with_one_cause(server, monkeypatch):
    monkeypatch.setattr(connection, "BUSY_SECONDS", 0.1)
    server.answer = lambda body: busy()
    (cause,) = set(sweep(mn.Session(), 500).error)
    assert "has been busy" in cause and len({body["messages"][0]["content"] for body in server.bodies}) <= 32


def test_when_the_server_dies_finished_rows_stay_and_a_new_run_asks_only_for_the_rest(server):
    def answer(body):
        if len(server.bodies) == 100:
            server.kill()
        return [chunk(content=""), 0.02, *echo(body)]

    server.answer, session = answer, mn.Session()
    first = sweep(session, 1000)
    (cause,), finished = set(first.error.dropna()), set(first.reply[first.error.isna()])
    assert "does not answer (the connection was refused)" in cause and 32 <= len(finished) < 100
    assert sweep(session, 1000).error.equals(first.error)
    server.answer, server.bodies = echo, []
    server.start()
    assert list(sweep(session, 1000).reply) == list(map(str, range(1000)))
    asked = [body["messages"][0]["content"] for body in server.bodies]
    assert len(asked) == 1000 - len(finished) and finished.isdisjoint(asked)


def test_a_server_that_falls_silent_is_given_up_but_a_slow_one_is_not(server, monkeypatch):
    monkeypatch.setattr(liveness, "QUIET_SECONDS", 0.05)
    server.answer = lambda body: [0.3, *says("slow")]
    assert mn.Session().send("Hi").text == "slow"
    monkeypatch.setattr(liveness, "PROBE_SECONDS", 0.1)
    server.answer = lambda body: [chunk(content="a"), HANG]
    reply = mn.Session().send("Hi")
    server.is_frozen = bool(next(reply.stream()))
    assert "does not answer (it timed out)" in str(reply.error)


@pytest.mark.parametrize("fault", [[chunk(content="a"), CUT], 400, 500])
def test_one_rows_fault_spares_the_others_and_is_not_tried_again(server, fault):
    def answer(body):
        if body["messages"][0]["content"] != "0":
            return echo(body)
        return error(fault, "too long") if isinstance(fault, int) else fault

    server.answer = answer
    (problem,) = sweep(mn.Session(), 100).error.dropna()
    assert len(server.bodies) == 100 and ("too long" if isinstance(fault, int) else "cut the") in problem


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("fault", "rate"), [([chunk(content="a"), CUT], 1), (500, 1), (404, 1), (400, 0.75)])
def test_only_a_refusal_of_the_prompt_itself_lowers_the_pass_rate(server, fault, rate):
    def answer(body):
        if body["messages"][0]["content"] != "0":
            return echo(body)
        return error(fault) if isinstance(fault, int) else fault

    server.answer = answer
    assert mn.Session().sweep("{{ n }}", {"n": range(4)}, expect=lambda reply, row: True).pass_rate == rate


@pytest.mark.parametrize("key", [KEY, None])
def test_only_our_own_key_is_sent_and_nothing_that_is_meant_for_openai(server, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "theirs")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: theirs\nX-Other: theirs")
    monkeypatch.setenv(KEY_VARIABLE, f" {key}\n" if key else "")
    assert mn.Session().send("Hi").text and "theirs" not in str(server.headers)
    assert {headers.get("Authorization") for headers in server.headers} == {key and f"Bearer {key}"}


@pytest.mark.parametrize(
    "answer",
    [
        lambda: error(401, f"Bad key {KEY[:9]}***"),
        lambda: error(400, f"{'x' * 290}{KEY}"),
        lambda: web.Response(status=500, text=f"Bearer {KEY}"),
        lambda: [{"error": {"message": KEY}}],
    ],
)
def test_the_key_is_in_no_error_file_or_log_even_if_the_server_quotes_it(server, monkeypatch, answer, caplog, tmp_path):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    caplog.set_level(logging.DEBUG)
    mn.record(tmp_path / "replies.jsonl", "auto")
    session = mn.Session()
    assert session.send("Hi").text
    server.answer = lambda body: answer()
    runs = session.sweep("{{ n }}", {"n": [1]})
    runs.save(tmp_path / "sweep.json")
    session.save(tmp_path / "session.json")
    texts = [runs.to_pandas().error[0], caplog.text, *(path.read_text() for path in tmp_path.iterdir())]
    assert len(texts) == 5 and all(texts) and not [text for text in texts if KEY[:7] in text]


def test_a_wrong_key_ends_a_sweep_at_once_and_a_new_one_is_picked_up(server, monkeypatch):
    server.answer = lambda body: echo(body) if server.headers[-1].get("Authorization") else error(401)
    (cause,) = set(sweep(mn.Session(), 500).error)
    assert f"needs a key (401). Put the right one in {KEY_VARIABLE}" in cause and len(server.bodies) <= 32
    monkeypatch.setenv(KEY_VARIABLE, "a\nb")
    assert "line break" in str(mn.Session().send("Hi").error)
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert sweep(mn.Session(), 3).error.isna().all()


def test_neither_a_redirect_nor_a_proxy_takes_a_prompt_for_this_machine_elsewhere(server, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    server.answer = lambda body: error(307, Location=f"{other.url}/chat/completions")
    assert "307" in str(mn.Session().send("Hi").error) and not other.headers


def test_keep_alives_and_a_last_event_with_no_blank_line_are_read(server):
    first, last = (json.dumps(item) for item in says("Hi")[:2])
    stream = f"data:\n\n: ping\n\ndata: {first}\r\n\r\ndata: {last}"
    server.answer = lambda body: web.Response(text=stream, content_type="text/event-stream")
    assert mn.Session().send("Hi").text == "Hi"


def test_another_machine_is_reached_through_the_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    assert mn.Session(base_url="http://server.invalid/v1").send("Hi").text == "Hi"
    assert server.headers[-1]["host"] == "server.invalid"


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_certificate_is_checked(server, monkeypatch, tmp_path, is_trusted):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    if not is_trusted:
        monkeypatch.delenv("SSL_CERT_FILE")
    with closing(MockServer(tls=tls)) as secure:
        error = mn.Session(base_url=secure.url).send("Hi").error
    assert (not error) if is_trusted else ("certificate" in str(error) and not secure.headers)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_asks_the_server_by_itself_and_the_parent_goes_on(server):
    assert mn.Session().send("before").text
    if not (pid := os.fork()):
        try:
            signal.alarm(30)
            os._exit(mn.Session().send("child").text != "child")
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0 and mn.Session().send("after").text == "after"
