"""Templates, expressions and images report here what they look up, so that a notebook knows what a reply read."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Protocol


class Listener(Protocol):
    def names(self, text: str, names: Iterable[str], flag: str = "") -> None:
        """This template, or this flag's expression, is about to read these variables."""

    def file(self, name: str) -> None:
        """This file is about to be read."""


listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def note_names(text: str, names: Iterable[str], flag: str = "") -> None:
    if listening := listener.get():
        listening.names(text, names, flag)


def note_file(name: str) -> None:
    if listening := listener.get():
        listening.file(name)
