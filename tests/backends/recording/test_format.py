"""What format 2 keeps, what it shares, and how it meets format 1 and git."""

import difflib
import json
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.entries import DAY, RULES, by_question, entry_for, read, write
from support.needs import REPOSITORY

import mlx_notebook as mn
from mlx_notebook.store.recording.contents import Contents, parse
from mlx_notebook.store.recording.file import RecordingFile
from mlx_notebook.store.recording.packing import pack, unpack

FIXTURES = REPOSITORY / "tests/fixtures"
V1, V2 = FIXTURES / "recording-v1.jsonl", FIXTURES / "recording-v2.jsonl"

TEXT = st.lists(st.text(max_size=8) | st.sampled_from(["\n", "\r\n", "\u2028", "\n~", "word " * 60]), max_size=12)
LOGPROB = st.floats(allow_nan=False) | st.floats(-30, -0.0).map(lambda value: round(value, 5))
ALTERNATIVE = st.tuples(st.integers(0, 300_000), st.text(max_size=4), LOGPROB).map(list)


@st.composite
def tokens(draw):
    top = draw(st.lists(ALTERNATIVE, max_size=5))
    return [*draw(st.sampled_from(top) | ALTERNATIVE if top else ALTERNATIVE), top]


def rows(numbers, **options):
    return [entry_for(f"Row {number}?", **options) for number in numbers]


def exactly(value):
    """Unlike ==, this tells 0.0 from -0.0, which a notebook would print."""
    return json.dumps(value, sort_keys=True)


@settings(max_examples=50)
@given(TEXT.map("".join), TEXT.map("".join), st.lists(tokens(), min_size=1, max_size=4))
def test_any_entry_reads_back_exactly(system, question, reply):
    entry = entry_for(question, system) | {"tokens": reply, "thinking": system[:3]}
    contents = Contents(DAY)
    contents.add(*contents.encode(entry))
    again = parse(contents.text(), "file", Contents(DAY))
    assert exactly(list(map(again.get, again.entries))) == exactly([entry])


def test_further_keys_and_marks_are_kept(path):
    entry = entry_for("Q \ud800") | {"later": {"Yes": -0.5}}
    entry["request"]["messages"][0]["thinking"] = "hm"
    write(path, [entry])
    assert read(path) == by_question([entry])
    marked = [[1, "a", -1.0, [[2, "b", -0.5, True], [1, "a", -1.0]]]]
    assert unpack(pack([5], marked)) == ([5], marked)


@pytest.mark.parametrize(
    ("system", "question"),
    [("{rules}", "Row {row}?"), ("", "{rules}\nRow {row}?\nAnswer:"), ("", "Row {row}?\n{rules}")],
)
def test_shared_text_is_stored_once(path, system, question):
    entries = [entry_for(question.format(rules=RULES, row=row), system.format(rules=RULES)) for row in range(30)]
    write(path, entries)
    assert path.read_text().count("Rule 40: ") == 1
    assert path.stat().st_size < len(json.dumps(entries, separators=(",", ":"))) / 2
    assert read(path) == by_question(entries)


def test_the_file_is_the_same_in_any_order_and_one_changed_row_is_two_lines_of_a_diff(path):
    other, edited = path.with_name("other.jsonl"), path.with_name("edited.jsonl")
    write(path, rows(range(30)))
    write(other, rows(reversed(range(30))))
    assert path.read_bytes() == other.read_bytes()
    write(edited, rows([*range(29), "edited"]))
    diff = difflib.unified_diff(path.read_text().splitlines(), edited.read_text().splitlines(), n=0)
    questions = [json.loads(line[1:])["messages"][-1]["content"] for line in diff if line[1] == "{"]
    assert sorted(questions) == ["Row 29?", "Row edited?"]


def test_the_last_line_for_a_request_wins_and_sorting_drops_the_others(path):
    file = RecordingFile(path, DAY)
    for answer in ("First", "Second"):
        file.add(entry_for("Q", answer=answer), DAY)
    assert read(path)["Q"]["text"] == "Second"
    file.sort()
    assert read(path)["Q"]["text"] == "Second" and "First" not in path.read_text()


