"""Objects of libraries that users may or may not have."""

from typing import Any


def is_from(value: Any, package: str, *classes: str) -> bool:
    """Recognises pandas, polars and NumPy objects without importing them."""
    return any(c.__module__.partition(".")[0] == package and c.__name__ in classes for c in type(value).__mro__)
