"""The scripted engine scores a text -10, and 1 more for each time that the message has it."""

import math
import warnings

import pytest

import mlx_notebook as mn

# Every row favours x. The means are -7 for x and -9 for y, so the calibrated scores are (1, -1), (0, 0) and (-1, 1).
ROWS = ["xxxx", "xxxy", "xxyy"]
ANSWERS = ["x", "x", "y"]


def sweep(rows=ROWS, template="{{ text }}", session=None, **options):
    options = {"among": ["x", "y"], "calibrate": True} | options
    return (session or mn.Session("m")).sweep(template, [{"text": row} for row in rows], **options)


def texts(runs):
    return [reply.text for reply in runs]


def share(lead):
    return 1 / (1 + math.exp(-lead))


def call_for(engine, row):
    return next(call for call in engine.calls if call.contents[-1] == row)


def test_every_reader_sees_the_calibrated_answer(engine, tmp_path):
    assert texts(sweep(calibrate=False)) == ["x"] * 3
    runs = sweep(expect=lambda reply, row: reply.text == "y", score={"y": lambda reply, row: reply.probs["y"]})
    runs.save(tmp_path / "runs.json")
    for each in (runs, mn.Sweep.load(tmp_path / "runs.json")):
        frame = each.to_pandas(expand=True)
        assert texts(each) == [reply.value for reply in each] == list(frame.reply) == list(frame.value) == ANSWERS
        assert [reply.probs["x"] for reply in each] == list(frame.x) == pytest.approx([share(2), 0.5, share(-2)])
        assert list(frame.passed) == [False, False, True] and frame.y[2] == pytest.approx(share(2))
        assert [[token.text for token in reply.tokens] for reply in each] == [["x"], ["x"], []]


def test_each_variant_has_its_own_means(engine):
    runs = sweep(template={"plain": "{{ text }}", "biased": "yyyyy {{ text }}"})
    assert texts(runs)[::2] == texts(runs)[1::2] == ANSWERS


def test_the_order_of_a_rows_texts_does_not_matter(engine):
    rows = [{"text": text, "labels": ["y", "x"] if text == "xxyy" else ["x", "y"]} for text in ROWS]
    assert texts(mn.Session().sweep("{{ text }}", rows, among="{{ labels }}", calibrate=True)) == ANSWERS


def test_a_text_that_the_prefill_rules_out_stays_out(engine, tmp_path):
    sweep(["ax", "ax", "ay"], among=["b", "ax", "ay"], prefill="a").save(tmp_path / "runs.json")
    runs = mn.Sweep.load(tmp_path / "runs.json")
    assert texts(runs) == ["ax", "ax", "ay"] and {reply.probs["b"] for reply in runs} == {0}


def test_nothing_shows_until_the_variants_last_row_is_scored_and_a_follow_up_waits_too(engine):
    engine.manual = True
    runs = sweep()
    later = runs.then("Why?")
    for row in ROWS[1:]:
        call_for(engine, row).echo(0)
    assert [(reply.done, reply.partial_text) for reply in runs] == [(False, "")] * 3 and len(engine.calls) == 3
    engine.manual = False
    call_for(engine, ROWS[0]).echo(0)
    assert texts(later) == ["Why?"] * 3
    assert {call.contents[0]: call.contents[1] for call in engine.calls[3:]} == dict(zip(ROWS, ANSWERS, strict=True))


def test_a_follow_up_can_be_calibrated(engine):
    engine.manual = True
    later = sweep(calibrate=False).then("{{ text }}!", among=["x", "y"], calibrate=True)
    engine.manual = False
    for call in list(engine.calls):
        call.echo(0)
    assert texts(later) == ANSWERS


def test_more_rows_than_the_engine_is_sent_at_once(engine):
    mn.configure(max_batch=1)
    assert texts(sweep([f"{number} {row}" for number in range(300) for row in ROWS])) == ANSWERS * 300


def test_failed_rows_are_left_out_with_a_warning(engine):
    with pytest.warns(match="scores of only 3 of the 5 rows"):
        frame = sweep([*ROWS, "FAIL yyyyy", ""]).to_pandas()
    assert list(frame.reply[:3]) == ANSWERS and list(frame.error.notna()) == [False] * 3 + [True] * 2


@pytest.mark.filterwarnings("ignore:Calibration had")
def test_too_few_rows_left_fail_rather_than_answer(engine):
    runs = sweep([*ROWS[:2], "FAIL"])
    assert "too many others failed" in str(runs[0].error) and set(runs.to_pandas().reply) == {""}


@pytest.mark.parametrize("stop", ["sweep", "row", "everything", "unload"])
@pytest.mark.parametrize("scored", [2, 3])
def test_a_stopped_sweep_is_calibrated_on_the_rows_that_it_has_and_says_so(engine, stop, scored):
    engine.manual = True
    runs = sweep(["yyyyy", *ROWS[:scored]])
    for row in ROWS[:scored]:
        call_for(engine, row).echo(0)
    everything = runs._history.runtime.pending.cancel
    {"sweep": runs.cancel, "row": runs[0].cancel, "everything": everything, "unload": mn.unload}[stop]()
    with pytest.warns(match=f"scores of only {scored} of the {scored + 1} rows"):
        frame = runs.to_pandas()
    assert call_for(engine, "yyyyy").cancelled
    assert list(frame.reply) == (["", *ANSWERS] if scored == 3 else [""] * 3)
    assert list(frame.finish_reason) == ["cancelled", *(["stop"] * 3 if scored == 3 else ["cancelled"] * 2)]


def test_reused_rows_are_calibrated_anew_and_the_older_sweep_keeps_its_answers(engine):
    session = mn.Session("m")
    older = sweep(session=session)
    probs = [reply.probs for reply in older]
    assert texts(sweep([*ROWS, "xxxxxxxx"], session=session)) == ["x", "y", "y", "x"]
    assert texts(sweep(session=session, calibrate=False)) == ["x"] * 3 and len(engine.calls) == 4
    assert texts(older) == ANSWERS and [reply.probs for reply in older] == probs


def test_the_recording_holds_the_raw_scores(engine, tmp_path):
    mn.record(tmp_path / "replies.jsonl", "auto")
    assert texts(sweep()) == ANSWERS
    mn.record(tmp_path / "replies.jsonl", "replay")
    with warnings.catch_warnings(action="error"):
        assert list(sweep().to_pandas().reply) == ANSWERS and texts(sweep(calibrate=False)) == ["x"] * 3
    assert len(engine.calls) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"among": None}, "Add among"),
        ({"rows": ROWS[:2]}, "at least 3 in each variant, and here it has 2 rows"),
        ({"among": ["x", "{{ text }}"]}, "the same among texts"),
        ({"calibrate": "no"}, "True or False"),
        ({"samples": 2}, "the same answer every time"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_before_anything_is_sent(engine, options, message):
    pytest.raises(mn.ChatError, sweep, **options).match(message)
    assert not engine.calls
