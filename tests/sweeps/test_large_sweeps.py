"""Rows that are made after the sweep has begun, and read back from its store."""

import gc
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import pydantic
import pytest
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.api.sweep import SweepWarning, rows_of
from mlx_notebook.protocol import images
from mlx_notebook.store.runs import own_database
from mlx_notebook.sweeps.inputs.snapshots import frozen
from mlx_notebook.sweeps.rows import stored_rows
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.running import run

LATE = 1_200  # more than are made before a sweep begins


def release(engine):
    engine.manual = False
    for call in list(engine.calls):
        call.echo(0)


def stopped(runs):
    runs.cancel()
    eventually(lambda: runs.done)
    return runs


def set_pandas(table):
    table.loc[:, "n"] = -1


def set_polars(table):
    table[LATE - 1, "n"] = -1


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (pd.DataFrame, set_pandas),
        (pl.DataFrame, set_polars),
        (datasets.Dataset.from_list, lambda table: table.set_transform(lambda batch: {"n": [-1]})),
        (list, lambda table: table[-1].update(n=-1)),
        (lambda rows: {"n": np.arange(len(rows))}, lambda grid: grid["n"].fill(-1)),
    ],
    ids=["pandas", "polars", "datasets", "dicts", "numpy"],
)
def test_late_rows_have_the_table_the_files_and_the_defaults_of_the_start(engine, tmp_path, monkeypatch, make, change):
    monkeypatch.chdir(tmp_path)
    Path("note.txt").write_text("old")
    engine.manual, table = True, make([{"n": n} for n in range(LATE)])
    runs = mn.Session("m").sweep("{% include 'note.txt' %} {{ n }}", table)
    change(table)
    Path("note.txt").write_text("new")
    mn.configure(system="new")
    monkeypatch.chdir("/")
    release(engine)
    assert runs.to_pandas().reply.tolist() == [f"old {n}" for n in range(LATE)]
    assert {len(call.contents) for call in engine.calls} == {1}


def test_binding_a_name_again_does_not_change_a_running_check(engine):
    notebook = {"__name__": "__main__"}
    exec(
        "limit, calls = 9, 0\ndef under(n): return n < limit\ndef check(reply, row): return under(row['n']) and later",
        notebook,
    )
    exec("def counted(reply, row):\n    global calls\n    calls += 1", notebook)
    engine.manual = True
    runs = mn.Session("m").sweep("{{ n }}", {"n": range(3)}, expect=notebook["check"], score={"c": notebook["counted"]})
    notebook |= {"limit": 0, "later": True}
    release(engine)
    assert (runs.pass_rate, notebook["calls"]) == (1, 3)


