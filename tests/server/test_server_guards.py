"""Whom the endpoint answers, what it lets them reach, and how it bears a crowd."""

import http.client
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from support.kernels import child_environment
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.server import gateway

HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


def start(server, body=HELLO, headers=None, method="POST", path="/v1/chat/completions"):
    connection = http.client.HTTPConnection(urlsplit(server.base_url).netloc, timeout=60)
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection.request(method, path, data, {"Authorization": f"Bearer {server.api_key}"} | (headers or {}))
    return connection


def answer(connection):
    try:
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"headers": {"Authorization": ""}}, 401),
        ({"headers": {"Authorization": "Bearer wröng"}}, 401),
        ({"headers": {"Authorization": ""}, "method": "GET", "path": "/v1/models"}, 401),
        ({"headers": {"Host": "notebook.test"}}, 403),
        ({"headers": {"Origin": "http://localhost:1"}}, 403),
        ({"headers": {"Origin": "null"}, "method": "OPTIONS"}, 403),
        ({"headers": {"Content-Length": "32000001"}, "body": b""}, 413),
        ({"body": b"{"}, 400),
        ({"body": b"[" * 100_000}, 400),
        ({"body": {}}, 400),
        ({"method": "GET"}, 405),
        ({"path": "/v1/embeddings"}, 404),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_refusal_has_openais_shape_and_never_the_key(engine, server, caplog, change, status):
    given, body = answer(start(server, **change))
    assert (given, body["error"].keys(), engine.calls) == (status, {"message", "type", "param", "code"}, [])
    assert server.api_key not in f"{body} {server!r}" and not caplog.records


def test_it_listens_on_loopback_and_starts_only_once(server):
    port = urlsplit(server.base_url).port
    assert [each.getsockname() for each in server._sockets] == [("127.0.0.1", port)]
    assert mn.serve() is mn.serve(port) is server
    server.close()
    again = mn.serve(port)
    again.close()
    assert again.api_key != server.api_key and repr(again) == "<Server, closed>"


def test_a_request_cannot_open_a_folder_or_start_a_download(server, tiny, tmp_path, monkeypatch):
    fetched = []
    snapshot_download = huggingface_hub.snapshot_download

    def only_from_the_cache(name, **options):
        return snapshot_download(name, **options) if options.get("local_files_only") else fetched.append(name)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", only_from_the_cache)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("half", "shadowed"):
        (snapshot := tmp_path / f"models--owner--{name}" / "snapshots" / ("0" * 40)).mkdir(parents=True)
        (snapshot / "config.json").write_text("{}")
        (snapshot / "model.safetensors").write_text("cut short")
        (snapshot.parents[1] / "refs").mkdir()
        (snapshot.parents[1] / "refs" / "main").write_text("0" * 40)
    (tmp_path / "owner").mkdir()
    (tmp_path / "owner" / "shadowed").symlink_to(tiny)

    def status(model):
        return answer(start(server, HELLO | {"model": model, "max_tokens": 1}))[0]

    assert [status(name) for name in (tiny, "owner/shadowed", "owner/absent", "../x", "owner/half")] == [404] * 4 + [
        400
    ]
    mn.sessions["mine"] = mn.Session(tiny)
    assert (status(tiny), fetched) == (200, [])
    listed = answer(start(server, b"", method="GET", path="/v1/models"))[1]["data"]
    assert [model["id"] for model in listed] == ["m", tiny, "owner/half"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("ending", ["hanging up", "closing", "unloading"])
def test_a_request_is_cancelled_by(engine, server, caplog, streams, ending):
    engine.manual = True
    connection = start(server, HELLO | {"stream": streams, "n": 2})
    eventually(lambda: len(engine.calls) == 2)
    {"hanging up": connection.close, "closing": server.close, "unloading": mn.unload}[ending]()
    eventually(lambda: all(call.cancelled for call in engine.calls))
    assert ending != "unloading" or answer(connection)[0] == 410
    connection.close()
    server.close()
    assert not caplog.records and not [each for each in threading.enumerate() if each.name == "mlx_notebook server"]


def test_each_of_200_clients_gets_its_reply_or_a_429(engine, server, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_OPEN_REPLIES", 150)
    engine.manual = True
    connections = [start(server, HELLO | {"messages": [{"role": "user", "content": f"{n}"}]}) for n in range(200)]
    with ThreadPoolExecutor(200) as pool:
        answers = [pool.submit(answer, each) for each in connections]
        eventually(lambda: (len(engine.calls), sum(each.done() for each in answers)) == (150, 50))
        for call in engine.calls:
            call.echo(0)
    for number, (status, body) in enumerate(each.result() for each in answers):
        assert status == 429 or body["choices"][0]["message"]["content"] == f"{number}"
    engine.manual = False
    assert answer(start(server))[0] == 200


def test_a_cell_goes_ahead_of_200_clients(server, tiny):
    mn.configure(model=tiny)
    endless = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 3000}}}
    connections = [start(server, HELLO | {"model": tiny, "response_format": endless}) for _ in range(200)]
    eventually(lambda: mn.status().running + mn.status().waiting == 200 and mn.status().running)
    reply = mn.Session().send("Hi", max_tokens=2)
    eventually(lambda: reply.done)
    assert reply.finish_reason and mn.status().running + mn.status().waiting >= 200
    for connection in connections:
        connection.close()
    eventually(lambda: mn.status().running + mn.status().waiting == 0)


@pytest.mark.slow
def test_the_command_serves_a_folder_with_the_key_from_the_environment(tiny):
    command = [sys.executable, "-m", "mlx_notebook", "serve", "-m", tiny]
    with subprocess.Popen(
        command, env=child_environment(MLX_NOTEBOOK_API_KEY="s3cret"), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url, about_key = process.stdout.readline().split()[-1], process.stdout.readline()
            remote = type("Remote", (), {"base_url": url, "api_key": "s3cret"})
            status, body = answer(start(remote, b"", method="GET", path="/v1/models"))
        finally:
            process.send_signal(signal.SIGTERM)
    assert (status, body["data"][0]["id"], process.returncode) == (200, tiny, 130) and "s3cret" not in about_key
