"""Python types as schemas: what the grammar allows validates, and what validates is allowed."""

import dataclasses
import datetime as dt
import enum
import itertools
import json
import operator
import random
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

import mlx_notebook as mn
from mlx_notebook.chat.schemas import patterns
from mlx_notebook.chat.schemas.reading import read_schema
from mlx_notebook.protocol.grammar import JSON_STYLE
from mlx_notebook.protocol.key import describe

BYTES = LLTokenizer("byte")
TODAY = dt.date.today()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Post(BaseModel, extra="forbid"):
    by: Literal["post"] = "post"
    urgent: bool


class Relay(BaseModel, extra="forbid"):
    by: Literal["relay"] = "relay"
    then: "Annotated[Post | Relay, Field(discriminator='by')]"


@dataclasses.dataclass
class Point:
    ok: bool
    colour: Colour


class Inner(TypedDict):
    ok: bool


class Outer(TypedDict):
    inner: Inner | None
    colour: NotRequired[Colour]


def matcher_for(schema):
    read = read_schema(schema)
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(read.enforced or read.text, defaults=JSON_STYLE))
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()


def random_reply(matcher, chance):
    matcher, reply = matcher.deep_copy(), bytearray()
    while True:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256]).tolist()
        if matcher.is_accepting() and (not allowed or chance.random() < 0.3):
            return reply.decode()
        closers = [byte for byte in allowed if byte in b'"]}']
        reply.append(chance.choice(closers if closers and chance.random() < 0.3 else allowed))
        matcher.consume_token(reply[-1])


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Annotated[Decimal, Field(ge=0)], ["12.5", '"12.50"'], ['"$12"', '""', '"-1"']),
        (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], ["-999.99", '"0.10"'], ["1000", '"1.001"']),
        (Annotated[Decimal, Field(max_digits=3, le=50)], ["0.123", '"49.9"'], ["1.234", '"50.1"']),
        (dt.date, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"']),
        (dt.time, ['"23:59:59.5Z"'], ['"23:59:60Z"']),
        (dt.datetime, ['"2024-01-31T10:00:00+01:00"'], ['"2024-04-31T10:00:00Z"']),
        (pydantic.AwareDatetime, ['"2024-01-31T10:00:00Z"'], ['"2024-01-31T10:00:00"']),
        (pydantic.NaiveDatetime, ['"2024-01-31T10:00:00"'], ['"2024-01-31T10:00:00Z"']),
        (pydantic.PastDate, [f'"{TODAY - dt.timedelta(1)}"'], [f'"{TODAY + dt.timedelta(1)}"']),
        (pydantic.FutureDate, [f'"{TODAY + dt.timedelta(2)}"'], [f'"{TODAY}"']),
        (pydantic.PastDatetime, ['"2001-01-01T00:00:00Z"'], ['"2999-01-01T00:00:00Z"']),
        (pydantic.FutureDatetime, ['"2999-01-01T00:00:00Z"'], ['"2001-01-01T00:00:00Z"']),
        (Annotated[dt.date, Field(gt=dt.date(2020, 5, 9))], ['"2020-05-10"'], ['"2020-05-09"']),
        (dt.timedelta, ['"P1DT2H"', '"PT86400S"'], ['"P9999999999D"']),
        (pydantic.UUID4, ['"12345678-1234-4234-8234-123456789abc"'], ['"12345678-1234-1234-8234-123456789abc"']),
        (Path, ['"a/b.txt"'], ["1"]),
        (set[int], ["[1, 2]"], ['["a"]']),
        (frozenset[Colour], ['["blue", "red"]'], ['["red", "red", "red"]']),
        (dict[int, bool], ['{"-3": true}'], ['{"a": true}']),
        (dict[Colour, bool], ['{"blue": true}'], ['{"green": true}']),
        (dict[dt.date, bool], ['{"2024-01-01": true}'], ['{"today": true}']),
        (
            Relay,
            ['{"by": "relay", "then": {"by": "post", "urgent": true}}'],
            ['{"by": "relay", "then": {"urgent": true}}'],
        ),
        (list[Point], ['[{"ok": true, "colour": "red"}]'], ['[{"ok": true, "colour": "red", "more": 1}]']),
        (Outer, ['{"inner": null}', '{"inner": {"ok": true}, "colour": "red"}'], ["{}"]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value)[:40],
)
def test_the_grammar_allows_what_the_type_validates(kind, good, bad):
    matcher, parse, chance = matcher_for(kind), read_schema(kind).parser.model_validate_json, random.Random(0)
    assert [text for text in good + bad if allows(matcher, text)] == good
    for text in good + [random_reply(matcher, chance) for _ in range(15)]:
        parse(text)


