import json
import os

import pytest
from support.needs import REPOSITORY

import mlx_notebook as mn

V1 = REPOSITORY / "tests/fixtures/session-v1.json"
SWEEP = REPOSITORY / "tests/fixtures/sweep-v1.json"
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "héllo\u2028\r\nthere"},
    {"role": "assistant", "content": "A"},
]
LINES = [json.dumps(message, ensure_ascii=False) for message in MESSAGES]


def test_format_1_opens_whole_and_saves_the_same_in_format_2(engine, tmp_path):
    session = mn.Session.load(V1)
    session.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == V1.read_text().replace('"version": 1', '"version": 2')
    session.send("More")
    request = engine.calls[0].request
    assert (request.model.name, request.model.revision, request.turn) == ("owner/model", "main", 2)
    assert request.messages[3].reasoning.text == "German."
    session.undo(2)
    assert [message["content"] for message in session.messages] == ["Be brief.", "A note."]


def test_a_saved_session_names_the_default_model_that_it_used(engine, tmp_path):
    session = mn.Session()
    session.send("why|||because")
    session.save(tmp_path / "new" / "s.json")
    engine.default_model = "another"
    loaded = mn.Session.load(tmp_path / "new" / "s.json")
    assert loaded.messages == session.messages
    assert loaded.send("q").model == "scripted"


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(MESSAGES).encode(),
        json.dumps({"messages": MESSAGES}, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        "\n".join(LINES).encode(),
        ("\r\n" + " \r\n\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"),
        "\r".join(LINES).encode("utf-16"),
    ],
)
def test_plain_lists_load_however_they_were_saved(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    session = mn.Session.load(tmp_path / "f")
    assert session.messages == MESSAGES
    session.undo()
    assert session.messages == MESSAGES[:1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LINES[0]}\n\n{LINES[1][:-6]}\n{LINES[2]}", "line 3: not valid JSON"),
        (f"{LINES[0]}\n{LINES[1][:-1]}\n{LINES[2]}", "line 2: not valid JSON"),
        (f'[\n{LINES[0]},\n{{"role": "bot", "content": ""}}\n]', "line 3: A message's role"),
        (f'{LINES[0]}\n{{"role": "user"}}', 'line 2: A message must have a "role" and a "content"'),
        (f"{LINES[1]}\n{LINES[0]}", "line 2: a session has one system message"),
        ('[\n\t"hello"]', "line 2: A message must have"),
        (V1.read_text().replace('"version": 1', '"version": 3'), "Upgrade mlx_notebook"),
        (V1.read_text().replace('"Hallo"', "7"), "line 24: A message's content must be text"),
        (V1.read_text()[:200], "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        (" \n", "is empty"),
    ],
    ids=range(11),
)
def test_a_damaged_file_names_its_line(tmp_path, text, message):
    (tmp_path / "f").write_text(text)
    with pytest.raises(mn.ChatError) as raised:
        mn.Session.load(tmp_path / "f")
    assert message in str(raised.value)


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(mn.ChatError, match="No such file"):
        mn.Session.load(tmp_path / "f")
    (tmp_path / "f").touch()
    os.truncate(tmp_path / "f", 10**9)
    with pytest.raises(mn.ChatError, match="over the limit"):
        mn.Session.load(tmp_path / "f")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "f").write_text(V1.read_text())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(mn.ChatError, match="No space"):
        mn.Session("m").save(tmp_path / "f")
    assert [path.read_text() for path in tmp_path.iterdir()] == [V1.read_text()]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps({"cells": [], "metadata": {}, "nbformat": 4}).encode(),
        b'{"model": "gpt", "temperature": 0.3, "messages": [{"role": "user", "content": "Hi"}]}',
        b'{"prompt": "Hi", "completion": "Hello"}\n',
        b'[{"role": "user", "content": "Hi"}]',
        b"a,b\n1,2\n",
        b"\x89PNG\r\n",
        b"1" * 5000,
        b'{"model": "m", "input": "data.csv", "output": "results.csv"}',
        b'{"model": "m", "input": "data.csv", "epochs": 3}',
        b'{"messages": [], "results": [1, 2]}',
        f'{{"messages": [{LINES[1]}]}}\n'.encode() * 2,
        V1.read_bytes().replace(b'"version": 1', b'"version": 3'),
        SWEEP.read_bytes().replace(b'"version": 1', b'"version": 4'),
    ],
    ids=[
        "notebook",
        "request",
        "training row",
        "transcript",
        "table",
        "image",
        "number",
        "config",
        "other config",
        "results",
        "training data",
        "later session",
        "later sweep",
    ],
)
def test_saving_leaves_any_other_file_as_it_was(engine, tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    for saved in (mn.Session("m"), mn.Session("m").sweep("q")):
        with pytest.raises(mn.ChatError, match="left alone"):
            saved.save(tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == data


def test_a_session_and_a_sweep_replace_only_their_own_kind_and_empty_files(engine, tmp_path):
    session, sweep, path = mn.Session("m", "New"), mn.Session("m").sweep("q"), tmp_path / "f"
    for saved, own, other in ((session, V1, SWEEP), (sweep, SWEEP, V1)):
        for data in (b"", " \r\n".encode("utf-8-sig"), own.read_bytes(), own.read_text().encode("utf-16")):
            path.write_bytes(data)
            saved.save(path)
            assert path.read_bytes() != data and type(saved).load(path) is not None
        path.write_bytes(other.read_bytes())
        with pytest.raises(mn.ChatError, match="left alone"):
            saved.save(path)


def test_saving_does_not_wait_on_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(mn.ChatError, match="left alone"):
        mn.Session("m").save(tmp_path / "pipe")
