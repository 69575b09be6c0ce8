import numpy as np
import pandas as pd
import polars as pl
import pytest

import mlx_notebook as mn
from mlx_notebook.chat.templating.render import render, single_brace_hint


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ a + len(word) }}", "10"),
        ("{{ word }} {# no #} ${#a[@]}", "{{ a }} {# no #} ${#a[@]}"),
        ("  {% for i in range(2) %}\n- {{ i }}\n  {% endfor %}\nend", "- 0\n- 1\nend"),
        ("{{ '<b>' }}", "<b>"),
    ],
)
def test_values_expand_once_and_the_rest_is_text(source, expected):
    assert render(source, {"a": 3, "word": "{{ a }}"}) == expected


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_and_series_render_whole_as_csv(frame):
    table = frame({"n": range(500), "t": ["a,b"] * 500})
    assert render("{{ table }}", {"table": table}).split("\n") == ["n,t", *(f'{n},"a,b"' for n in range(500))]
    assert render("{{ table['n'] }}", {"table": table}).split("\n") == ["n", *map(str, range(500))]


def test_a_meaningful_index_and_a_long_array_are_kept():
    assert render("{{ s }}", {"s": pd.Series([1], index=["x"])}) == "x,1"
    assert render("{{ a }}", {"a": np.arange(5000)}) == str(list(range(5000)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ tiket }}", "Did you mean ticket?"),
        ("{{ [tiket] }}", "Did you mean ticket?"),
        ("a\n{{ 1 +", "Line 2 is not valid Jinja"),
        ("{{ 1 / 0 }}", "ZeroDivision"),
    ],
)
def test_mistakes_are_explained(source, message):
    with pytest.raises(mn.ChatError) as raised:
        render(source, {"ticket": 1})
    assert message in str(raised.value)


@pytest.mark.parametrize("source", ["{{ r }}", "{{ r | upper }}", "{{ r.text }}"])
def test_a_reply_is_waited_for_and_a_cancelled_one_is_an_error(engine, source):
    engine.pause = 0.01
    assert render(source, {"r": mn.Session("m").send("A B")}) == "A B"
    engine.pause, engine.manual = 0, True
    cancelled = mn.Session("m").send("q")
    cancelled.cancel()
    with pytest.raises(mn.ChatError, match="cancelled"):
        render(source, {"r": cancelled})


def test_single_braces_get_a_hint_only_around_a_variable():
    assert "{{ a }}" in single_brace_hint("See {a}.", {"a": 1})
    for source in ("{b}", "{{a}}", r"\frac{a}{a}", "${a}", "x^{a}", '{"a": 1}'):
        assert single_brace_hint(source, {"a": 1}) == ""


def test_frames_and_replies_stay_whole_inside_filters_and_containers(engine):
    engine.pause = 0.01
    session = mn.Session("m")
    variables = {"t": pd.Series({404: 3, 500: 9}), "r": session.send("a b"), "s": session.sweep("{{ x }}", {"x": [1]})}
    source = "{{ 'T:' ~ t }} {{ t | indent(1) }} {{ {'k': [r]} }} {{ s }}"
    assert render(source, variables) == "T:404,3\n500,9 404,3\n 500,9 {'k': ['a b']} ['1']"
