"""Sweeps that build on an earlier one, by continuing its rows or by reusing its replies."""

import asyncio
import os

import pandas as pd
import pytest

import mlx_notebook as mn

TABLE = pd.DataFrame({"word": ["b", "a"]}, index=pd.Index([9, 4], name="id"))


def texts(runs):
    return [reply.text for reply in runs]


def test_then_continues_each_conversation_with_its_settings_index_and_variants(engine):
    session = mn.Session("m")
    session.add("user", "hello")
    first = session.sweep({"one": "1{{ word }}", "two": "2{{ word }}"}, TABLE, system="as {{ word }}", model="other")
    second = first.then("{{ previous }} {{ word }}?", expect=lambda reply, row: row["previous"].text in reply.text)
    third = second.then("{{ previous }}!")
    assert texts(third) == ["1b b?!", "2b b?!", "1a a?!", "2a a?!"] and second.pass_rate == 1
    last = engine.calls[-1]
    assert last.contents == ["as b", "hello", "2b", "2b", "2b b?", "2b b?", "2b b?!"]
    assert (last.request.model.name, third[0].turn, len(session.messages)) == ("other", 3, 1)
    table = third.to_pandas()
    assert list(table)[:4] == ["word", "prompt", "previous", "reply"] and table.index.tolist() == [9, 9, 4, 4]
    assert table.previous.tolist() == texts(second)
    keys = [[(row.inputs.input_key, row.inputs.variant) for row in runs._run.rows] for runs in (first, third)]
    assert keys[0] == keys[1]


def test_a_sweep_as_a_table_starts_afresh(engine):
    first = mn.Session("m").sweep(["say {{ word }}"], TABLE)
    judged = mn.Session("judge").sweep("{{ prompt }}: {{ previous }}", first)
    assert texts(judged) == ["say b: say b", "say a: say a"]
    assert (engine.calls[-1].request.model.name, len(engine.calls[-1].contents)) == ("judge", 1)


@pytest.mark.filterwarnings("ignore:The prompt .* uses none")
def test_inputs_named_previous_or_prompt_are_kept_along_a_chain(engine):
    first = mn.Session("m").sweep({"a": "A"}, [{"previous": "mine"}])
    second = first.then({"b": "{{ previous }} {{ previous_input }}"})
    table = second.then("{{ previous }} {{ previous_input }}").to_pandas().iloc[0]
    assert table[:5].to_dict() == {
        "previous_input": "mine",
        "prompt_input": "a",
        "prompt": "b",
        "previous": "A mine",
        "reply": "A mine mine",
    }


@pytest.mark.parametrize("continues", [True, False])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_row_fails_or_stops_with_the_one_that_it_follows_however_soon_that_ends(engine, continues, is_early):
    engine.manual = True
    first = mn.Session("m").sweep("{{ x }}", {"x": [1, 2, 3]})

    def follow(template):
        check = {"expect": lambda reply, row: True}
        return first.then(template, **check) if continues else mn.Session("m").sweep(template, first, **check)

    second = follow("more") if is_early else None
    assert len(engine.calls) == 3
    engine.manual = False
    engine.calls[0].finish("fine")
    engine.calls[1].fail()
    engine.calls[2].say("half")
    first[2].cancel()
    table = (second or follow("{{ previous }}")).to_pandas()
    assert table.passed.tolist() == [True, False, None] and table.finish_reason[2] == "cancelled"
    assert "follows failed: It broke" in table.error[1] and len(engine.calls) == 4


def test_a_failed_reply_among_named_values_fails_only_its_row(engine):
    first = mn.Session("m").sweep("{{ x }}", {"x": ["a", "FAIL"]})
    assert mn.Session("m").sweep("{{ r }}", {"r": first}).to_pandas().error.notna().tolist() == [False, True]


def test_awaiting_a_sweep_lets_the_loop_run(engine):
    engine.manual = True
    runs = mn.Session("m").sweep("{{ x }}", {"x": [1]}, expect=lambda reply, row: True)

    async def main():
        asyncio.get_running_loop().call_soon(engine.calls[0].finish, "a")
        return await runs

    assert asyncio.run(main()) is runs and runs.done


def test_a_session_computes_only_the_rows_that_are_new(engine):
    session = mn.Session("m")

    def sent(values, **options):
        before = len(engine.calls)
        runs = session.sweep("{{ x }}", {"x": values}, **options)
        assert runs.to_pandas().reply.tolist() == values
        return [call.contents[-1] for call in engine.calls[before:]]

    assert sent(["a", "b"]) == ["a", "b"]
    assert sent(["b"]) == sent(["b", "a"], expect=lambda reply, row: True) == []
    assert sent(["c", "a", "b"]) == ["c"] and sent(["d", "d"]) == ["d", "d"]
    assert sent(["a"], max_tokens=9) == sent(["a"], system="s") == ["a"]
    assert sent(["a"], seed="random") == sent(["a"], seed="random") == ["a"]
    session.add("user", "new")
    assert sent(["a"]) == ["a"]
    assert session.sweep("a").to_pandas(details=True).time_to_first_token.isna().all()


def test_rows_are_computed_again_for_changed_files_and_a_new_recording_gains_them(engine, tmp_path):
    (tmp_path / "model").mkdir()
    (config := tmp_path / "model" / "config.json").write_text("{}")
    session, counts = mn.Session(tmp_path / "model"), []
    for change in (
        lambda: None,
        lambda: None,
        lambda: os.utime(config, (1, 1)),
        lambda: mn.record(tmp_path / "r.jsonl", mode="auto"),
    ):
        change()
        session.sweep("q").to_pandas()
        counts.append(len(engine.calls))
    assert counts == [1, 1, 2, 2] and '"q"' in (tmp_path / "r.jsonl").read_text()


def test_rows_behind_a_pending_turn_are_reused_only_if_it_says_the_same(engine):
    session, counts = mn.Session("m"), []
    for answer in ("same", "same", "other"):
        session.reset()
        engine.manual = True
        session.send("q")
        engine.manual, before = False, len(engine.calls)
        runs = session.sweep("row")
        engine.calls[-1].finish(answer)
        has_timing = runs.to_pandas(details=True).time_to_first_token.notna().all()
        counts.append((len(engine.calls) - before, has_timing))
    assert counts == [(1, True), (0, False), (1, True)]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_reply_that_its_schema_rejected_is_an_error_to_all_that_builds_on_it(engine, tmp_path, is_loaded):
    first = mn.Session("m").sweep("{{ x }}", {"x": ["1", "one"]}, schema={"type": "integer"})
    if is_loaded:
        first.save(tmp_path / "first.json")
        first = mn.Sweep.load(tmp_path / "first.json")
    for later in (first.then("Why?"), mn.Session("judge").sweep("{{ previous }}", first)):
        assert later[0].error is None and "does not validate" in str(later[1].error)
    assert first.confusion("x").loc["one", "(error)"] == 1
