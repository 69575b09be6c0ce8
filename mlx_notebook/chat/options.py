"""Options as users give them, checked and converted. Text from a command line is accepted for any of them."""

import json
import math
import numbers
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from mlx_notebook.protocol.errors import ChatError, did_you_mean, one_line
from mlx_notebook.protocol.request import Options

Check = Callable[[Any], Any]
STICKY = ("model", "revision", "adapter_path", "system")
ALIASES = {"temperature": "temp"}
MAX_SEED = 2**63 - 1


def number(low: float, high: float = math.inf, *, above: bool = False, whole: bool = False) -> Check:
    kind = "a whole number" if whole else "a number"
    bounds = f"above {low}" if above else f"of {low} or more"
    if high < MAX_SEED:
        bounds = f"above {low} and at most {high}" if above else f"from {low} to {high}"

    def check(value: Any) -> float:
        if isinstance(value, str):
            value = _parse_number(value)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        in_range = is_number and low <= value <= min(high, MAX_SEED) and not (above and value == low)
        if not in_range or (whole and value != int(value)):
            raise ValueError(f"{kind} {bounds}")
        return int(value) if whole else float(value)

    return check


def _parse_number(text: str) -> float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def name(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a name or a path")
    return os.fspath(value)


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _texts(value: Any) -> tuple[str, ...]:
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) and item for item in values):
        raise ValueError("text that is not empty")
    return tuple(sorted(values)) if isinstance(value, set | frozenset) else values


def _choices(value: Any) -> tuple[str, ...]:
    if not (choices := _texts(value)):
        raise ValueError("at least one text")
    return choices


def _seed(value: Any) -> int | str:
    try:
        return value if isinstance(value, str) and value == "random" else number(0, MAX_SEED, whole=True)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or random") from None


def _template_args(value: Any) -> dict[str, Any]:
    try:
        if not isinstance(value, Mapping):
            value = dict(map(_key_and_value, _texts(value)))
        return dict(json.loads(json.dumps(dict(value), allow_nan=False)))
    except (TypeError, ValueError):
        raise ValueError("KEY=VALUE, with a value that JSON can hold") from None


def _key_and_value(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not (equals and key.isidentifier()):
        raise ValueError(pair)
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def _schema(value: Any) -> Any:
    if not (isinstance(value, Mapping) or (isinstance(value, type) and hasattr(value, "model_json_schema"))):
        raise ValueError("a JSON Schema dict or a pydantic model class")
    return value


CHECKS: dict[str, Check] = {
    "model": name,
    "revision": name,
    "adapter_path": name,
    "system": text,
    "temp": number(0),
    "top_p": number(0, 1, above=True),
    "top_k": number(0, whole=True),
    "min_p": number(0, 1),
    "repetition_penalty": number(0, above=True),
    "max_tokens": number(1, whole=True),
    "stop": _texts,
    "seed": _seed,
    "prefill": text,
    "think": switch,
    "no_think": switch,
    "template_arg": _template_args,
    "schema": _schema,
    "regex": text,
    "choice": _choices,
}


def check_value(key: str, value: Any, check: Check) -> Any:
    try:
        return check(value)
    except ValueError as error:
        raise ChatError(f"{key} must be {error}, not {value!r:.80}.") from None


def checked(given: Mapping[str, Any], checks: Mapping[str, Check] = CHECKS) -> dict[str, Any]:
    """The options that were given a value, under their main names."""
    result = {}
    for key, value in given.items():
        key = ALIASES.get(key, key)
        if key not in checks:
            advice = did_you_mean(key, checks) or f" The options are {', '.join(checks)}."
            raise ChatError(f"There is no option {key!r}.{advice}")
        if value is not None:
            result[key] = check_value(key, value, checks[key])
    if result.pop("no_think", False):
        if result.get("think"):
            raise ChatError("think and no_think contradict each other. Keep one.")
        result["think"] = False
    return result


@dataclass(frozen=True)
class Resolved:
    options: Options
    random_seed: bool
    schema_class: Any  # the pydantic model, if one was given


def resolve(given: Mapping[str, Any]) -> Resolved:
    """Checked options in the form that a back end takes."""
    if len(constraints := [key for key in ("schema", "regex", "choice") if key in given]) > 1:
        raise ChatError(f"{' and '.join(constraints)} cannot both constrain one reply. Keep one.")
    values = {field.name: given[field.name] for field in fields(Options) if field.name in given}
    # Templates differ in what they call it.
    thinking = dict.fromkeys(("enable_thinking", "thinking"), given["think"]) if "think" in given else {}
    values["template_args"] = {**thinking, **given.get("template_arg", {})}
    if random_seed := given.get("seed") == "random":
        values["seed"] = secrets.randbelow(2**31)
    schema = given.get("schema")
    schema_class = schema if isinstance(schema, type) else None
    if schema is not None:
        try:
            values["schema"] = json.dumps(schema.model_json_schema() if schema_class else dict(schema))
        except Exception as error:
            raise ChatError(f"The schema cannot be written as JSON: {one_line(error)}. Simplify it.") from None
    return Resolved(Options(**values), random_seed, schema_class)
