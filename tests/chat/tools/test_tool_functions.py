"""A Python function as a tool: what the model is told of it, and what it gets back."""

import asyncio
import dataclasses
import functools
import json
import re
import sqlite3
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import TYPE_CHECKING, Annotated, TypedDict

import numpy as np
import pandas as pd
import pydantic
import pytest
from PIL import Image
from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import Doc

import mlx_notebook as mn

if TYPE_CHECKING:
    from collections.abc import Sequence
    from uuid import UUID as Id


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


class Address(BaseModel):
    title: str


class Tree(BaseModel):
    branches: list["Tree"] = []


class Extra(TypedDict):
    gift: bool


def ship(
    day: date, size: Size, to: Address, /, json: Annotated[int, "How many."] = 1, note: str | None = None, *rest, **more
):
    """Ship a parcel.

    Never on a Sunday.
    """
    return f"{day:%A} {size.name} {to.title} {json} {note} {rest} {more}"


def call(tool, arguments="{}", name=None):
    (made,) = mn.Session().send(f"CALL {name or tool.__name__} {arguments}", tools=[tool]).tool_calls
    return made


def test_the_model_is_told_the_docstring_and_each_parameters_type(engine):
    mn.Session().send("Hi", tools=[ship])
    (spec,) = engine.calls[0].request.tools
    assert (spec.name, spec.description) == ("ship", "Ship a parcel.\n\nNever on a Sunday.")
    assert json.loads(spec.parameters) == {
        "type": "object",
        "properties": {
            "day": {"type": "string", "format": "date"},
            "size": {"type": "string", "enum": ["s", "l"]},
            "to": {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]},
            "json": {"type": "integer", "default": 1, "description": "How many."},
            "note": {"type": "string", "default": None, "nullable": True},
        },
        "required": ["day", "size", "to"],
    }


def shown(engine, tool):
    mn.Session().send("Hi", tools=[tool])
    return json.loads(engine.calls[-1].request.tools[0].parameters)["properties"]


def test_types_that_only_a_checker_imports_are_found(engine):
    def find(ids: "Sequence[Id]") -> "Nowhere": ...  # noqa: F821

    assert shown(engine, find) == {"ids": {"type": "array", "items": {"type": "string", "format": "uuid"}}}


@pytest.mark.parametrize(
    "default", [float("inf"), float("nan"), object(), pd.DataFrame({"a": [1]}), iter([1])], ids=type
)
def test_a_default_that_json_cannot_hold_is_not_shown_and_still_applies(engine, default):
    def get(limit: float = default):
        return limit is default

    assert shown(engine, get) == {"limit": {"type": "number"}} and call(get).result == "true"


@dataclasses.dataclass
class Parcel:
    """Note 1."""

    grams: Annotated[int, "Note 2."]
    fragile: bool = False
    """Note 3."""


def test_a_description_reaches_the_model_wherever_it_is_written(engine):
    def send(
        parcel: Annotated[Parcel, "Note 4."],
        tags: list[Annotated[str, "Note 5."]],
        speed: Annotated[int, Doc("Note 6.")] | None = None,
        cost: Annotated[int, "Note 7."] = Field(0, description="Note 8."),
    ): ...

    assert sorted(re.findall(r"Note (\d)", json.dumps(shown(engine, send)))) == list("12345678")


def test_a_parameter_may_have_an_alias_or_be_hidden(engine):
    def find(a: int = Field(3, alias="b"), c: SkipJsonSchema[int] = 4, weights: np.ndarray | None = None):
        return a + c

    assert list(shown(engine, find)) == ["b"] and call(find, '{"b": 1}').result == "5"


def test_a_class_is_described_by_its_own_docstring_alone(engine):
    class Weather(BaseModel):
        """Get the weather."""

    mn.Session().send("Hi", tools=[Weather])
    assert engine.calls[0].request.tools[0].description == "Get the weather."


def test_arguments_are_converted_before_the_call(engine):
    made = call(ship, '{"day": "2031-03-04", "size": "l", "to": {"title": "Dr"}, "json": "2"}')
    assert (made.name, made.result, made.error) == ("ship", "Tuesday LARGE Dr 2 None () {}", None)
    assert made.arguments == {"day": "2031-03-04", "size": "l", "to": {"title": "Dr"}, "json": "2"}


def test_bad_arguments_go_back_to_the_model_and_nothing_runs(engine):
    ran = []

    def pay(amount: int = Field(gt=0)):
        ran.append(amount)

    made = call(pay, '{"amount": -1, "to": "me"}')
    assert "amount: Input should be greater than 0" in made.error and "to: Extra inputs" in made.error
    assert engine.calls[1].contents[-1] == made.result == f"Error: {made.error}" and ran == []


@pytest.mark.parametrize("name", ["print", "__import__('os').getcwd()", "ship"])
def test_only_a_function_that_was_passed_can_run(engine, name):
    def clock():
        return "noon"

    assert call(clock, name=name).error == f"There is no tool {name!r}. The tools are clock."


@pytest.mark.parametrize("error", [KeyError("order"), SystemExit("order"), mn.ChatError("'order'")])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_is_the_result(engine, error, is_async):
    def fail():
        raise error

    async def fail_later():
        fail()

    made = call(fail_later if is_async else fail)
    assert made.error == f"{type(error).__name__}: {error}" and engine.calls[1].contents[-1] == f"Error: {made.error}"


