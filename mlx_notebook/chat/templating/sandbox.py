"""Jinja's sandbox, for the templates of a frozen prompt, whose file may have come from anyone."""

import builtins
from collections.abc import Callable
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace

# Methods of these touch nothing outside the value. Those of a path, a table or an image can read and write files.
_HARMLESS = (str, Number, list, tuple, dict, set, frozenset, date, time, timedelta, LoopContext, Cycler, Namespace)
_FUNCTIONS = (
    *("abs", "all", "any", "bool", "chr", "enumerate", "float", "int", "len", "list", "max", "min", "ord"),
    *("repr", "reversed", "round", "set", "sorted", "str", "sum", "tuple", "zip"),
)


class Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return super().is_safe_attribute(obj, attr, value) and (isinstance(obj, _HARMLESS) or not callable(value))


def _only_callable(function: Callable[..., Any]) -> Callable[..., Any]:
    """It has none of the function's attributes, since `str.format` would get around the sandbox."""
    return lambda *arguments, **keywords: function(*arguments, **keywords)


BUILTINS = {name: _only_callable(getattr(builtins, name)) for name in _FUNCTIONS}
