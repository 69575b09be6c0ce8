import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mlx_notebook as mn
from mlx_notebook.chat.templating import render as prompts


def texts(sweep):
    return [reply.text for reply in sweep]


def test_a_grid_runs_in_row_order_and_leaves_the_session_unchanged(engine):
    session = mn.Session("m")
    session.send("before")
    each = {"word": ["z", "a"], "style": {"calm": 0.0, "wild": 0.9}}
    sweep = session.sweep("{{ word }}", each, temp="{{ style }}", expect=lambda reply, row: row["style"] > 0)
    assert (texts(sweep), sweep.pass_rate, len(session.messages)) == (["z", "z", "a", "a"], 0.5, 2)
    assert [(call.contents[-1], call.request.options.temp) for call in engine.calls[1:3]] == [("a", 0), ("a", 0.9)]
    table = sweep.to_pandas()
    assert list(table) == ["word", "style", "reply", "value", "passed", "error", "seed", "finish_reason"]
    assert table.iloc[1].tolist() == ["z", "wild", "z", None, True, None, 0, "stop"]
    assert repr(sweep) == "<Sweep 4 rows, 50% passed>"


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, list])
def test_tables_with_empty_cells_and_odd_column_names(engine, make):
    rows = [{"Ticket Text": "a", "n": 1.5, "row": "r"}, {"Ticket Text": None, "n": float("nan"), "row": "s"}]
    seen = []
    sweep = mn.Session("m").sweep(
        "[{{ row['Ticket Text'] }}|{{ n }}]", make(rows), expect=lambda reply, row: bool(seen.append(row))
    )
    assert texts(sweep) == ["[a|1.5]", "[|]"]
    assert sweep.pass_rate == 0 and {"Ticket Text": None, "n": None, "row": "s"} in seen


def test_samples_count_up_from_the_seed(engine):
    sweep = mn.Session("m").sweep("{{ x }}", {"x": np.arange(2)}, samples=3, temp=1, seed=10)
    assert [(reply.text, reply.seed) for reply in sweep] == [(x, seed) for x in "01" for seed in (10, 11, 12)]
    assert sweep.pass_rate is None


def test_model_system_and_parent_can_vary(engine):
    for name in "ab":
        mn.sessions[name] = mn.Session("m")
        mn.sessions[name].add("user", f"from {name}")
    texts(mn.Session().sweep("q", {"v": ["a", "b"]}, from_="{{ v }}", model="model-{{ v }}", system="as {{ v }}"))
    assert [(call.request.model.name, *call.contents) for call in engine.calls] == [
        (f"model-{v}", f"as {v}", f"from {v}", "q") for v in "ab"
    ]


def test_a_failing_row_counts_as_not_passed_and_stops_no_other(engine):
    rows = ["ok", "FAIL", "", 5, "raises", "fine"]
    sweep = mn.Session("m").sweep("{{ x + '' }}", {"x": rows}, expect=lambda reply, row: 1 / (reply.text != "raises"))
    table = sweep.to_pandas()
    assert table["passed"].tolist() == [True, False, False, False, False, True]
    for error, expected in zip(table["error"][1:5], ["It broke", "empty", "TypeError", "ZeroDivision"], strict=True):
        assert expected in error


def test_rows_are_fed_as_there_is_room_and_cancel_keeps_finished_ones(engine):
    engine.manual = True
    mn.configure(max_batch=2)
    sweep = mn.Session("m").sweep("{{ x }}", {"x": range(100, 200)}, expect=lambda reply, row: True)
    assert len(engine.calls) == 4 and all(call.request.background for call in engine.calls)
    engine.calls[0].finish("done")
    assert len(engine.calls) == 5
    sweep.cancel()
    assert [reply.finish_reason for reply in sweep] == ["stop"] + ["cancelled"] * 99
    with pytest.warns(UserWarning, match="covers 1 of its 100 rows"):
        assert (len(engine.calls), sweep.pass_rate) == (5, 1)
    assert repr(sweep) == "<Sweep 100 rows, 99 stopped, 100% passed of the other 1>"


def test_a_sweep_waits_for_its_parent_and_compiles_its_template_once(engine):
    engine.manual = True
    session, before = mn.Session("m"), prompts._compile_in.cache_info().misses
    session.send("q")
    sweep = session.sweep("only once {{ x }}", {"x": range(3000)})
    engine.manual = False
    engine.calls[0].finish("a")
    assert texts(sweep)[-1] == "only once 2999" and engine.calls[-1].contents[:2] == ["q", "a"]
    assert prompts._compile_in.cache_info().misses == before + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"each": {"x": []}}, "x is empty"),
        ({"each": pd.DataFrame({"x": []})}, "is empty"),
        ({"each": {"x": "abc"}}, "must be a list"),
        ({"each": pl.LazyFrame({"x": [1]})}, "collect"),
        ({"each": [1, 2]}, "NAME="),
        ({"each": {"x": itertools.count()}}, "more than 5,000,000"),
        ({"each": {"x": range(10**30)}}, "more than 5,000,000"),
        ({"each": {"x": range(3000), "y": range(2000)}}, "6,000,000 rows, and the limit is 5,000,000"),
        ({"each": {"x": range(30_000)}, "samples": 2}, "30,000 variants"),
        ({"each": {"x": [1]}, "prompts": "one"}, "prompts must be a list"),
        ({"each": {"x": [1]}, "prompts": [None]}, "must be templates"),
        ({"each": {"x": [1]}, "score": max}, "must map names"),
        ({"each": {"x": [1]}, "score": {"passed": max}}, "cannot name a score"),
        ({"each": {"x": [1]}, "then": [1]}, "then takes a Sweep"),
        ({"each": {"y": [1]}}, "no variable 'x'"),
        ({"each": {"x": [1]}, "samples": 2}, "At temp 0"),
        ({"each": {"x": [1]}, "tmp": 2}, "no option 'tmp'"),
        ({"each": {"x": [1]}, "min_pass": 0.5}, "Add expect"),
        ({"each": {"x": [1]}, "min_pass": 80, "expect": max}, "from 0 to 1"),
    ],
)
def test_bad_input_is_refused_before_any_request(engine, arguments, message):
    with pytest.raises(mn.ChatError, match=message):
        mn.Session("m").sweep("{{ x }}", **arguments)
    assert not engine.calls
