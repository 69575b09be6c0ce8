"""`mlx-notebook diff`, and what `refresh` says of the rates."""

import subprocess
from pathlib import Path

import nbformat
import pytest
from markdown_it import MarkdownIt
from support.kernels import run_module, scripted_setup, write_notebook

import mlx_notebook as mn
from mlx_notebook.api.session import history_of
from mlx_notebook.cli.diff import capture, markdown
from mlx_notebook.cli.diff.cells import Cell, match_cells, moved

HOSTILE = "`` <img src=x> **b** [a](b) @me\n# h\n```\n<b>"
SETUP = f"""{scripted_setup()}
%config ChatMagics.model = "m"
%chat record r.jsonl
open("written.txt", "w").write(open("data/ignored.txt").read())
rows = [{{"text": f"{{n}} " + {HOSTILE!r}, "n": n}} for n in range(20)]"""
SWEEP = '%%chat --each rows --expect "reply.text.startswith(\'Yes\')"\n{{ "Yes" if n < LIMIT else "No" }} to {{ text }}'


def git(*arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def command(*arguments):
    return run_module("mlx_notebook", *arguments, cwd=Path.cwd())


def tags(text):
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(text)
    return {each.type for token in tokens for each in (token, *(token.children or ()))}


@pytest.mark.slow
def test_a_change_is_reported_from_the_recordings_and_no_file_is_touched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    Path(".gitignore").write_text("data\n")
    Path("data").mkdir()
    Path("data/ignored.txt").write_text("x")
    git("add", "."), git("commit", "-qm", "Start")
    chats = [f"%%chat {name}\nAll about {name} {name} {name}" for name in ("one", "two", "three", "four")]
    path = write_notebook(tmp_path / "n.ipynb", SETUP, SWEEP.replace("LIMIT", "16"), *chats)
    assert command("refresh", "n.ipynb").stdout.endswith("Cell 2, all rows: 80% (16 of 20), new\n")
    git("add", "."), git("commit", "-qm", "Add it")

    notebook = nbformat.read(path, 4)
    cells = notebook.cells
    cells[1].source, cells[2].source = SWEEP.replace("LIMIT", "8"), chats[0] + " more"
    notebook.cells = [cells[0], cells[5], cells[1], cells[2], cells[3], nbformat.v4.new_code_cell("%%chat five\nNew")]
    nbformat.write(notebook, path)
    assert "does not replay. Run `mlx-notebook refresh n.ipynb`" in command("diff", "HEAD", "n.ipynb").stderr
    assert command("refresh", "n.ipynb").stdout.endswith("Cell 3, all rows: 80% (16 of 20) → 40% (8 of 20)\n")

    Path("written.txt").unlink()
    before = git("status", "--porcelain", "--ignored"), path.read_bytes()
    report = command("diff", "HEAD", "n.ipynb").stdout
    assert before == (git("status", "--porcelain", "--ignored"), path.read_bytes())
    for words in (
        *(
            "**Cell 2 was moved from 6:**",
            "**Cell 6 was added:**",
            "Reply: `New`",
            "**Cell 5 was removed:**",
            "The reply changed:",
        ),
        "**80% passed (16 of 20) → 40% passed (8 of 20).** It fixed 0 and broke 8. It is worse",
        '\n+ {{ "Yes" if n < 8 else "No" }}',
    ):
        assert words in report
    assert report.count("- Broken: ") == 3 and "two" not in report and report.count("\n") < 45
    assert not tags(report) & {"html_inline", "html_block", "link_open"}
    assert "This notebook is new." in command("diff", "HEAD~1", "n.ipynb").stdout
    assert "no revision 'nope'" in command("diff", "nope", "n.ipynb").stderr

    write_notebook(path, scripted_setup(), "%%chat\nHi")
    assert "has no recording" in command("diff", "HEAD~1", "n.ipynb").stderr


@pytest.mark.parametrize("text", [HOSTILE, "`", "a\r# b", "", "\x1b[2J"])
def test_text_stays_text(text):
    assert tags(markdown.code(text)) == {"paragraph_open", "inline", "code_inline", "paragraph_close"}
    assert tags(markdown.edits("old", text)) == {"fence"}


def test_cells_whose_ids_only_count_are_matched_by_their_words():
    def cells(*sources):
        return [Cell(number, str(number), source) for number, source in enumerate(sources, 1)]

    old, new = cells("a b c", "d e f", "g h i"), cells("new one", "g h i", "a b x", "d e f")
    matched = match_cells(old, new)
    assert {now.number: was.number for now, was in matched.items()} == {2: 3, 3: 1, 4: 2}
    assert [cell.number for cell in moved(matched)] == [2]


def test_a_default_adapter_is_part_of_what_a_turn_asked(engine):
    mn.configure(adapter_path="tuned")
    assert (session := mn.Session()).send("Hi").text
    turn = history_of(session).conversation().last_turn
    assert capture._described(turn)["asked"]["adapter_path"] == "tuned"
