import random
import re

import pydantic
import pytest
from support.markup import parse, tags, text_of
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.notebook.views.as_sent import AsSent
from mlx_notebook.notebook.views.sweep_output import SweepOutput
from mlx_notebook.notebook.views.sweep_stream import SweepStream
from mlx_notebook.sweeps.results.table import SAVED_CHARACTERS


def numbered(count, **columns):
    return [{"n": n, **columns} for n in range(count)]


def sweep(template, each, **options):
    return mn.Session("m").sweep(template, each, **options)


def output_of(runs):
    return SweepOutput("s", runs._run, "markdown", AsSent())


def saved(runs):
    """The output's text, and its HTML as a tree."""
    runs._run.wait()
    data = output_of(runs).bundle().data
    return data["text/plain"], parse(data["text/html"])


def records(page):
    """The table's rows by column, with each cell opened."""
    header, *rows = (
        [text_of(cell if (whole := cell.find("details/div")) is None else whole) for cell in row]
        for row in page.iter("tr")
    )
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_two_variants_get_their_paired_result_in_a_sentence(engine):
    runs = sweep(
        {"old": "{{ n < 24 }}", "new": "{{ 11 <= n < 36 }}"}, numbered(60), expect=lambda r, _: r.text == "True"
    )
    text, page = saved(runs)
    lines = [
        "prompt=old: 40% passed (24 of 60; 95% interval 29% to 53%)",
        "prompt=new: 42% passed (25 of 60; 95% interval 30% to 54%)",
        "Against prompt=old, prompt=new fixed 12 rows and broke 11 of 60: +1.7 points (95% interval -14 to +17). "
        "That could be chance (p = 1.00).",
    ]
    assert text.split("\n")[1:4] == lines and lines[2] in text_of(page) and "overlap" not in text


def test_warnings_stand_above_the_rate_and_scores_have_intervals(engine):
    score = {"half": lambda reply, row: row["n"] / 2 if row["n"] else None}
    text, page = saved(sweep("{{ n }}", numbered(6), expect=lambda reply, row: None, score=score))
    for shown in (text, text_of(page)):
        order = (
            r"Warning: The check gave None.*0% passed.*mean half 1\.5 \(5 of 6 rows; 95% interval 0\.5184 to 2\.482\)"
        )
        assert re.search(order, shown, re.DOTALL)
    assert [row["half"] for row in records(page)] == ["", "0.5", "1", "1.5", "2", "2.5"]


def test_a_stopped_sweep_says_what_its_rate_covers(engine):
    engine.manual = True
    runs = sweep(["a{{ n }}", "b{{ n }}"], numbered(5), expect=lambda reply, row: True)
    for call in engine.calls[:4:2]:
        call.finish("x")
    runs.cancel()
    text, _ = saved(runs)
    assert "This covers 2 of 5 rows. The rest were stopped." in text and "Every row was stopped." in text
    assert "No input finished on both sides" in text


def test_one_failure_in_many_is_first_and_is_not_rounded_away(engine):
    text, page = saved(sweep("{{ n }}", numbered(300), expect=lambda reply, row: (row["n"] != 299, f"<{row['n']}>")))
    rows = records(page)
    assert rows[0] == {"row": "299", "n": "299", "reply": "299", "result": "fail", "why": "<299>"} and len(rows) == 50
    assert ">99% passed (299 of 300" in text
    assert all("failures first. Left out: 250 pass." in shown for shown in (text, text_of(page)))


def test_every_variant_and_kind_of_failure_is_among_the_saved_rows(engine):
    each = {"p": ["a", "b"], "n": range(100)}
    _, page = saved(sweep("{{ 'FAIL' if n == 99 else n }}", each, expect=lambda reply, row: False))
    kinds = [(row["p"], row["result"]) for row in records(page)]
    assert [kinds.count((p, result)) for p in "ab" for result in ("fail", "error")] == [24, 1, 24, 1]


@pytest.mark.parametrize("count", [2, 6])
def test_a_rejected_reply_is_an_error(engine, count):
    class Order(pydantic.BaseModel):
        n: pydantic.PositiveInt

    text, page = saved(sweep('{"n": {{ n }}}', numbered(count), schema=Order))
    assert f"{count - 1} done, 1 error." in text and "The reply does not validate" in text_of(page)


