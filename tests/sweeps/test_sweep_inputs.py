"""What a sweep makes of its inputs: wordings, indexes, keys and other libraries' values."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mlx_notebook as mn

WORDS = ["plum", "fig", "pear", "fig"]
INDEXES = {
    "shuffled": pd.Index([2, 0, 3, 1]),
    "named": pd.Index(list("dacb"), name="id"),
    "repeated": pd.Index([7, 7, 1, 7]),
    "levels": pd.MultiIndex.from_tuples([("b", 2), ("a", 1), ("b", 1), ("b", 2)], names=["shop", 0]),
    "times": pd.date_range("2024-03-30", periods=4, tz="Europe/Paris")[::-1],
    "missing": pd.Index([1.5, np.nan, 0.5, np.nan]),
    "categories": pd.CategoricalIndex(list("baab")),
    "tuples": pd.Index([(2, 1), (1, 2), (0, 0), (3, 3)], tupleize_cols=False),
    "periods": pd.period_range("2024-01", periods=4, freq="M")[::-1],
}


def sweep(*arguments, **options):
    runs = mn.Session("m").sweep(*arguments, **options)
    runs._run.wait()
    return runs


def inputs(runs):
    return [row.inputs for row in runs._run.rows]


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize(
    "each", [lambda t: t, lambda t: t.word, lambda t: {"word": t.word}], ids=["table", "series", "named"]
)
def test_results_keep_the_index_so_they_can_be_assigned_back(engine, index, each):
    table = pd.DataFrame({"word": WORDS}, index=index)
    runs = sweep("{{ word }}", each(table))
    kept = runs.to_pandas().index
    assert kept.equals(index) and (kept.dtype, kept.names) == (index.dtype, index.names)
    table["reply"] = runs.to_pandas().reply
    assert table.reply.tolist() == WORDS
    assert runs._run.index_names == list(index.names) and len(inputs(runs)[0].frame_index) == index.nlevels


def test_an_index_that_only_counts_is_not_shown_but_still_lines_variants_up(engine):
    table = pd.DataFrame({"word": WORDS})
    runs = sweep({"a": "{{ word }}", "b": "{{ word }}!"}, table)
    assert runs._run.index_names == []
    table["b"] = runs.to_pandas().query("prompt == 'b'").reply
    assert table.b.tolist() == [f"{word}!" for word in WORDS]


def test_a_series_keeps_its_index_beside_samples_or_a_longer_list_but_not_beside_a_table(engine):
    words = pd.Series(["a", "b"], index=[5, 3])
    assert sweep("{{ x }}", {"x": words}, samples=2, temp=1).to_pandas().index.tolist() == [5, 5, 3, 3]
    assert sweep("{{ x }}", {"y": range(3), "x": words}).to_pandas().index.tolist() == [5, 3] * 3
    assert sweep("q", [{"y": 1}]).then("{{ x }}", {"x": words}).to_pandas().index.tolist() == [0, 1]


def test_a_wording_that_fails_on_every_row_is_refused_rather_than_scored(engine):
    with pytest.raises(mn.ChatError, match="In the prompt 'typo': There is no variable 'txet'"):
        sweep({"fine": "{{ text }}", "typo": "{{ txet }}"}, {"text": ["a", "b"]})
    assert not engine.calls


def test_an_input_has_one_key_across_variants_samples_orders_and_libraries(engine):
    columns = {"word": WORDS, "n": [1, 2, 3, 2]}
    first = inputs(sweep(["{{ word }}", "{{ n }}"], pd.DataFrame(columns), samples=2, temp=1))
    keys = [each.input_key for each in first]
    assert len(set(keys)) == 3 and keys == [key for key in keys[::4] for _ in range(4)]
    other = pl.DataFrame(columns).select(pl.col("n").cast(float), "word").reverse()
    assert [each.input_key for each in inputs(sweep("{{ word }}", other))] == [keys[i] for i in (4, 8, 12, 0)]


@pytest.mark.parametrize(
    ("prompts", "labels"),
    [({"a": "A {{ x }}", "b": "B {{ x }}"}, ["a", "b"]), (["A {{ x }}", "B {{ x }}"], ["A {{ x }}", "B {{ x }}"])],
)
def test_prompts_are_variants_and_values_expand_only_once(engine, prompts, labels):
    runs = sweep(prompts, {"x": ["{{ 1 + 1 }}"]})
    assert (
        [row.prompt for row in runs._run.rows] == [reply.text for reply in runs] == ["A {{ 1 + 1 }}", "B {{ 1 + 1 }}"]
    )
    assert [(each.variant, each.variant_key) for each in inputs(runs)] == [
        ({"prompt": label}, (place,)) for place, label in enumerate(labels)
    ]
    assert not runs._run.warnings


def test_a_prompt_can_go_in_an_option_but_must_go_somewhere(engine):
    sweep("{{ x }}", {"x": [1]}, prompts=["Be {{ x }}", "Do {{ x }}"], system="{{ prompt }}")
    assert [call.contents for call in engine.calls] == [["Be 1", "1"], ["Do 1", "1"]]
    with pytest.raises(mn.ChatError, match="Nothing uses"):
        sweep("{{ x }}", {"x": [1]}, prompts=["a", "b"])


def test_a_column_named_prompt_stays_reachable_beside_prompts(engine):
    runs = sweep({"v": "Say {{ prompt }}"}, [{"prompt": "hi"}], expect=lambda reply, row: row["prompt"] == "hi")
    assert runs.to_pandas().iloc[0][["prompt_input", "prompt", "reply", "passed"]].tolist() == [
        "hi",
        "v",
        "Say hi",
        True,
    ]
    assert runs._run.used_columns == {"prompt", "prompt_input"}


@pytest.mark.parametrize(
    ("wording", "warns"),
    [
        ("Classify: {{ text }}", True),
        ("Classify: {{text|upper}}", True),
        ("Classify: {text}", True),
        ("Classify: {{ row['text'] }}", True),
        ('Reply as {"text": 1}, or \\frac{text}{2}, or {{ other }}', False),
    ],
)
@pytest.mark.parametrize("place", [{"template": "{{ p }}"}, {"template": "q", "system": "{{ p }}"}])
def test_a_variable_left_in_braces_is_warned_of(engine, recwarn, wording, warns, place):
    mn.Session("m").sweep(each={"text": ["a", "b"], "p": [wording]}, **place)
    assert [(str(each.message)[:9], each.filename) for each in recwarn] == [("In 2 rows", __file__)] * warns


def test_used_columns_are_those_of_the_prompt_options_check_and_scores(engine):
    table = [dict.fromkeys(["a", "b c", "d", "e", "f", "unused", 0], "1")]
    runs = sweep(
        "{{ a }} {{ row['b c'] }} {{ row[0] }} unused",
        table,
        system="{{ d }}",
        expect=lambda reply, row: bool(row["e"]),
        score={"s": lambda reply, row: len(row["f"])},
    )
    assert runs._run.used_columns == {"a", "b c", 0, "d", "e", "f"}
    assert sweep("{{ row }}", table)._run.used_columns == set(table[0])


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        (pd.DataFrame({"x": [np.array(["a", "b"])]}), ["a", "b"]),
        ({"x": np.array([[1, 2]])}, [1, 2]),
        ({"x": pl.Series([[1, 2]])}, [1, 2]),
        ([{"x": {"k": [np.int64(1), np.bool_(True)]}}], {"k": [1, True]}),
        ([{"x": np.float32("nan")}], None),
        ({"x": np.array(["2024-01-02"], dtype="datetime64[ns]")}, np.datetime64("2024-01-02", "ns")),
    ],
)
def test_rows_hold_pythons_own_values(engine, each, expected):
    seen = []
    sweep("q", each, expect=lambda reply, row: seen.append(row["x"]))
    assert repr(seen) == repr([expected])


def test_a_wording_that_an_f_string_took_the_braces_from_is_warned_of(engine):
    wordings = {"spaced": "Say { text }", "indexed": "Say { row['text'] }", "right": "Say {{ row['text'] }}"}
    with pytest.warns() as caught:
        mn.Session("m").sweep(wordings, [{"text": "a"}])
    said = " ".join(str(each.message) for each in caught)
    assert "the name text in braces" in said and "'indexed' uses none" in said and "'right'" not in said
    assert not mn.Session("m").sweep(["A", "B"], [{"text": "a"}], system="{{ text }}")._run.warnings


@pytest.mark.parametrize(("unit", "text"), [("D", "2020-01-02"), ("s", "2020-01-02T00:00:00")])
def test_numpys_dates_are_sent_as_they_print_and_can_be_saved(engine, tmp_path, unit, text):
    runs = mn.Session("m").sweep("on {{ x }}", {"x": np.array(["2020-01-02", "NaT"], f"datetime64[{unit}]")})
    runs.save(tmp_path / "runs.json")
    assert [reply.text for reply in runs] == [f"on {text}", "on"]
    assert mn.Sweep.load(tmp_path / "runs.json").then("{{ x }}")[0].text == text
