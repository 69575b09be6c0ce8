"""A notebook's cell, and the calls of its last run."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mlx_notebook.chat.log.gaps import Gap, Reason
from mlx_notebook.chat.log.inputs import Digest, Input
from mlx_notebook.chat.log.operations import Call, CellStart, Item, Left, NotRun, Read, Saved
from mlx_notebook.notebook.cells import cell_source
from mlx_notebook.notebook.cells.links import Link, source_digest
from mlx_notebook.notebook.cells.marks import Mark
from mlx_notebook.store.memory import Memory


class View(Protocol):
    """The output that shows a call."""

    def set_mark(self, mark: Mark | None) -> None: ...

    def cleared(self) -> None:
        """Its cell is running again, so the page has removed it and must not get it back."""

    def reconcile(self, shown: Sequence[Mapping[str, Any]], is_new_page: bool) -> None:
        """Given what the page says that its cell shows, send the output again if the page has it wrong."""


@dataclass(eq=False)
class MagicCall(Call):
    """A call that has an output."""

    mark: Mark | None = None
    mark_when_sent: Mark | None = None
    link: Link | None = None
    view: View | None = None


@dataclass(eq=False)
class Cell:
    id: str
    source: str | None = None  # as it is on screen; None if the front end does not say
    ran_source: str | None = None  # of the run that made its calls
    last_run_failed: bool = False  # it raised before making any call, so the calls of the run before still stand
    number: int | None = None
    document: str | None = None
    deleted: bool = False  # it is kept all the same, since a deletion can be undone
    calls: tuple[Call, ...] = ()
    not_yet_replaced: tuple[MagicCall, ...] = ()  # its last run's calls, while it runs again
    # Python's calls from other cells or threads follow whichever cell then ended their session.
    python_calls_after: tuple[Call, ...] = ()
    # With no page to give the order, these are the cells with turns that it jumped over and that have not run since.
    skipped: tuple["Cell", ...] = ()
    memory: Memory = field(default_factory=Memory)
    left: Mapping[Input, Digest | None] = field(default_factory=dict)  # what its last run set or changed
    left_and_read: Mapping[Input, Digest | None] = field(default_factory=dict)  # the part that replies have read
    last_good_source: str | None = None  # the source of its last run that succeeded
    saved: tuple[Saved, ...] = ()  # the replies that it shows from an earlier kernel
    left_for_saved: frozenset[Input] = frozenset()  # what it had set for such replies below it

    def __setattr__(self, name: str, value: Any) -> None:
        """Every run reads every cell, so what is derived from the fields is cached until one is set."""
        self.clear_cache()
        self.__dict__[name] = value

    def clear_cache(self) -> None:
        self.__dict__.pop("items", None)
        self.__dict__.pop("all_calls", None)

    def __iter__(self) -> Iterator[Call]:
        return iter(self.all_calls)

    @functools.cached_property
    def all_calls(self) -> tuple[Call, ...]:
        return self.calls + self.not_yet_replaced + self.python_calls_after

    @property
    def magic_calls(self) -> list[MagicCall]:
        return [call for call in self if isinstance(call, MagicCall) and not call.by_python]

    def remove(self, unwanted: Callable[[Call], bool]) -> None:
        if any(map(unwanted, self)):
            self.calls = tuple(call for call in self.calls if not unwanted(call))
            self.not_yet_replaced = tuple(call for call in self.not_yet_replaced if not unwanted(call))
            self.python_calls_after = tuple(call for call in self.python_calls_after if not unwanted(call))

    @property
    def name(self) -> str:
        """What to call it, so that the user can find it."""
        words = cell_source.quote(self.source or self.ran_source or "")
        if self.deleted:
            return f'the deleted cell "{words}"'
        if self.number:
            return f'cell {self.number} ("{words}")'
        return f'the cell "{words}"'

    @property
    def has_changed(self) -> bool:
        """Whether its magics on screen are no longer the ones that made its calls."""
        if self.source == self.ran_source and not self.last_run_failed:
            return False
        if self.source is None or not (ran := cell_source.chat_part(self.ran_source or "")):
            return False
        return self.last_run_failed or cell_source.chat_part(self.source) != ran

    @functools.cached_property
    def items(self) -> tuple[Item, ...]:
        """Its part of the notebook's log."""
        skipped = tuple((cell, call) for cell in self.skipped for call in cell)
        saved = () if self.magic_calls else self.saved
        is_edited = self.has_changed or any(map(self._differs_from, saved))
        start = CellStart(self, self.document, is_edited, skipped)
        if self.deleted:
            return start, *(call for call in self if call.by_python)  # Python's calls outlast their cell.
        left = Left(self.left_and_read, self.left_for_saved if self.last_good_source is None else frozenset())
        own: tuple[Item, ...] = *self.calls, *saved, *self._not_run(), *self.not_yet_replaced
        return start, *own, *([left] if any(left) else []), *self.python_calls_after

    def _differs_from(self, saved: Saved) -> bool:
        return cell_source.is_chat_cell(source := self.source or "") and saved.link["source"] != source_digest(source)

    def _not_run(self) -> list[NotRun]:
        """What its source would do to sessions, unless its calls have done it."""
        if not (intents := cell_source.intents(self.source or "")):
            return []
        written = frozenset(call.session.name for call in self.magic_calls if not isinstance(call.operation, Read))
        if written and not self.has_changed:
            return []
        has_run = self.ran_source == self.source and not self.has_changed
        reason = Reason.RAISED if self.last_run_failed else Reason.RUN_AGAIN if has_run else Reason.NOT_RUN
        gaps = [(Gap(self, reason, each.is_turn, each.sets_system, each.gives_tools), each.session) for each in intents]
        return [NotRun(gap, session, written, has_run, bool(self.magic_calls or self.saved)) for gap, session in gaps]