def test_a_late_row_that_cannot_be_read_has_that_error(engine):
    table = datasets.Dataset.from_dict({"n": range(LATE)})
    table.set_transform(lambda batch: {"n": [n // (n < LATE - 1) for n in batch["n"]]})
    errors = mn.Session("m").sweep("{{ n }}", table).to_pandas().error.dropna()
    assert errors.index.tolist() == [LATE - 1] and "cannot be read (ZeroDivisionError" in errors.iloc[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda cell: pd.DataFrame({"t": [cell]}),
        lambda cell: pd.Series([cell]),
        lambda cell: np.array([cell, None], object),
    ],
)
def test_a_snapshot_copies_the_lists_within_cells(make):
    copied = frozen(make(cell := ["old"]))
    cell[0] = "new"
    assert np.asarray(copied).ravel()[0] == ["old"]


def test_a_million_rows_begin_with_few_of_them_made_and_stop_at_once(engine):
    engine.manual = True
    runs = mn.Session("m").sweep("{{ a }} {{ b }}", {"a": range(500_000), "b": ["x", "y"]}, expect=lambda *_: True)
    assert len(runs) == 1_000_000 and len(rows_of(runs).open_rows) <= LATE
    for call in engine.calls[:10]:
        call.finish("x")
    assert repr(stopped(runs)).endswith("999,990 stopped, 100% passed of the other 10>")
    assert runs[-1].finish_reason == "cancelled"


def test_a_grid_past_the_limit_is_refused(engine):
    with pytest.raises(mn.ChatError, match="5,000,000"):
        mn.Session("m").sweep("{{ a }}{{ b }}", {"a": range(10**6), "b": range(6)})
    with pytest.raises(mn.ChatError, match="5,000,000"):
        mn.Session("m").sweep("{{ a }}", {"a": range(10**30)})


def test_a_comparison_that_is_stopped_early_has_pairs(engine):
    engine.manual = True
    table = [{"n": n} for n in range(100)]
    runs = mn.Session("m").sweep(["a{{ n }}", "b{{ n }}"], table, expect=lambda reply, row: reply.text[0] == "b")
    for call in engine.calls[:27]:
        call.echo(0)
    assert stopped(runs).compare().fixed == 13


def test_rows_read_from_disk_are_as_those_in_memory(engine, monkeypatch):
    class Answer(pydantic.BaseModel):
        n: int

    def frame():
        table = pd.DataFrame({"n": [1, 2, 3], "thing": [marker, None, (1, "x")]}, index=list("abc"))
        options = {"schema": Answer, "expect": lambda reply, row: (1 / (reply.value.n - 2) > 0, "why")}
        runs = mn.Session("m").sweep('why ||| {"n": {{ n }}}', table, system="s" * 2000, **options)
        frame = runs.to_pandas(details=True, expand=True)
        assert runs[0].value == Answer(n=1) and runs[0].thinking == "why"
        assert (
            runs.then("more").to_pandas().reply.tolist() == ["more"] * 3 and engine.calls[-1].contents[0] == "s" * 2000
        )
        return frame.drop(columns=[name for name in frame if "second" in name or "time" in name])

    marker = object()
    in_memory = frame()
    monkeypatch.setattr(stored_rows, "IN_MEMORY_WEIGHT", 0)
    monkeypatch.setattr(own_database, "IN_MEMORY_BYTES", 0)
    pd.testing.assert_frame_equal(frame(), in_memory)


def test_a_large_sweep_holds_no_row_and_its_statistics_read_none(engine, monkeypatch):
    def rows_alive():
        gc.collect()
        return sum(type(each) is SweepRow for each in gc.get_objects())

    table, before = [{"n": n} for n in range(1600)], rows_alive()
    runs = mn.Session("m").sweep(["a{{ n }}", "b{{ n }}"], table, expect=lambda reply, row: reply.text[0] == "b")
    assert runs.pass_rate == 0.5
    engine.calls.clear()
    assert rows_alive() < before + 100
    monkeypatch.setattr(stored_rows.StoredRows, "row", None)
    assert runs.summary().pass_rate.tolist() == [0, 1] and runs.compare().difference == 1


def test_an_image_is_decoded_late_and_once_for_all_its_variants(engine, tmp_path, monkeypatch):
    def counted(file, name):
        decoded.append(name)
        return from_file(file, name)

    paths = [str(tmp_path / f"{n}.png") for n in range(40)]
    for shade, path in enumerate(paths):
        PIL.Image.new("L", (8, 8), shade).save(path)
    decoded, from_file, engine.manual = [], images.from_file, True
    monkeypatch.setattr(images, "from_file", counted)
    mn.configure(max_batch=2)
    runs = mn.Session("m").sweep(list("abc"), [{"path": path} for path in paths], images="{{ path }}")
    assert len(decoded) < 10
    release(engine)
    assert len(runs.to_pandas()) == 120 and sorted(decoded) == sorted(paths)
    assert len({id(call.request.messages[0].images[0].png) for call in engine.calls}) == 40


def test_stop_ends_a_sweep_whose_check_hangs_and_its_late_verdict_changes_nothing(engine, monkeypatch):
    def check(reply, row):
        if row["n"] == 3:
            entered.set()
            resume.wait()
        return True

    monkeypatch.setattr(run, "GRACE_SECONDS", 0.05)
    entered, resume = threading.Event(), threading.Event()
    runs = mn.Session("m").sweep("{{ n }}", {"n": range(5)}, expect=check)
    assert entered.wait(20)
    frame = stopped(runs).to_pandas()
    resume.set()
    assert frame.passed.tolist() == [True, True, True, None, None] and frame.reply.tolist() == list("01234")
    pd.testing.assert_frame_equal(runs.to_pandas(), frame)


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, GeneratorExit, "its own sweep", "unprintable"])
def test_nothing_that_a_check_does_hangs_a_sweep(engine, kind):
    class Unprintable(Exception):
        def __str__(self):
            raise SystemExit

    def check(reply, row):
        if kind == "its own sweep":
            return runs.pass_rate
        raise Unprintable if kind == "unprintable" else kind

    engine.manual = True
    runs = mn.Session("m").sweep("{{ n }}", {"n": range(2)}, expect=check)
    release(engine)
    eventually(lambda: runs.done)
    assert runs.to_pandas().error.notna().all()


@pytest.mark.parametrize(
    ("template", "advice"),
    [
        ("{{ Order Text }}", 'Write row["Order Text"].'),
        ("{{ order_text }}", 'Write row["Order Text"].'),
        ("{{ row['order text'] }}", 'Write row["Order Text"].'),
        ("{{ qty }}", ""),
    ],
)
def test_an_error_about_a_column_lists_them(engine, template, advice):
    with pytest.raises(mn.ChatError) as raised:
        mn.Session("m").sweep(template, [{"Order Text": "a", "n": 1}])
    assert f"{advice} The sweep's columns are 'Order Text', 'n'." in str(raised.value)
    assert "--raw" not in str(raised.value) and "quit" not in str(raised.value)


def test_a_dict_of_columns_says_that_it_made_a_grid(engine):
    columns = datasets.Dataset.from_dict({"text": list("abc"), "label": list("xyz")})[:2]
    with pytest.warns(SweepWarning) as caught:
        runs = mn.Session("m").sweep("{{ text }}", columns)
    assert "every combination" in str(caught[0].message) and "4 rows (a grid of 2 text × 2 label)" in repr(runs)
