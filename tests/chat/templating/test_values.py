"""A prompt or a flag gets a value's data, whole, or an error that names the value."""

import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib
import types

import attrs
import datasets
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import scipy.sparse

import mlx_notebook as mn
from mlx_notebook.chat.templating.render import render, render_option

LONG = list(range(2000))
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Holder:
    data: object


class Model(pydantic.BaseModel):
    name: str


class Named:
    def __repr__(self):
        return "Named(1)"


class Spoken:
    def __str__(self):
        return "Spoken aloud"


class Verse(list):
    def __str__(self):
        return " / ".join(self)


class Secretive(pydantic.BaseModel):
    data: object
    cost: int = pydantic.Field(repr=False)


class Opaque:
    pass


class Dataset:
    def __len__(self):
        return 9

    def __repr__(self):
        return "Dataset(num_rows=9)"


@pytest.mark.parametrize(
    "value",
    [
        pd.Index(LONG),
        pd.array(LONG),
        pd.Categorical(LONG),
        np.array(LONG),
        range(2000),
        datasets.Dataset.from_dict({"n": LONG})["n"],
        dict.fromkeys(LONG).keys(),
        [np.int64(n) for n in LONG],
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_array_is_rendered_as_its_whole_list(value):
    assert render("{{ v }}", {"v": value}) == str(LONG)


@pytest.mark.parametrize(
    "source",
    [
        "{{ a | title }}",
        "{{ a | replace('x', 'y') }}",
        "{{ [a, a] | join('; ') }}",
        "{{ '%s' % a }}",
        "{{ '%s' | format(a) }}",
        "{{ '{}'.format(a) }}",
        "{{ '{x}'.format(x=a) }}",
        "{{ str(a) }}",
        "{{ holder }}",
        "{{ ordered }}",
        "{{ pair }}",
        "{{ frame }}",
        "{{ polars }}",
    ],
)
def test_an_array_stays_whole_however_it_becomes_text(source):
    array = np.array(LONG)
    inside = {"holder": Holder(array), "ordered": collections.OrderedDict(k=array), "pair": Pair(array, 1)}
    inside |= {"frame": pd.DataFrame({"v": [array]}), "polars": pl.DataFrame({"v": [array]})}
    assert str(LONG) in render(source, {"a": array, **inside})


@pytest.mark.parametrize(
    "value",
    [
        Holder(1),
        Model(name="x"),
        Pair(1, 2),
        Spoken(),
        attrs.make_class("Point", ["x"])(1),
        Verse("ab"),
        collections.Counter("aab"),
        datetime.date(2030, 1, 2),
        decimal.Decimal("1.50"),
        enum.Enum("Colour", "RED").RED,
        pathlib.PurePosixPath("a/b"),
        np.float32(0.1),
        np.True_,
        pd.Timestamp("2030-01-02"),
        ValueError("why"),
        {"text": "<b> at 0x1"},
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_prints_its_data_looks_as_it_prints(value):
    assert render("{{ v }}", {"v": value}) == str(value)


def test_within_a_container_no_address_and_no_hidden_field_shows():
    assert render("{{ [v] }}", {"v": Spoken()}) == "['Spoken aloud']"
    excluding = pydantic.create_model("Item", name=str, cost=(int, pydantic.Field(exclude=True)))(name="a", cost=731)
    assert "731" not in render("{{ v }} {{ table }}", {"v": excluding, "table": pd.DataFrame({"v": [excluding]})})
    assert render("{{ v }}", {"v": Secretive(data=np.float64(1), cost=731)}) == "{'data': 1.0}"


def test_a_set_has_the_same_order_in_every_process():
    assert render("{{ v }}", {"v": set("dbca")}) == "{'a', 'b', 'c', 'd'}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ input }}", "There is no variable 'input'"),
        ("{% if id %}x{% endif %}", "There is no variable 'id'"),
        ("{{ license }}", "There is no variable 'license'"),
        ("{{ text.strip }}", "`strip` is a function, not data. Call it, as strip()"),
        ("{{ row.values }}", 'write row["values"]'),
        ("{{ df.head }}", "`head` is a function"),
        ("{{ len(text) }} {{ len }}", "`len` is a function"),
        ("{{ Model }}", "`Model` is code"),
        ("{{ thing }}", "`thing` prints as a description of itself"),
        ("{{ {'k': [thing]} | upper }}", "`thing` prints as a description"),
        ("{{ dataset }}", "`dataset` prints as a description"),
        ("{{ named }}", "`named` prints as a description"),
        ("{{ sparse }}", "`sparse` prints as a description"),
        ("{{ pdf }}", "`pdf` is bytes that are not an image"),
        ("{{ df.assign(b=pdf) }}", "is bytes that are not an image"),
        ("{{ df.assign(b=thing) }}", "`thing` prints as a description"),
        ("{{ lazy }}", "`lazy` prints as a description"),
        ("{{ df.groupby('a') }}", "type DataFrameGroupBy"),
        ("{{ [text] | map('upper') }}", "is an iterator"),
        ("{{ range(10 ** 12) }}", "where the limit is"),
    ],
)
def test_what_is_not_data_is_refused_by_name(source, message):
    variables = {"text": "t", "row": {"values": 1}, "df": pd.DataFrame({"a": [1]}), "Model": Model}
    variables |= {"thing": Opaque(), "dataset": Dataset(), "lazy": pl.LazyFrame({"a": [1]})}
    variables |= {"named": Named(), "sparse": scipy.sparse.eye(99).tocsr(), "pdf": b"%PDF-1.7"}
    with pytest.raises(mn.ChatError) as raised:
        render(source, variables)
    assert message in str(raised.value)


def test_builtins_still_work_as_functions_and_yield_to_a_variable():
    assert render("{{ sorted(v, key=len) }} {{ str.upper(id) }}", {"v": ["bb", "a"], "id": "x"}) == "['a', 'bb'] X"


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["bad", "good"]),
        pd.Series(["bad", "good", "bad"]).unique(),
        pd.Series(["bad", "good"], name="label"),
        pd.Categorical(["bad", "good"]),
        pd.Index(["bad", "good"]),
        pl.Series(["bad", "good"]),
        {"good", "bad"},
        {"bad": 0, "good": 1},
        {"bad": 0, "good": 1}.keys(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_collection_gives_a_repeatable_option_its_items(engine, labels):
    assert render_option("{{ labels }}", {"labels": labels}, repeats=True) == ["bad", "good"]
    mn.Session("m").send("q", choice=labels)
    assert [(type(each), each) for each in engine.calls[0].request.options.choice] == [(str, "bad"), (str, "good")]


def test_a_lone_expression_may_hold_braces_and_a_missing_value_is_never_text():
    assert render_option("{{ {'a': 1} }}", {}, True) == ["a"]
    assert render_option("{{ v }}", {"v": np.float64("nan")}, False) == []
    with pytest.raises(mn.ChatError, match="missing value"):
        render_option("{{ v }}", {"v": pd.Series(["a", None])}, True)


def test_numpys_numbers_and_booleans_act_as_pythons(engine):
    arguments = {"n": np.int64(2), "on": np.True_}
    mn.Session("m").send("q", top_k=np.int64(3), temp=np.float32(0.5), think=np.False_, template_arg=arguments)
    options = engine.calls[0].request.options
    assert (options.top_k, options.temp) == (3, 0.5)
    assert options.template_args == {"enable_thinking": False, "thinking": False, "n": 2, "on": True}


@pytest.mark.parametrize(
    "expression",
    [
        "'x {}'.format(v)",
        "by_place.format(v)",
        "by_name.format(**named)",
        "by_name.format_map(named)",
        "percent % v",
        "'%(v)s' | format(v=v)",
        "[v] | join(d=' ')",
        "[named] | join(' ', attribute='v')",
        "space",
    ],
)
def test_no_way_of_formatting_cuts_an_array(expression):
    v = pd.Index(LONG).astype(str)
    formats = {"by_place": "{}", "by_name": "{v!s}", "percent": "%s"}
    values = {"v": v, "named": {"v": v, "unused": len}, "space": types.SimpleNamespace(v=v)}
    assert "'1000'" in render(f"{{{{ {expression} }}}}", formats | values)
