import shutil
from datetime import date

import pytest
from support.kernels import run_python
from support.needs import REPOSITORY, SMOL

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.store.recording.contents import Contents

V1 = REPOSITORY / "tests/fixtures/recording-v1.jsonl"


def record(path, *prompts):
    mn.record(path, "auto")
    replies = [mn.Session("m").send(prompt) for prompt in prompts]
    mn.record(None)
    return replies


@pytest.mark.slow
@pytest.mark.parametrize("fixture", [V1, V1.with_name("recording-v2.jsonl")])
def test_each_format_replays_where_mlx_cannot_be_imported(path, fixture):
    shutil.copy(fixture, path)
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["mlx", "mlx_lm", "transformers", "huggingface_hub", "sklearn"]))
import mlx_notebook as mn
mn.record({str(path)!r}, "replay")
session = mn.Session({SMOL!r}, system="Be brief.")
first = session.send("What is the capital of France?", temp=0.7, top_k=20, seed=3, max_tokens=12, stop="!")
second = session.send("Is it in Europe?", choice=["Yes", "No"])
print(first.text, first.tokens[0].top[0].text, second.value, second.turn)
"""
    result = run_python(code)
    assert (result.stdout, result.stderr) == ("The capital of France is Paris. The Yes 2\n", "")
    assert path.read_bytes() == fixture.read_bytes()


def test_auto_generates_only_new_requests_and_replays_all_of_a_reply(engine, path):
    (first,) = record(path, "hm|||a b")
    again, _ = record(path, "hm|||a b", "new")
    assert len(engine.calls) == 2
    for name in ("text", "thinking", "tokens", "prompt_ids", "finish_reason"):
        assert getattr(again, name) == getattr(first, name)


def test_the_file_is_the_same_in_any_order_and_holds_no_path_of_this_machine(engine, path, tmp_path_factory):
    other = path.with_name("other.jsonl")
    record(path, "a", "b", "c\u2028d")
    record(other, "c\u2028d", "a", "b", "a")
    assert path.read_bytes() == other.read_bytes() and path.read_bytes().count(b"\n") == 5
    mn.record(path, "auto")
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    assert mn.Session(elsewhere / "model", adapter_path=path.parent / "lora").send("q").text
    assert str(tmp_path_factory.getbasetemp()) not in path.read_text()
    assert "cannot tell" in str(pytest.raises(mn.RecordingError, mn.Session(elsewhere / "x" / "model").send, "q").value)


def test_only_finished_replies_enter(engine, path):
    mn.record(path, "auto")
    assert mn.Session("m").send("FAIL").error
    engine.manual = True
    mn.Session("m").send("q").cancel()
    engine.calls[-1].finish("too late")
    assert not path.exists()


def test_sweeps_record_and_replay(engine, path):
    results = []
    for mode in ("auto", "replay"):
        mn.record(path, mode)
        results.append([reply.text for reply in mn.Session("m").sweep("{{ x }}", {"x": range(300)})])
    assert results[0] == results[1] and len(engine.calls) == 300


@pytest.mark.parametrize("mode", ["replay", "verify"])
def test_a_miss_shows_a_diff_and_the_repair_and_writes_nothing(engine, path, mode):
    record(path, "Something else entirely", "Name a red fruit.\nBe brief.")
    before = path.read_bytes()
    mn.record(path, mode)
    error = str(mn.Session("m").send("Name a blue fruit.\nBe brief.", temp=0.5).error)
    for expected in ("mlx-notebook refresh", "-user: Name a red fruit.", "+user: Name a blue fruit.", "+temp: 0.5"):
        assert expected in error
    assert path.read_bytes() == before and len(engine.calls) == 2


def test_a_recording_needs_a_named_model_and_a_fixed_seed(engine, path):
    mn.record(path, "auto")
    with pytest.raises(mn.RecordingError, match="named model"):
        mn.Session().send("q")
    with pytest.raises(mn.RecordingError, match="random seed"):
        mn.Session("m").send("q", seed="random")


def test_the_mode_is_the_environments_then_the_callers_then_replay_under_pytest(engine, path, monkeypatch):
    record(path, "a")
    modes = []
    for asked, override in ((None, ""), ("auto", ""), ("auto", "verify")):
        monkeypatch.setenv("MLX_NOTEBOOK_MODE", override)
        mn.record(path, asked)
        modes.append(runtime.router.recorder.mode)
    assert modes == ["replay", "auto", "verify"]
    with pytest.raises(mn.ChatError, match="must be auto, replay or verify"):
        mn.record(path, "record")


def test_templates_see_the_recordings_date(engine, path):
    path.write_text(Contents(date(2020, 2, 3)).text())
    record(path, "a")
    mn.Session("m").send("a")
    assert [call.request.today.year == 2020 for call in engine.calls] == [True, False]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [*lines[:2], lines[2][:-20]], "line 3: the entry is cut short"),
        (lambda lines: [lines[0], "", "<<<<<<< HEAD", *lines[1:]], "line 3: an unresolved merge conflict"),
        (
            lambda lines: [lines[0].replace('"version":1', '"version":3'), *lines[1:]],
            "line 1: this is recording format 3",
        ),
        (lambda lines: lines[1:], "line 1: this is not a recording's header"),
        (
            lambda lines: [lines[0], lines[1].replace('"tokens"', '"other"')],
            "line 2: the entry is cut short or damaged",
        ),
    ],
)
@pytest.mark.parametrize("mode", ["auto", "replay"])
def test_a_bad_file_is_explained_and_left_as_it_was(path, damage, message, mode):
    text = "\n".join(damage(V1.read_text().splitlines()))
    path.write_text(text)
    with pytest.raises(mn.RecordingError, match=f"replies.jsonl, {message}"):
        mn.record(path, mode)
    assert path.read_text() == text


def test_a_file_damaged_while_in_use_is_not_overwritten(engine, path):
    mn.record(path, "auto")
    engine.manual = True
    reply = mn.Session("m").send("q")
    path.write_text("<<<<<<< HEAD")
    engine.calls[0].finish("a")
    assert "merge conflict" in str(reply.error) and path.read_text() == "<<<<<<< HEAD"


def test_a_missing_file_cannot_be_replayed(path):
    with pytest.raises(mn.RecordingError, match="does not exist.*mlx-notebook refresh"):
        mn.record(path, "replay")


def test_a_bom_crlf_and_both_sides_of_a_merge_are_fine(engine, path):
    record(path, "a", "b")
    path.write_bytes((path.read_text() * 2).replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    mn.record(path, "replay")
    assert [mn.Session("m").send(prompt).text for prompt in "ab"] == ["a", "b"]


def test_identical_requests_that_overlap_get_one_reply(engine, path):
    mn.record(path, "auto")
    engine.manual = True
    replies = [mn.Session("m").send("Hi") for _ in range(4)]
    for cancelled in (2, 0):
        replies[cancelled].cancel()
    engine.calls[1].finish("one")
    assert ([reply.text for reply in replies], len(engine.calls)) == (["", "one", "", "one"], 2)


def test_a_twin_does_not_reload_a_model_that_was_unloaded(engine, path):
    mn.record(path, "auto")
    engine.manual = True
    replies = [mn.Session("m").send("Hi") for _ in range(2)]
    mn.unload("m")
    assert len(engine.calls) == 1 and [reply.finish_reason for reply in replies] == ["cancelled"] * 2


def test_a_reply_made_for_one_date_does_not_enter_a_recording_of_another(engine, path):
    mn.record(path, "auto")
    engine.manual = True
    reply = mn.Session("m").send("q")
    path.write_text(text := Contents(date(2020, 2, 3)).text())
    engine.calls[0].finish("a")
    assert "another date" in str(reply.error) and path.read_text() == text
    mn.Session("m").send("q")
    assert engine.calls[1].request.today == date(2020, 2, 3)
