import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pydantic
import pytest
from support.kernels import TESTS

import mlx_notebook as mn

FIXTURE = TESTS / "fixtures" / "sweep-v1.json"
CELLS = [
    *(
        "é\n\udc80",
        2**70,
        1.5,
        float("inf"),
        True,
        None,
        b"\xff",
        [1, (2, "3")],
        {"$date": {1: 2}},
        {1},
        frozenset("a"),
    ),
    *(date(2024, 1, 2), time(3, 4), timedelta(1, 2, 3), Decimal("1.10"), UUID(int=1), Path("a/b")),
    *(datetime(2024, 1, 2, tzinfo=zone) for zone in (None, UTC, ZoneInfo("Europe/Paris"))),
    *(pd.Timestamp("2024-01-02 03:04:05.000000006", tz="Asia/Tokyo"), pd.Timedelta(5), pd.Interval(0, 1.5)),
    *(pd.Period("2024-01-10", frequency) for frequency in ("M", "W", "Q-MAR")),
]
INDEXES = [
    pd.RangeIndex(2),
    pd.Index([7, 7], dtype="int32", name="id"),
    pd.Index([np.nan, 0.5]),
    pd.Index([pd.NA, 1], dtype="Int64"),
    pd.MultiIndex.from_tuples([("b", 2), ("a", 1)], names=["shop", 0]),
    pd.CategoricalIndex(["a", "b"]),
    pd.DatetimeIndex(["2024-01-01", "2024-07-01"], tz="Europe/Paris"),
    pd.DatetimeIndex(["2024-01-01", None]),
]


class Count(pydantic.BaseModel):
    n: pydantic.PositiveInt


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.json"


def reloaded(runs, path):
    runs.save(path)
    return mn.Sweep.load(path)


def test_a_loaded_sweep_reads_as_the_one_that_was_saved(engine, path):
    engine.manual = True
    runs = mn.Session("m", system="Be brief.").sweep(
        {"plain": "{{ x + '' }}"},
        pd.DataFrame({"x": ["a", "b", "c", "d", 5], "unused": 0}, index=list("vwxyz")),
        expect=lambda reply, row: (reply == "A", "why"),
        score={"length": lambda reply, row: len(reply.text)},
    )
    engine.calls[0].say("hm", thinking=True)
    engine.calls[0].finish("A")
    engine.calls[1].finish("B", "max_tokens")
    engine.calls[2].fail()
    runs.cancel()
    loaded = reloaded(runs, path)
    pd.testing.assert_frame_equal(loaded.to_pandas(details=True), runs.to_pandas(details=True), check_exact=True)
    assert repr(loaded) == repr(runs) and list(map(repr, loaded)) == list(map(repr, runs))
    for name in ("tokens", "prompt_ids", "thinking", "usage", "timing"):
        assert [getattr(reply, name) for reply in loaded] == [getattr(reply, name) for reply in runs]
    for name in ("index_names", "score_names", "warnings", "used_columns", "has_check", "columns"):
        assert getattr(loaded._run, name) == getattr(runs._run, name)
    assert loaded._run.outline.source["prompts"] == ["{{ x + '' }}"]
    for ours, theirs in zip(loaded._run.rows, runs._run.rows, strict=True):
        assert ours.turn is None and ours.inputs.input_key == theirs.inputs.input_key
        assert vars(ours.inputs) | {"contents": ()} == vars(theirs.inputs) | {"template": None, "contents": ()}
    text = path.read_text()
    loaded.save(path)
    assert path.read_text() == text and text.count("Be brief.") == 1


def test_common_cells_keep_their_type_and_others_become_text_with_a_warning(engine, path):
    loaded = reloaded(mn.Session("m").sweep("q", {"x": CELLS}), path)
    assert [repr(row.inputs.row["x"]) for row in loaded._run.rows] == list(map(repr, CELLS))
    assert not loaded._run.warnings
    with pytest.warns(UserWarning, match="type Fraction were saved as text"):
        loaded = reloaded(mn.Session("m").sweep("q", {"x": [Fraction(1, 3), Count(n=1)]}), path)
    assert loaded.to_pandas().x.tolist() == ["1/3", {"n": 1}]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
def test_the_index_survives(engine, path, index):
    table = pd.DataFrame({"word": ["b", "a"]}, index=index)
    results = reloaded(mn.Session("m").sweep("{{ word }}", table), path).to_pandas()
    table["reply"] = results.reply
    assert results.index.equals(index) and results.index.names == index.names and table.reply.tolist() == ["b", "a"]


def test_a_models_value_loads_as_its_fields_and_a_rejected_one_still_raises(engine, path):
    loaded = reloaded(mn.Session("m").sweep('{"n": {{ n }} }', {"n": [1, 0]}, schema=Count), path)
    assert loaded[0].value == {"n": 1} and loaded.to_pandas(expand=True).n[0] == 1
    with pytest.raises(mn.ChatError, match="does not validate"):
        _ = loaded[1].value


