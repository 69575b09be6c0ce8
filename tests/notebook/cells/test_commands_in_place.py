"""%chat commands act where their cell stands."""

import re
from contextlib import closing

import pytest
from support.front_end import asked, chats, last_request
from support.mock_server import MockServer

import mlx_notebook as mn


def test_a_command_that_has_not_run_is_named_too(page):
    page.put("R", 2, "x = 1\n%chat reset")
    assert 'cell 3 ("x = 1 %chat reset"), which has not run' in page.text("C")


@pytest.mark.parametrize(
    ("command", "dropped", "left"), [("undo", "C", "AB"), ("reset", "ABC", ""), ("load default f.json", "ABC", "L")]
)
def test_a_command_marks_what_it_drops_and_acts_where_it_stands(page, notebook, tmp_path, command, dropped, left):
    (tmp_path / "f.json").write_text('[{"role": "user", "content": "L"}]')
    page.put("U", 3, f"%chat {command}")
    page.put("D", 4, "%%chat\nD")
    for _ in range(2):
        page.run_all()
        assert (page.stale(), asked()) == (dropped, f"{left}D")
    assert notebook.outputs["C"][0]["metadata"]["mlx_notebook"]["place"]["mark"]["kind"] == "dropped"
    page.run("C")
    assert "Further down, cell 4" in page.text("C") and "C" not in page.stale()
    page.delete("U")
    assert (page.stale(), asked()) == ("D", "ABC")


def test_undo_never_drops_the_turn_above_a_stale_one_in_its_place(page, engine):
    page.put("U", 3, "%chat undo")
    page.run("U")
    page.edit("B", "%%chat\nb")
    page.run("B")
    assert asked() == "Ab"


def test_a_reset_above_empties_the_session_and_its_cells_come_back_at_once(page, engine):
    page.put("R", 0, "%chat reset")
    page.run("R")
    assert (page.stale(), asked()) == ("ABC", "")
    page.run("B")
    assert 'cell 2 ("A"), which is stale' in page.text("B")
    page.run_all()
    assert (page.stale(), asked()) == ("", "ABC")


def test_commands_that_read_see_only_the_cells_above(notebook, capsys, tmp_path):
    reads = "%chat history\n%chat list\n%chat save default f.json\n%chat inspect"
    page = chats(notebook, "ARBO", R=reads, O="%%chat other\nO")
    seen = []
    for _ in range(2):
        page.run_all()
        seen.append(
            (page.text("R").partition("Prompt:")[0], capsys.readouterr().out, (tmp_path / "f.json").read_text())
        )
    assert seen[0] == seen[1] and seen[0][1] == "default: 1 turn, scripted\n"
    assert seen[0][0].endswith("default · turn 1 · scripted\n")


def test_unload_waits_for_the_replies_above_it(notebook, engine):
    page, engine.pause = chats(notebook, "ABU", B="%%chat -o b\none two", U="%chat unload"), 0.02
    page.run_all()
    assert notebook.shell.user_ns["b"].done and notebook.shell.user_ns["b"].text == "one two"


def test_running_a_reset_again_leaves_the_commands_below_it_in_force(notebook, engine):
    page = chats(notebook, "ZRAUB", R="%chat reset", U="%chat undo")
    page.run_all()
    page.run("R", "A", "B")
    assert (last_request(engine), asked()) == ("B", "B")


def test_deleting_a_reset_restores_the_turns_below_it(page):
    page.put("R", 1, "%chat reset")
    page.run("R")
    assert page.stale() == "ABC"
    page.delete("R")
    assert (page.stale(), asked()) == ("", "ABC")


@pytest.mark.parametrize("edited", ["%chat undo 2", "# %chat undo", "pass"])
def test_an_edited_command_makes_what_follows_it_stale(page, edited):
    page.put("U", 2, "%chat undo")
    page.run("U", "C")
    page.edit("U", "x = 1\n%chat undo")
    assert page.stale() == "B"
    page.edit("U", edited)
    assert page.stale() == "BC"


def test_a_reset_that_found_no_session_is_named_once_there_are_turns_above_it(notebook):
    page = chats(notebook, "RAB", R="%chat reset")
    page.run_all()
    assert "[" not in page.text("B")
    page.put("A", 0)
    assert 'cell 2 ("%chat reset"), which must run again' in page.text("B")


def test_save_says_what_it_left_out(page):
    page.put("X", 2, "%%chat\nX")
    page.put("S", 4, "%chat save default f.json")
    page.run("S")
    assert "Left out of the conversation: cell 3" in page.text("S")


@pytest.mark.parametrize("mishap", ["has not run", "failed", "was stopped", "is stale"])
def test_save_never_replaces_a_file_with_a_conversation_that_lacks_cells_above(notebook, engine, tmp_path, mishap):
    saved = mn.Session("m")
    saved.add("user", "The only copy")
    saved.save(path := tmp_path / "f.json")
    page = chats(notebook, "ABSL", S="%chat save default f.json", L="%chat load default f.json")
    before, engine.manual = path.read_text(), mishap in ("failed", "was stopped")
    page.run(*"L" if mishap == "has not run" else "AB")
    if engine.manual:
        engine.calls[0].finish("a")
        engine.calls[1].fail() if mishap == "failed" else engine.calls[1].cancel()
    elif mishap == "is stale":
        page.edit("A", "%%chat\na")
        page.run("A")
    assert re.search(f"f.json was left as it is.*cell 2 .*, which {mishap}", str(page.attempt("S")))
    assert path.read_text() == before


@pytest.mark.parametrize("command", ["%chat undo 2", "%chat reset"])
def test_turns_that_were_dropped_on_purpose_are_no_reason_to_refuse(notebook, tmp_path, command):
    page = chats(notebook, "ABUS", B="%%chat --system s\nFAIL", U=command, S="%chat save default f.json")
    (saved := mn.Session("other")).add("user", "Hi")
    saved.save(tmp_path / "f.json")
    page.run_all()
    assert "Saved 0 turns of default to f.json, which had 1." in page.text("S")


def test_list_says_which_sessions_are_on_a_server(notebook, capsys):
    with closing(MockServer()) as server:
        page = chats(notebook, "ABL", B=f"%%chat far -m big --base-url {server.url} --wait\nB", L="%chat list")
        page.run_all()
    assert "far: 1 turn, big\n" in capsys.readouterr().out and f"On {server.url}: far" in page.text("L")
