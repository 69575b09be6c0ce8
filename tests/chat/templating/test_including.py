"""`{% include %}` puts a file's text in a prompt, as text."""

import os
from pathlib import Path

import pytest

import mlx_notebook as mn
from mlx_notebook.chat.templating.render import render


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_file_is_text_and_no_template():
    text = '{{ secret }} {% include "other" %} {# ${#a} {% broken\n  indented\n'
    Path("notes.md").write_text(text)
    assert render('{% include "notes.md" %}', {"secret": 1}) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["é\nb\n", "é\nb", "é\r\nb\r\n", "é\rb"])
def test_however_it_was_saved_the_next_line_starts_on_a_line_of_its_own(encoding, text):
    Path("notes.md").write_bytes(text.encode(encoding))
    assert render('Read:\n  {% include "notes.md" %}\nWhy?', {}) == "Read:\né\nb\nWhy?"


def test_within_a_line_nothing_is_added():
    Path("a").write_text("x")
    assert render('<{% include "a" %}> {% include "a" -%}\n.', {}) == "<x> x."


def test_the_name_may_be_an_expression_and_the_file_is_read_each_time(tmp_path, monkeypatch):
    source = "{% for name in names %}{% include name %},{% endfor %}"
    for folder in "12":
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        Path("a").write_text(folder)
        assert render(source, {"names": ["a", Path("a"), tmp_path / "1" / "a"]}) == f"{folder},{folder},1,"


def test_a_variable_may_still_be_called_include():
    assert render("{{ include }}{% if include %}!{% endif %}", {"include": 1}) == "1!"


def test_ignore_missing():
    assert render('a{% include "none" ignore missing %}b', {}) == "ab"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ('"none.md"', "Cannot include none.md: there is no such file"),
        ('"."', "a folder"),
        ('"pipe"', "a folder or a device"),
        ('"latin"', "latin, line 2: this is not UTF-8"),
        ('"binary"', "not a text file"),
        ('"huge"', "limit is 4,000,000 characters"),
        ('"long"', "limit is 4,000,000 characters"),
        ('["a", "b"]', "name of one file"),
        ('"{{ name }}" ignore missing', "a name is not a template"),
        ('""', "name of one file"),
        ("notes", "There is no variable 'notes'"),
    ],
)
def test_what_cannot_be_included_is_refused_by_name(name, message):
    os.mkfifo("pipe")
    Path("latin").write_bytes(b"a\ncaf\xe9")
    Path("binary").write_bytes(b"PK\3\4\0\0")
    Path("long").write_text("a" * 4_000_001)
    with Path("huge").open("wb") as file:
        file.truncate(10**10)
    with pytest.raises(mn.ChatError, match=message):
        render(f"{{% include {name} %}}", {})


def test_a_sweep_includes_each_rows_file_and_asks_again_only_for_one_that_changed(engine):
    session = mn.Session("m")
    Path("a").write_text("one")
    for text in ("two", "three"):
        Path("b").write_text(text)
        table = session.sweep("{% include file %}", {"file": ["a", "b", "c"]}).to_pandas()
        assert list(table.reply[:2]) == ["one", text] and "Cannot include c" in table.error[2]
    assert [call.contents[-1] for call in engine.calls] == ["one", "two", "three"]
