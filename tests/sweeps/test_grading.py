"""Checks and scores: what passes, what is kept of the reason, and what is warned of."""

import asyncio
import enum
import functools
import re
from dataclasses import dataclass

import numpy as np
import pydantic
import pytest

import mlx_notebook as mn


class Order(pydantic.BaseModel):
    item: str
    count: int

    @pydantic.field_validator("count")
    @classmethod
    def is_positive(cls, count):
        if count == 13:
            raise TypeError("unlucky")
        if count < 1:
            raise ValueError("must be positive")
        return count


@dataclass
class Verdict:
    passed: bool


def graded(texts=("yes",), **options):
    run = mn.Session("m").sweep("{{ x }}", {"x": list(texts)}, **options)._run
    run.wait()
    return run


@pytest.mark.parametrize(
    ("result", "passed", "reason"),
    [
        ((False, "why"), False, "why"),
        ((True, "fine"), True, "fine"),
        ((np.bool_(False), None), False, None),
        ([False, "why"], False, "why"),
        ((None, "no match"), False, "no match"),
        ((False, ValueError("bad")), False, "bad"),
        (np.bool_(True), True, None),
        (re.match("a", "a"), True, None),
        (["a", "b"], True, None),
        ([("a", "b"), 19.99], True, None),
        (np.array([True]), True, None),
        (3, True, None),
        (1.0, True, None),
        ("", False, None),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_verdicts_and_reasons(engine, result, passed, reason, is_async):
    async def later(reply, row):
        await asyncio.sleep(0)
        return result

    run = graded(expect=later if is_async else lambda reply, row: result)
    assert (run.rows[0].passed, run.rows[0].reason, run.rows[0].error, run.warnings) == (passed, reason, None, [])


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("no", "the text 'no'.* reply.text =="),
        (("no", "why"), "the text 'no'"),
        ({"pass": False}, "a dict"),
        (0.1, "the number 0.1.* threshold"),
        (np.float32(0.5), "the number 0.5"),
        (np.array([0.5]), "the number 0.5"),
        (float("nan"), "the number nan"),
        (-1, "the number -1"),
        ([False, False], "several verdicts.* all"),
        ((False, False), "several verdicts"),
        ([np.False_], "several verdicts"),
        ({"a": False}.values(), "several verdicts"),
        ([(False, "why")], "several verdicts"),
        ([0.1, 0.2], "several verdicts"),
        ([Verdict(False)], "several verdicts"),
        (enum.IntEnum("Grade", "PASS FAIL").FAIL, "Grade.FAIL"),
        ([{"pass": False}], "several verdicts"),
        ([("a", [False])], "several verdicts"),
        ([None, None, None], "several verdicts"),
        ([re.match("a", "a"), None], "several verdicts"),
        ([[], []], "several verdicts"),
        ((1, 0), "several verdicts"),
        ((each for each in [False]), "type generator"),
        (Verdict(False), "type Verdict"),
    ],
)
def test_a_true_result_that_is_no_verdict_is_an_error_that_says_what_to_write(engine, result, words):
    (row,) = graded(expect=lambda reply, row: result).rows
    assert row.passed is False and re.search(words, str(row.error))
    with pytest.raises(mn.ChatError, match="0 of 1 rows passed"):
        graded(expect=lambda reply, row: result, min_pass=1)


@pytest.mark.parametrize("read", [mn.Sweep.summary, mn.Sweep.compare, mn.Sweep.to_pandas, lambda r: r.confusion("x")])
def test_every_way_to_read_the_results_warns_once_at_the_users_line(engine, read):
    runs = mn.Session("m").sweep(["a{{ x }}", "b{{ x }}"], {"x": [1]}, expect=lambda reply, row: None)
    with pytest.warns(UserWarning, match="gave None") as caught:
        read(runs)
        read(runs)
    assert [each.filename for each in caught] == [__file__]


def test_a_minimum_that_is_met_beside_a_doubtful_score_warns(engine):
    with pytest.warns(UserWarning, match="The score s failed"):
        mn.Session("m").sweep("q", expect=lambda reply, row: True, score={"s": lambda reply, row: "1"}, min_pass=1)


def test_a_check_that_only_asserts_is_warned_of_and_its_message_is_the_reason(engine):
    def check(reply, row):
        if reply.text != "yes":
            raise AssertionError("wanted yes")

    run = graded(["yes", "no"], expect=check)
    assert [(row.passed, row.reason) for row in run.rows] == [(False, None), (False, "wanted yes")]
    assert "only asserts" in run.warnings[0]
    assert not graded(["yes", "no"], expect=lambda reply, row: re.search("no", reply.text)).warnings


def test_a_list_of_a_judges_replies_is_no_verdict(engine):
    assert "several verdicts" in str(graded(expect=lambda *_: [mn.Session("m").send("no")]).rows[0].error)


def test_a_verdict_that_is_yet_to_be_awaited_is_an_error(engine):
    row = graded(expect=lambda reply, row: mn.Session("m").sweep("q")).rows[0]
    assert row.passed is False and "Await it" in str(row.error)


def test_text_compared_with_a_number_is_warned_of(engine):
    assert "value of x, which is not text" in graded([1, 2], expect=lambda r, row: r.text == row["x"]).warnings[0]
    assert not graded([1, 2], expect=lambda r, row: int(r.text) == row["x"]).warnings
    assert not graded([1, 2], schema={"type": "integer"}, expect=lambda r, row: r.value > row["x"]).warnings


