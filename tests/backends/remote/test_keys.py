"""A key goes only to the server that it was given for."""

import json

import pytest
from support.mock_server import echo, error

import mlx_notebook as mn
from mlx_notebook.backends.remote import api_key
from mlx_notebook.backends.remote.api_key import KEY_VARIABLE, is_loopback


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "this-machines")
    monkeypatch.setenv("PAID", "the-paid-key")


@pytest.fixture
def elsewhere(monkeypatch):
    """The mocks stay on loopback, but count as other machines."""
    monkeypatch.setattr(api_key, "is_loopback", lambda url: False)


def keys_seen(server):
    seen, server.headers = {headers.get("Authorization", "").removeprefix("Bearer ") for headers in server.headers}, []
    return seen


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:80", "127.0.0.1:8000", "127.9.9.9", "[::1]:1"])
def test_what_counts_as_this_machine(host):
    assert is_loopback(f"http://{host}/v1")
    assert not is_loopback(f"http://{host.partition(':')[0].strip('[') or 'x'}.example.com/v1")


def test_the_machines_own_key_goes_to_no_other_and_a_401_says_so(server, elsewhere):
    server.answer = lambda body: error(401)
    assert "goes only to this machine" in (problem := str(mn.Session().send("Hi").error))
    assert "--api-key-env NAME" in problem and keys_seen(server) == {""}


def test_a_named_key_holds_for_its_server_and_is_dropped_at_another(server, other, elsewhere):
    session = mn.Session()
    assert session.send("a", base_url=server.url, api_key_env="PAID").text and session.send("b").text
    assert session.send("c", base_url=f"{server.url}/").text and keys_seen(server) == {"the-paid-key"}
    assert session.send("d", base_url=other.url).text and keys_seen(other) == {""}
    assert mn.Session().send("e").text and keys_seen(server) == {""}


@pytest.mark.parametrize("is_sticky", [False, True])
def test_a_key_stays_with_the_default_address_that_it_was_given_under(server, other, is_sticky):
    session = mn.Session() if is_sticky else mn.Session(api_key_env="PAID")
    assert session.send("a", **{"api_key_env": "PAID"} if is_sticky else {}).text
    mn.configure(base_url=other.url)
    assert session.send("b").text == "b" and keys_seen(server) == {"the-paid-key"} and not other.headers


def test_a_default_key_is_for_the_default_address_alone(server, other, elsewhere):
    mn.configure(api_key_env="PAID")
    assert mn.Session().send("a").text and keys_seen(server) == {"the-paid-key"}
    assert mn.Session().sweep("{{ u }}", {"u": [other.url]}, base_url="{{ u }}")[0].text and keys_seen(other) == {""}
    mn.configure(base_url=other.url)
    assert mn.Session().send("a").text and keys_seen(other) == {""}


def test_a_key_is_never_read_from_a_file_or_written_to_one(server, tmp_path):
    session = mn.Session(api_key_env="PAID")
    session.sweep("{{ n }}", {"n": [1]}, api_key_env="PAID").save(tmp_path / "sweep.json")
    session.save(path := tmp_path / "session.json")
    assert not [each for each in tmp_path.iterdir() if "paid" in each.read_text().lower()]
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"settings": {"model": "m", "api_key_env": "PAID"}}))
    with pytest.raises(mn.ChatError, match="damaged"):
        mn.Session.load(path)


def test_mistakes_are_named_and_the_key_is_not_quoted(server):
    server.answer = lambda body: error(400, "the-paid-key is odd") if body["messages"][0]["content"] else echo(body)
    assert "[PAID] is odd" in str(mn.Session(api_key_env="PAID").send("a").error)
    assert "not set" in (problem := str(mn.Session(api_key_env="hf_key").send("a").error)) and "hf_key" not in problem
    with pytest.raises(mn.ChatError, match=r"^((?!sk-).)* and not a key\.$"):
        mn.Session(api_key_env="sk-123456")
    with pytest.raises(mn.ChatError, match="Give base_url with it"):
        mn.Session().send("a", base_url="local", api_key_env="PAID")
