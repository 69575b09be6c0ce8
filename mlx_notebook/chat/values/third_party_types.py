"""Recognising the objects of libraries that a user may or may not have installed."""

from typing import Any


def is_from(value: Any, package: str, *classes: str) -> bool:
    """Whether the value is an instance of one of a package's classes. The package is not imported."""
    return any(c.__module__.partition(".")[0] == package and c.__name__ in classes for c in type(value).__mro__)