def test_a_reply_compares_as_its_text_or_its_value_and_still_hashes_by_identity(engine):
    session = mn.Session("m")
    reply, twin, parsed = session.send("3"), session.send("3"), session.send('{"item": "a", "count": 1}', schema=Order)
    assert reply == "3" and np.str_("3") == reply and reply != "4" and reply in ["2", "3"]
    assert parsed == Order(item="a", count=1) and parsed != Order(item="b", count=1)
    assert reply != twin and reply not in (None, object()) and {reply: 1, twin: 2}[reply] == 1
    with pytest.raises(mn.ChatError, match="cannot equal 3"):
        _ = reply == 3


def test_a_check_can_compare_the_reply_itself_or_is_told_where_that_cannot_work(engine):
    assert [row.passed for row in graded(["a", "b"], expect=lambda reply, row: reply == "a").rows] == [True, False]
    assert "cannot equal 1" in str(graded([1], expect=lambda reply, row: reply == row["x"]).rows[0].error)
    other = mn.Session("m").send("yes")

    async def later(reply, row):
        return reply == other

    async def gathering(reply, row):
        return await asyncio.gather(reply, mn.complete("yes", model="m")) == ["yes", "yes"]

    cached = functools.cache(lambda reply: reply.text == "yes")
    for check in (later, gathering, lambda reply, row: reply in {"yes", "so"}, lambda reply, row: cached(reply)):
        assert [row.passed for row in graded(["yes", "no"], expect=check).rows] == [True, False]
    seen = {other}
    for options in ({"expect": lambda *_: other in seen}, {"expect": lambda r, _: r not in {1}, "schema": int}):
        (row,) = graded([1], **options).rows
        assert row.passed is False and "Use its .text or .value" in str(row.error)


@pytest.mark.parametrize("expect", [None, lambda reply, row: True])
def test_a_reply_that_a_validator_rejects_is_its_rows_error(engine, expect):
    texts = [f'{{"item":"a","count":{count}}}' for count in (1, 0, 13)]
    table = mn.Session("m").sweep("{{ x }}", {"x": texts}, schema=Order, expect=expect).to_pandas()
    assert table.value.tolist() == [Order(item="a", count=1), None, None]
    for error, words in zip(table.error[1:], ["must be positive", "TypeError: unlucky"], strict=True):
        assert words in error
    assert table.passed.tolist() == ([True, False, False] if expect else [None] * 3)


@pytest.mark.parametrize("limit", [{"max_tokens": 1}, {"stop": "b"}], ids=str)
def test_a_constrained_reply_that_is_cut_short_is_checked_and_has_no_value(engine, limit):
    def row_with(expect):
        return graded(["a b"], regex="a b", expect=expect, **limit).rows[0]

    row = row_with(lambda reply, row: "a" in reply.text)
    assert (row.passed, row.error, row.value, row.cut_short) == (True, None, None, True)
    row = row_with(lambda reply, row: reply.value)
    assert row.passed is False and "cut short, so it has no value" in str(row.error)


def test_scores_are_columns_and_one_that_fails_is_missing_and_warned_of(engine):
    async def half(reply, row):
        return np.float32(0.5)

    score = {"number": lambda reply, row: int(reply.text), "half": half, "text": lambda reply, row: "1"}
    run = graded(["7", "seven", "FAIL"], score=score | {"none": lambda reply, row: float("nan")})
    assert [list(row.scores.values()) for row in run.rows] == [
        [7, 0.5, None, None],
        [None, 0.5, None, None],
        [None] * 4,
    ]
    assert run.score_names == ["number", "half", "text", "none"] and not run.has_check
    assert len(run.warnings) == 2
    assert "number failed on 1 row" in run.warnings[0] and "Row 1: It raised ValueError" in run.warnings[0]
    assert "a str, not a number" in run.warnings[1]


def test_min_pass_says_how_far_a_stopped_sweep_got(engine):
    engine.manual = True
    run = mn.Session("m").sweep("{{ x }}", {"x": [1, 2, 3]}, expect=lambda reply, row: True)._run
    engine.calls[0].finish("a")
    run.cancel()
    run.min_pass = 0.1
    with pytest.raises(mn.ChatError, match="stopped after 1 of 3 rows"):
        run.check_min_pass()


@pytest.mark.parametrize("result", [(None, ["no match"]), (0, {"why": "no match"})])
def test_a_reason_need_not_be_text(engine, result):
    row = graded(expect=lambda reply, row: result).rows[0]
    assert row.passed is False and "no match" in row.reason


def test_a_score_does_not_hide_what_is_wrong_with_the_check(engine):
    run = graded([1], expect=lambda r, row: r.text == row["x"], score={"n": lambda r, row: len(r.text)})
    assert "which is not text" in run.warnings[0]


def test_a_check_that_only_asserts_a_match_is_warned_of(engine):
    names = {"re": re}
    exec("def check(reply, row): assert re.search('y', reply.text)", names)  # pytest would rewrite this assert.
    assert "only asserts" in graded(expect=names["check"]).warnings[0]


def has_label(reply, row, tries=1):
    return reply.text == row["x"] or (tries and has_label(reply, row, tries - 1))


def test_a_check_is_followed_through_its_helpers(engine):
    def helper(reply, row):
        return has_label(reply, row)

    assert "value of x, which is not text" in graded([1], expect=lambda reply, row: helper(reply, row)).warnings[0]