def test_a_loaded_sweep_can_be_continued(engine, path):
    mn.configure(model="then-default", system="Be brief.")
    runs = mn.Session().sweep("{{ x }}", {"x": ["a", "FAIL"]}).then("{{ previous }}!")
    runs.save(path)
    mn.configure(model="now-default", system=None)
    table = mn.Sweep.load(path).then("{{ previous }} {{ x }}").to_pandas()
    assert engine.calls[-1].contents == ["Be brief.", "a", "a", "a!", "a!", "a! a"]
    assert engine.calls[-1].request.model.name == "then-default" and "It broke" in table.error[1]


@pytest.mark.parametrize("text", ["a,b\n1,2\n", '{"format": "mlx_notebook.session"}', "[1]", "[" * 100_000])
def test_another_file_is_neither_loaded_nor_replaced(engine, path, text):
    path.write_text(text)
    with pytest.raises(mn.ChatError, match=r"Sweep\.save wrote"):
        mn.Sweep.load(path)
    for target in (path, path.parent):
        with pytest.raises(mn.ChatError, match="left alone"):
            mn.Session("m").sweep("q").save(target)
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.update(version=4), "format 4.*Upgrade"),
        (lambda file: file["rows"].pop(), "3 of its 4 rows"),
        (lambda file: file["rows"][1].update(passed="no"), 'row 1, is damaged \\("passed"'),
        (lambda file: file["rows"][1].update(scores={"logprob": float("nan")}), "cannot be nan"),
        (lambda file: file["rows"][2].pop("text"), "row 2, is damaged \\('text' is missing"),
        (lambda file: file["rows"][0].update(value={"$os.system": ["true"]}), "row 0, is damaged"),
        (lambda file: file["rows"][0].update(options=-1), "row 0, is damaged"),
    ],
)
def test_damage_is_reported_with_its_place(path, damage, message):
    damage(document := json.loads(FIXTURE.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(mn.ChatError, match=message):
        mn.Sweep.load(path)


@pytest.mark.slow
def test_a_file_of_version_1_loads_without_mlx():
    code = (
        "import sys, mlx_notebook as mn; runs = mn.Sweep.load(sys.argv[1]);"
        "print(runs, runs.to_pandas().reply.to_dict(), {'mlx', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", code, FIXTURE], capture_output=True, text=True, check=True).stdout
    assert printed == "<Sweep 4 rows, 75% passed> {7: 'bad', 3: 'bad'} set()\n"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_released_version_opens_whole_and_survives_a_save(path, version):
    """The expected values are what the release that wrote each file reads from it."""

    def read(runs):
        rows = json.loads(runs.to_pandas(details=True, expand=True).to_json(orient="records"))
        replies = [
            [reply.thinking, reply.prompt_ids, repr(reply.tokens), repr(reply.tool_calls), str(reply.error)]
            for reply in runs
        ]
        return {"rows": rows, "replies": replies}

    runs = mn.Sweep.load(TESTS / "fixtures" / f"sweep-v{version}.json")
    expected = json.loads((TESTS / "fixtures" / "sweep-contents.json").read_text())[str(version)]
    assert read(runs) == expected == read(reloaded(runs, path))


@dataclass(frozen=True)
class Entity:
    kind: str


def test_members_of_sets_and_keys_that_would_load_as_dicts_are_saved_as_text(engine, tmp_path):
    mn.Session("m").sweep("q", [{"found": {Entity("x")}, "counts": {(Entity("y"), 1): 2}}]).save(tmp_path / "s.json")
    with pytest.warns(match="saved as text"):
        row = mn.Sweep.load(tmp_path / "s.json").to_pandas().iloc[0]
    assert (row.found, row.counts) == ({"Entity(kind='x')"}, {"(Entity(kind='y'), 1)": 2})


def test_a_sweep_that_could_not_be_loaded_is_not_written(engine, tmp_path):
    with pytest.raises(mn.ChatError, match="cannot be saved"):
        mn.Session("m").sweep("q", [{Entity("x"): 1}]).save(tmp_path / "s.json")
    assert not (tmp_path / "s.json").exists()


def test_a_categorical_index_keeps_its_categories_and_their_order(engine, tmp_path):
    index = pd.CategoricalIndex(["low", "high"], categories=["low", "middle", "high"], ordered=True)
    mn.Session("m").sweep("{{ x }}", pd.DataFrame({"x": [1, 2]}, index)).save(tmp_path / "s.json")
    pd.testing.assert_index_equal(mn.Sweep.load(tmp_path / "s.json").to_pandas().index, index)
