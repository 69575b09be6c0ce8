"""Keeping a template that came from a file away from everything but its row and what the file holds."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from mlx_notebook.chat.values.lookups import listener

Included = dict[str, str | bytes]  # each file's text, or its bytes if it is an image, by its name in the template


class Confinement(NamedTuple):
    included: Included
    image_files: frozenset[str]  # the only files that may be read: those that the caller's own fields name


confinement: ContextVar[Confinement | None] = ContextVar("confinement", default=None)


@contextmanager
def confined(included: Included, fields: Mapping[Any, Any]) -> Iterator[None]:
    """Templates run in the sandbox meanwhile. They read no variable of the notebook's, so no listener hears of them."""
    markers = confinement.set(Confinement(included, frozenset(_names_in(fields)))), listener.set(None)
    try:
        yield
    finally:
        confinement.reset(markers[0])
        listener.reset(markers[1])


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _names_in(item)
