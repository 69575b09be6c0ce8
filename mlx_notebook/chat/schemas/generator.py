"""Generating a type's JSON Schema, with the constraints that pydantic validates but omits from its own.

These rule out only replies that would not validate, except that a datetime must be written on a day within its bounds,
whatever its offset. Importing this module imports pydantic.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from mlx_notebook.chat.schemas import patterns
from mlx_notebook.chat.schemas.rewriting import add_pattern
from mlx_notebook.protocol.schema_tree import Schema

# Each bound, with whether values lie above it and whether they may equal it.
_BOUNDS = {"gt": (True, False), "ge": (True, True), "lt": (False, False), "le": (False, True)}
_FLOAT_DIGITS = 15  # pydantic reads a JSON number as a float, so only a string can hold more
_MAX_STEP_PLACES = 9  # llguidance has no finer multipleOf
# Longer numbers would overflow a timedelta.
_DURATION = "P([0-9]{1,6}[YMWD])*(T([0-9]{1,6}H)?([0-9]{1,7}M)?([0-9]{1,9}S)?)?"
_KEY_PATTERNS = {"int": patterns.INTEGER, "float": patterns.DECIMAL, "decimal": patterns.DECIMAL, "bool": "true|false"}


class EnforceableSchema(GenerateJsonSchema):
    """Each method takes pydantic's core schema of one kind of type."""

    def decimal_schema(self, schema: Any) -> Schema:
        # pydantic's own string is either free text or a pattern with look-ahead, depending on its version.
        number = next(each for each in super().decimal_schema(schema)["anyOf"] if each["type"] == "number")
        text: Schema = {"type": "string"}
        add_pattern(text, patterns.DECIMAL)
        for bound, above, inclusive in _bounds(schema):
            add_pattern(text, patterns.decimal_compared(Decimal(str(bound)), above, inclusive))
        if shapes := _decimal_shapes(schema.get("max_digits"), schema.get("decimal_places")):
            add_pattern(text, "|".join(_shaped_text(*shape) for shape in shapes))
            number["anyOf"] = [_shaped_number(*shape) for shape in shapes]
        return {"anyOf": [number, text]}

    def date_schema(self, schema: Any) -> Schema:
        result = super().date_schema(schema)
        for bound, above, inclusive in _bounds(schema):
            add_pattern(result, patterns.range_pattern(str(bound)[:10], above, inclusive))
        if side := schema.get("now_op"):
            add_pattern(result, patterns.range_pattern(str(date.today()), side == "future", inclusive=False))
        return result

    def datetime_schema(self, schema: Any) -> Schema:
        result = _zoned(super().datetime_schema(schema), schema, f"{patterns.DATE}T{patterns.NAIVE_TIME}")
        # Only the day is held to a bound, since the order within it depends on the reply's time zone.
        for bound, above, inclusive in _bounds(schema):
            if not (above or inclusive) and isinstance(bound, datetime):
                bound -= timedelta.resolution  # Nothing before a midnight falls on that midnight's day.
            add_pattern(result, patterns.range_pattern(str(bound)[:10], above, inclusive=True))
        if side := schema.get("now_op"):
            add_pattern(result, patterns.range_pattern(str(date.today()), side == "future", inclusive=True))
        return result

    def time_schema(self, schema: Any) -> Schema:
        result = _zoned(super().time_schema(schema), schema, patterns.NAIVE_TIME)
        for bound, above, _ in _bounds(schema):
            if isinstance(bound, time) and bound.tzinfo is None and not bound.microsecond:
                add_pattern(result, patterns.range_pattern(str(bound), above, inclusive=True))
        return result

    def timedelta_schema(self, schema: Any) -> Schema:
        result = super().timedelta_schema(schema)
        if result.get("format") == "duration":
            add_pattern(result, _DURATION)
        return result

    def complex_schema(self, schema: Any) -> Schema:
        result = super().complex_schema(schema)
        add_pattern(result, rf"{patterns.DECIMAL}(j|[+-][0-9]+(\.[0-9]+)?j)?")
        return result

    def url_schema(self, schema: Any) -> Schema:
        result = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            rest = r"//[A-Za-z0-9\[].*" if set(schemes) <= {"http", "https"} else ".+"
            add_pattern(result, f"({'|'.join(name.replace('+', '[+]') for name in schemes)}):{rest}")
        return result

    def set_schema(self, schema: Any) -> Schema:
        return self._as_list(super().set_schema(schema))

    def frozenset_schema(self, schema: Any) -> Schema:
        return self._as_list(super().frozenset_schema(schema))

    def dict_schema(self, schema: Any) -> Schema:
        result = super().dict_schema(schema)
        keys = schema.get("keys_schema", {})
        members = keys.get("expected") or [member.value for member in keys.get("members", ())]
        if "patternProperties" in result:
            result["additionalProperties"] = False
        elif members and all(isinstance(member, str | int) for member in members):
            result["propertyNames"] = {"enum": list(map(str, members))}
        elif pattern := _KEY_PATTERNS.get(keys.get("type")):
            result["propertyNames"] = {"pattern": patterns.anchored(pattern)}
        return result

    def tagged_union_schema(self, schema: Any) -> Schema:
        # The tag picks one member, so a reply need not fail the others, and llguidance could not always prove it does.
        return {"anyOf" if key == "oneOf" else key: value for key, value in super().tagged_union_schema(schema).items()}

    def _as_list(self, result: Schema) -> Schema:
        """No grammar can keep items from repeating. That does no harm here, since the set drops the repeats."""
        del result["uniqueItems"]
        items = result.get("items", {})
        if "$ref" in items:
            with suppress(KeyError):  # A recursive type is not defined yet, and is no enum.
                items = self.get_schema_from_definitions(items["$ref"]) or {}
        if members := items.get("enum"):
            result.setdefault("maxItems", len(members))  # This keeps a small model from repeating them for ever.
        return result


def _bounds(schema: Mapping[str, Any]) -> Iterator[tuple[Any, bool, bool]]:
    return ((schema[name], *sides) for name, sides in _BOUNDS.items() if schema.get(name) is not None)


def _zoned(result: Schema, schema: Mapping[str, Any], naive: str) -> Schema:
    """JSON Schema's formats for times demand an offset, which a naive type forbids."""
    if schema.get("tz_constraint") == "naive":
        del result["format"]
        add_pattern(result, naive)
    return result


def _decimal_shapes(digits: int | None, places: int | None) -> list[tuple[int | None, int]]:
    """Each way to share a Decimal's digits, as the most before its point and the most after it."""
    if digits is None:
        return [] if places is None else [(None, places)]
    return [(digits - after, after) for after in (range(digits + 1) if places is None else [min(places, digits)])]


def _shaped_text(before: int | None, after: int) -> str:
    whole = "0" if before == 0 else f"[0-9]{{1,{before or ''}}}"
    return rf"-?{whole}(\.[0-9]{{0,{after}}}0*)?"


def _shaped_number(before: int | None, after: int) -> Schema:
    result: Schema = {"multipleOf": float(f"1e-{after}")} if after <= _MAX_STEP_PLACES else {}
    if before is not None:
        limit = 10 ** min(before, _FLOAT_DIGITS)
        result |= {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
    return result