def test_a_decimal_in_a_string_is_compared_by_its_value():
    texts = ["0", "0.0", "0.04", "0.05", "0.5", "1", "9.99", "10", "10.0", "10.01", "12", "12.5", "12.50", "13", "100"]
    texts += [f"-{text}" for text in texts[2:]]
    sides = {(1, 0): operator.gt, (1, 1): operator.ge, (0, 0): operator.lt, (0, 1): operator.le}
    for bound, (side, holds) in itertools.product(map(Decimal, texts), sides.items()):
        pattern = patterns.decimal_compared(bound, *side)
        assert [t for t in texts if re.fullmatch(pattern, t)] == [t for t in texts if holds(Decimal(t), bound)]


def test_the_value_is_of_the_type_that_was_given(tiny, tmp_path):
    session = mn.Session(tiny)
    assert isinstance(session.send("Hi", schema=Point).value.colour, Colour)
    (post,) = session.send("Hi", schema=Annotated[list[Post], Field(min_length=1, max_length=1)]).value
    assert isinstance(post, Post)
    assert session.send("Hi", schema=Inner).value in ({"ok": True}, {"ok": False})
    assert isinstance(session.send("Hi", schema=pydantic.TypeAdapter(pydantic.NaiveDatetime)).value, dt.datetime)


def test_a_sweep_expands_typed_fields_and_saves_them(engine, tmp_path):
    @dataclasses.dataclass
    class Bill:
        total: Decimal
        due: dt.date
        tags: set[str]

    text = '{"total": "12.50", "due": "2024-02-29", "tags": ["a"]}'
    runs = mn.Session("m").sweep("{{ text }}", {"text": [text]}, schema=Bill)
    fields = {"total": Decimal("12.50"), "due": dt.date(2024, 2, 29), "tags": {"a"}}
    assert runs.to_pandas().value[0] == Bill(**fields)
    runs.save(tmp_path / "runs.json")
    for each in (runs, mn.Sweep.load(tmp_path / "runs.json")):
        assert each.to_pandas(expand=True).iloc[0][list(fields)].to_dict() == fields


def test_a_models_recording_key_holds_pydantics_own_schema(engine):
    model = pydantic.create_model("Bill", total=(Decimal, ...), due=(dt.date, ...))
    mn.Session("m").send("q", schema=model)
    request = engine.calls[0].request
    assert request.options.enforced_schema
    assert describe(request)["options"] == {"schema": json.dumps(model.model_json_schema())}


def test_a_field_that_json_cannot_hold_is_named(engine):
    class Lock:
        pass

    door = dataclasses.make_dataclass("Door", [("name", str), ("lock", Lock)])
    house = dataclasses.make_dataclass("House", [("doors", list[door])])
    job = pydantic.create_model("Job", name=(str, ...), run=(Callable[[], int], ...))
    for kind, field in ((house, "doors.lock"), (list[job], "run"), (job, "run")):
        with pytest.raises(mn.ChatError, match=f"for the field '{field}'"):
            mn.Session("m").send("q", schema=kind)
    assert not engine.calls


def test_a_field_that_no_grammar_can_hold_is_named(tiny):
    rule = pydantic.create_model("Rule", name=(str, ...), matches=(re.Pattern, ...))
    reply = mn.Session(tiny).send("Hi", schema=pydantic.create_model("Rules", rules=(list[rule], ...)))
    assert "for the field 'rules.matches': Unknown format: regex" in str(reply.error) and not reply.tokens


def test_only_types_need_pydantic(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert mn.Session("m").send("1", schema={"type": "integer"}).value == 1
    with pytest.raises(mn.ChatError, match="pip install pydantic"):
        mn.Session("m").send("[]", schema=list[complex])


@pytest.mark.parametrize(
    ("field", "allowed", "forbidden"),
    [
        ({"properties": {"a": {"type": "integer"}}}, ['{"a": 1}'], ["5"]),
        ({"items": {"properties": {"a": {"type": "integer"}}}}, ['[{"a": 1}]'], ["5", "[5]"]),
        ({"type": ["object", "null"], "allOf": [{"properties": {"a": {"const": 1}}}]}, ["null", '{"a": 1}'], ["5"]),
        ({"type": "string", "nullable": True}, ["null", '"a"'], ["5"]),
        ({"type": "string", "enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
        ({"$ref": "#/$defs/number", "nullable": True}, ["null", "5"], ['"a"']),
        ({"type": "string", "nullable": False}, ['"a"'], ["null"]),
    ],
)
def test_a_dicts_field_means_what_its_writer_would_expect(field, allowed, forbidden):
    definitions = {"number": {"type": "integer"}}
    matcher = matcher_for({"type": "object", "properties": {"f": field}, "required": ["f"], "$defs": definitions})
    assert [text for text in allowed + forbidden if allows(matcher, f'{{"f": {text}}}')] == allowed


def test_a_typed_dict_keeps_its_pydantic_config():
    class Short(TypedDict):
        word: str

    Short.__pydantic_config__ = {"str_to_upper": True}
    assert read_schema(Short).parser.model_validate_json('{"word": "a"}') == {"word": "A"}