def test_the_index_and_every_used_column_are_shown(engine):
    import pandas as pd

    table = pd.DataFrame({f"c {column}": range(5) for column in range(12)} | {"reply": "mine"})
    table.index = pd.MultiIndex.from_product([["x"], list("abcde")], names=["shop", None])
    runs = sweep("{{ row['c 10'] }}", table, expect=lambda reply, row: row["c 11"] >= 0 and row["reply"] == "mine")
    text, page = saved(runs)
    shown = [f"c {column}" for column in (0, 1, 2, 3, 4, 10, 11)]
    assert list(records(page)[1]) == ["row", "shop", "index", *shown, "reply_input", "reply", "result"]
    assert records(page)[1]["index"] == "b" and "Not shown: 5 unused columns (c 5, c 6, c 7, c 8, c 9)." in text


@pytest.mark.parametrize("count", [1, 5])
def test_any_text_is_saved_whole_and_as_text(engine, count):
    start, story = "Read this message and classify it well. " * 9, "<script>x</script> and\n\n  more " * 20 + "END"
    prompts = [f"{start}Briefly: {{{{ story }}}}", f"{start}At length: {{{{ story }}}}"]
    text, page = saved(sweep(prompts, numbered(count, story=story), expect=lambda reply, row: (False, story + "!")))
    assert "prompt=#1 …it well. Briefly: {{ story }}: 0%" in text and "prompt=#2 …it well. At length" in text
    assert all(whole in shown for whole in (story + "!", *prompts) for shown in (text, text_of(page)))
    assert "Against the first variant, the second fixed 0 rows" in text
    assert "script" not in tags(page) and "details" in tags(page)


@pytest.mark.parametrize("count", [4, 60])
def test_the_longest_cells_are_cut_to_bound_the_output_and_say_so(engine, count):
    rows = [{"n": n, "page": f"{n} " + "x" * 200_000, "note": f"{n} " + "y" * 2000} for n in range(count)]
    text, page = saved(sweep("{{ note }}.", rows))
    for shown in (text, text_of(page)):
        assert 0.95 * SAVED_CHARACTERS < len(shown) < 1.2 * SAVED_CHARACTERS
        assert f"3 {'y' * 2000}." in shown and re.search(r"\[Not saved here: [\d,]+ more characters", shown)


def test_a_long_text_that_rows_share_is_saved_once(engine):
    _, page = saved(sweep("{{ n }}", numbered(50, page="x" * 100_000)))
    assert [row["page"] for row in records(page)] == ["x" * 100_000] + ["[The same as row 0, page.]"] * 49


def test_the_output_does_not_depend_on_the_order_in_which_rows_end(engine):
    engine.manual = True
    options = {"expect": lambda r, row: r.seed % 2 == 1, "score": {"s": lambda r, row: 0.1 * r.seed / row["n"]}}
    bundles = []
    for seed in (0, 1):
        runs = sweep(["a{{ n }}", "b{{ n }}"], numbered(3), samples=3, temp=1, **options)
        for call in random.Random(seed).sample(engine.calls[-18:], 18):
            call.finish(call.contents[-1])
        runs._run.wait()
        bundles.append(output_of(runs).bundle())
    assert bundles[0] == bundles[1] and "3 of 9 samples of 3 inputs" in bundles[0].data["text/plain"]


def test_a_live_view_is_sent_only_the_rows_in_view_and_a_keyframe_holds_the_same(engine):
    engine.manual = True
    mn.configure(max_batch=256)
    runs = sweep(["a{{ n }}", "b{{ n }}"], numbered(250), expect=lambda r, row: row["n"] > 0)
    stream, shown, sent = SweepStream(output_of(runs), ""), {}, 0
    for count, call in enumerate(engine.calls, 1):
        call.finish("x")
        eventually(lambda: runs._run.ledger.ended == count)  # noqa: B023
        shown |= (delta := stream.delta(last=False))
        sent += "table" in delta
    runs._run.wait()
    shown |= stream.delta(last=True)
    assert shown["table"].count("<tr>") == 1 + 50 and sent < 150 and stream.whole() == shown | {"cards": []}
    assert "fixed 0 rows and broke 0 of 250" in shown["rates"]


def test_the_live_view_says_that_a_row_loops_until_that_row_ends(engine):
    engine.manual = True
    stream, wakings = SweepStream(output_of(sweep("{{ n }}", numbered(40))), ""), []
    stream.watch(lambda: wakings.append(1))
    with pytest.warns(RuntimeWarning, match="loop"):
        for _ in range(400):
            engine.calls[5].say("ha ")
    assert wakings and "fallen into a loop" in stream.delta(last=False)["status"]["notice"]
    engine.calls[5].finish()
    assert stream.delta(last=False)["status"]["notice"] == ""