def test_the_fixture_holds_format_1s_entries_and_a_long_prompt():
    assert read(V2) == read(V1) | by_question([entry_for("Which desk?")])


def test_format_1_is_upgraded_only_by_a_write_that_changes_it(path):
    shutil.copy(V1, path)
    file, old = RecordingFile(path, DAY), read(V1)
    file.sort()
    assert file.keep_only(list(old.values()), file.day) == (2, 0) and path.read_bytes() == V1.read_bytes()
    file.add(entry_for("Q"), file.day)
    assert path.read_text().startswith('{"format":"mlx_notebook.recording","version":2,"date":"2026-12-25"}\n')
    assert read(path) == old | by_question([entry_for("Q")]) and '"request"' not in path.read_text()
    shutil.copy(V1, path)
    assert file.keep_only(list(old.values())[:1], file.day) == (1, 1) and '"version":2' in path.read_text()


def merge(path, ours, theirs, *flags):
    """Let two branches each change a copy of the file, then merge them with git. Returns the count of conflicts."""
    copies = [shutil.copy(path, path.with_name(name)) for name in ("ours", "theirs")]
    ours(copies[0])
    theirs(copies[1])
    conflicts = subprocess.run(["git", "merge-file", *flags, copies[0], path, copies[1]]).returncode
    shutil.copy(copies[0], path)
    return conflicts


def adding(entries):
    return lambda path: write(path, entries)


def test_two_branches_that_add_entries_merge_cleanly(path):
    base, ours, theirs = rows(range(60)), rows("ab"), rows("c") + rows("d", system=RULES.upper())
    write(path, base)
    assert merge(path, adding(ours), adding(theirs)) == 0
    assert read(path) == by_question(base + ours + theirs)


@pytest.mark.parametrize("start", ["format 1", "format 2"])
def test_keeping_both_sides_resolves_any_conflict(path, start):
    shutil.copy(V1 if start == "format 1" else V2, path)
    base, ours, theirs = read(path), rows(range(8)), rows(range(5, 12)) + rows("xy", system=RULES.upper())
    merge(path, adding(ours), adding(theirs), "--union")
    assert read(path) == base | by_question(ours + theirs)


def test_an_entry_whose_block_another_branch_dropped_is_kept_and_is_a_miss_that_says_so(path):
    write(path, rows(range(5), system="Be brief.") + rows("a"))
    path.write_text("".join(line for line in path.read_text().splitlines(True) if "Rule 40:" not in line))
    write(path, rows("b", system="Be brief."))
    assert "Row a?" in path.read_text() and "Row a?" not in read(path)
    mn.record(path, "replay")
    assert mn.Session("m", system="Be brief.").send("Row 3?").text == "Yes"
    assert "needs a block that the file has lost" in str(mn.Session("m", system=RULES).send("Row a?").error)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "the entry is cut short"),
        (lambda text: text.replace('"packed":"', '"packed":"0'), "the entry is cut short or damaged"),
        (lambda text: text.replace('"messages"', '"other"'), "the entry is cut short or damaged"),
        (lambda text: text.replace("Rule 7:", "Rule 8:"), "the block has been edited"),
    ],
)
def test_damage_is_an_error_that_names_the_line(path, damage, message):
    path.write_text(damage(V2.read_text()))
    with pytest.raises(mn.RecordingError, match=rf"replies.jsonl, line \d+: {message}"):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_can_be_added_to(path, encoding):
    path.write_bytes(V2.read_text().rstrip().replace("\n", "\r\n").encode(encoding))
    RecordingFile(path, DAY).add(entry_for("Q"), RecordingFile(path, DAY).day)
    assert read(path) == read(V2) | by_question([entry_for("Q")])


@pytest.mark.parametrize("question", ["{rules} Row {row}?", "Row {row}? {rules}"])
def test_text_is_shared_within_a_line(path, question):
    rules = RULES.replace("\n", " ")
    entries = [entry_for(question.format(rules=rules, row=row), "") for row in range(30)]
    write(path, entries)
    assert path.read_text().count("request") < 30 * 60 / 4
    assert read(path) == by_question(entries)
