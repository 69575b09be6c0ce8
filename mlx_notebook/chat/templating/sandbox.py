"""Jinja's sandbox, for the templates of a frozen prompt, whose file may have come from anyone."""

import builtins
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler

# These types' own methods touch nothing outside the value. One that a subclass adds may write a file, as NumPy's do.
_HARMLESS = (
    *(str, int, float, Decimal, list, tuple, dict, set, frozenset, datetime, date, time, timedelta),
    *(LoopContext, Cycler),
)
_FUNCTIONS = (
    *("abs", "all", "any", "bool", "chr", "enumerate", "float", "int", "len", "list", "max", "min", "ord"),
    *("repr", "reversed", "round", "set", "sorted", "str", "sum", "tuple", "zip"),
)


class Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_harmless = not callable(value) or any(isinstance(obj, kind) and hasattr(kind, attr) for kind in _HARMLESS)
        return is_harmless and super().is_safe_attribute(obj, attr, value)


def _only_callable(function: Callable[..., Any]) -> Callable[..., Any]:
    """It has none of the function's attributes, since `str.format` would get around the sandbox."""
    return lambda *arguments, **keywords: function(*arguments, **keywords)


BUILTINS = {name: _only_callable(getattr(builtins, name)) for name in _FUNCTIONS}
