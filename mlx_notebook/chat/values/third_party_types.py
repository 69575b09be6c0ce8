"""Recognising the objects of libraries that a user may or may not have installed."""

from typing import Any

from mlx_notebook.protocol.errors import ChatError


def import_pandas(purpose: str) -> Any:
    try:
        import pandas
    except ImportError:
        raise ChatError(f"{purpose} needs pandas. Run `pip install pandas`.") from None
    return pandas


def is_from(value: Any, package: str, *classes: str) -> bool:
    """Whether the value is an instance of one of a package's classes. The package is not imported."""
    return any(c.__name__ in classes and c.__module__.partition(".")[0] == package for c in type(value).__mro__)
