"""`reply == label` gives the answer that was meant, or says that it cannot."""

import enum
from datetime import date

import pandas as pd
import pydantic
import pytest

import mlx_notebook as mn

Mood = enum.Enum("Mood", {"GOOD": "good", "BAD": "bad"})


class Visit(pydantic.BaseModel):
    days: list[int]


@pytest.mark.parametrize(
    ("text", "schema", "same", "different"),
    [
        ('"good"', {"type": "string"}, "good", "bad"),
        ('"good"', {"type": "string"}, '"good"', '"bad"'),
        ('"good"', {"type": "string"}, Mood.GOOD, Mood.BAD),
        ('"good"', pydantic.RootModel[str], "good", "bad"),
        ('"2020-01-02"', {"type": "string"}, date(2020, 1, 2), date(2020, 1, 3)),
        ('"2020-01-02"', {"type": "string"}, pd.Timestamp("2020-01-02"), pd.Timestamp("2020-01-03")),
        ("[1, [2]]", {"type": "array"}, (1, (2,)), (1, (2,), 3)),
        ("null", {"type": ["null", "integer"]}, None, 0),
        ("0", {"type": ["null", "integer"]}, 0, None),
        ('{"days": [1]}', Visit, {"days": (1,)}, {"days": [2]}),
    ],
)
def test_a_reply_with_a_schema_equals_its_data(engine, text, schema, same, different):
    reply = mn.Session("m").send(text, schema=schema)
    assert reply == same and reply != different


@pytest.mark.parametrize("label", [date(2020, 1, 2), (1, 2)])
def test_a_reply_with_no_schema_refuses_data_that_is_not_text(engine, label):
    with pytest.raises(mn.ChatError, match="A reply is text"):
        _ = mn.Session("m").send("2020-01-02") == label


def test_a_check_that_compares_its_reply_with_anything_else_has_an_error(engine):
    runs = mn.Session("m").sweep("{{ x }}", {"x": ["a"]}, expect=lambda reply, row: reply not in [type])
    assert runs.pass_rate == 0 and "never equals `type`" in runs.to_pandas().error[0]