def test_every_kind_of_callable_is_a_tool(engine):
    @dataclasses.dataclass
    class Counter:
        total: int = 0

        def add(self, amount: int):
            self.total += amount
            return self.total

        def __call__(self):
            return self.total

    async def double(number: "int"):
        await asyncio.sleep(0)
        return 2 * number

    def count(table: str, database: sqlite3.Connection):
        return f"{table} in {database}"

    first, second = Counter(), Counter(10)
    assert [call(each.add, '{"amount": 2}').result for each in (first, second, first)] == ["2", "12", "4"]
    assert (call(second, name="Counter").result, call(double, '{"number": 4}').result) == ("12", "8")
    fixed = functools.partial(count, database="shop")
    assert call(fixed, '{"table": "a"}', "count").result == "a in shop"
    assert "database: Extra" in call(fixed, '{"table": "a", "database": "bank"}', "count").error


def test_a_fixed_argument_stays_fixed_under_a_decorator(engine):
    def count(database: str):
        return database

    cached = functools.cache(functools.partial(count, database="shop"))
    assert call(cached, name="count").result == "shop" and call(cached, '{"database": "bank"}', "count").error


def test_equal_objects_are_different_tools_and_a_changed_annotation_counts(engine):
    @dataclasses.dataclass(frozen=True)
    class Reader:
        data: str = dataclasses.field(compare=False)

        def __call__(self, n: int = 0):
            return self.data

    assert [call(Reader(data), name="Reader").result for data in "ab"] == ["a", "b"]
    Reader.__call__.__annotations__["n"] = str
    assert call(Reader("c"), '{"n": "x"}', "Reader").result == "c"


def test_an_async_tool_may_wait_for_a_turn_that_has_async_tools(engine):
    async def inner():
        return "deep"

    async def outer():
        return call(inner).result

    assert call(outer).result == "deep"


def test_a_function_keeps_its_own_default_and_may_take_nested_types(engine):
    seen = []

    def note(tree: Tree, extra: Extra, log=seen, limit: int = Field(default=3)):
        log.append((tree, extra, limit))

    assert call(note, '{"tree": {"branches": [{}]}, "extra": {"gift": true}}').error is None
    assert seen == [(Tree(branches=[Tree()]), {"gift": True}, 3)]


class Product(pydantic.BaseModel):
    ratings: dict
    cost: int = pydantic.Field(exclude=True)


@dataclasses.dataclass
class Shelf:
    products: tuple
    secret: int = dataclasses.field(default=1, repr=False)


PRODUCT = Product(ratings={"mean": np.float32(4.5), "all": np.array([4, 5])}, cost=731)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"é": [1, None], "on": date(2031, 3, 4)}, '{"é": [1, null], "on": "2031-03-04"}'),
        (Address(title="Dr"), '{"title": "Dr"}'),
        (PRODUCT, '{"ratings": {"mean": 4.5, "all": [4, 5]}}'),
        ({"a": Shelf((PRODUCT,))}, '{"a": {"products": [{"ratings": {"mean": 4.5, "all": [4, 5]}}]}}'),
        (np.array([PRODUCT]), '[{"ratings": {"mean": 4.5, "all": [4, 5]}}]'),
        ([pd.NaT, pd.NA, np.nan], "[null, null, null]"),
        (bytearray(b"abc"), "abc"),
        (Product(ratings={"none": np.nan}, cost=1), '{"ratings": {"none": null}}'),
        (Product(ratings={"on": [pd.NaT, pd.NA, Decimal("NaN")]}, cost=1), '{"ratings": {"on": [null, null, null]}}'),
        ({"a": [{"b": (np.timedelta64("NaT"), Decimal("NaN"), np.ma.masked)}]}, '{"a": [{"b": [null, null, null]}]}'),
        (pd.array([1, None]), "[1, null]"),
        ({pd.NaT: 1, pd.Timestamp("2031-03-04"): 2, np.int64(5): 3}, '{"null": 1, "2031-03-04T00:00:00": 2, "5": 3}'),
        ({("a", np.int64(1)): 2}, '{"a,1": 2}'),
        (None, "null"),
        (pd.NaT, "null"),
        (b"\xff", "Error: The tool ran, but its result, of type bytes, cannot be given as text."),
        ({"b", "a"}, '["a", "b"]'),
        (pd.DataFrame({"n": range(100)}), "\n".join(["n", *map(str, range(100))])),
        ("half \ud83d", "half \ufffd"),
        ("x" * 10_001, "x" * 10_000 + "\n[This result was cut to its first 10,000 of 10,001 characters.]"),
        (object(), "Error: The tool ran, but its result, of type object, cannot be given as text."),
        (Image.new("RGB", (1, 1)), "Error: The tool ran, but its result, of type Image, cannot be given as text."),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_is_its_data_as_text(engine, value, text):
    def get():
        return value

    assert call(get).result == text == engine.calls[1].contents[-1]


def takes_a_table(name: str, table: pd.DataFrame): ...


def takes_the_unknown(thing: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [lambda: 1]}, "Write it with def"),
        ({"tools": ["ship"]}, "Python functions"),
        ({"tools": [{"type": "function"}]}, "A tool needs a name"),
        ({"tools": [takes_a_table]}, "takes table: pandas.*functools.partial"),
        ({"tools": [takes_the_unknown]}, "'Missing' is not defined"),
        ({"tools": [ship, functools.partial(ship, note="a")]}, "Two tools are named ship"),
        ({"tools": [ship] * 129}, "at most 128"),
        ({"require_tool": True}, "needs a tool"),
        ({"tools": [ship], "among": ["a"]}, "no tool could be called"),
        ({"tools": [ship], "require_tool": True, "prefill": "A"}, "Keep one"),
    ],
)
def test_a_bad_tool_is_refused_before_anything_is_sent(engine, options, words):
    with pytest.raises(mn.ChatError, match=words):
        mn.Session().send("Hi", **options)
    assert engine.calls == []
