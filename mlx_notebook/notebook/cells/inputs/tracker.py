"""Noting what each cell leaves in the notebook's variables, files and defaults."""

import inspect
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from mlx_notebook.chat.log.inputs import UNSET, Digest, Input, Reading
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.notebook.cells.cell import Cell
from mlx_notebook.notebook.cells.cell_source import is_chat_cell
from mlx_notebook.notebook.cells.inputs.assignments import assigned_by, stored_by
from mlx_notebook.notebook.cells.inputs.observer import DEFAULTS, Observer, file_digest
from mlx_notebook.notebook.cells.inputs.value_digest import SMALL, Inspection
from mlx_notebook.notebook.cells.order import CellOrder


class _Current(NamedTuple):
    cell: Cell  # the one that left it
    digest: Digest | None


class Tracker:
    """Only the thread that runs cells calls it."""

    def __init__(self, runtime: Runtime, order: CellOrder, on_outcome: Callable[[], None]) -> None:
        """`on_outcome` is called when a reply or a sweep ends that is in a variable which others read."""
        self._on_outcome = on_outcome
        self._observer, self._lock, self._order = Observer(runtime), runtime.history_lock, order
        self._current: dict[Input, _Current] = {}
        self._to_watch: deque[Input] = deque()

    @property
    def namespace(self) -> dict[str, Any]:
        return self._observer.namespace

    def attach(self, namespace: dict[str, Any]) -> None:
        self._observer.namespace = namespace
        self.look_between_cells()
        self.watch(DEFAULTS)

    def watch(self, sources: Iterable[Input]) -> None:
        """Follow these from now on, since a reply reads them."""
        for source in {_observed(each) for each in sources} - self._observer.watched:
            if self._observer.watch(source):
                self._correct(source)
            for cell in self._order:
                if source in cell.left:
                    self._set_left(cell, cell.left)

    def look_between_cells(self) -> None:
        """Notice what an editor, a widget or a thread has changed."""
        self.watch([self._to_watch.popleft() for _ in range(len(self._to_watch))])
        for source in set.union(*self._observer.look()):
            self._correct(source)
            if source.kind == "file":
                self.take_as_given(source)

    def look_after(self, cell: Cell, source: str, succeeded: bool, used_by_tools: Collection[str] = ()) -> None:
        """Note what a run of this source has left."""
        is_python = not is_chat_cell(source)
        named = self.reached_from(re.findall(r"\w+", source)) if is_python else set()
        plainly = assigned_by(source) if is_python and succeeded else set()
        assigned, changed = self._observer.look({*named, *used_by_tools}, plainly)
        left = assigned | changed
        # A chat cell's tools and templates change state, but only its -o defines anything.
        defined = (assigned | {each for each in changed if each.name in named}) if is_python else assigned
        defined = {each for each in defined if is_python or self._holds_a_reply(each)}
        # A change such as `items.sort()` cannot be seen a second time, but the cell still makes it.
        is_same = source == cell.last_good_source
        still_set = named if is_same else stored_by(source) if is_python else set()
        again = {_observed(each) for each in cell.left if each.name in still_set or (is_same and each.kind == "file")}
        left, defined = left | again, defined | again
        left |= {Input("definition", each.name) for each in defined if each.kind == "variable"}
        digests = {each: self._observer.seen[_observed(each)].digest for each in left}
        self._current |= {each: _Current(cell, digest) for each, digest in digests.items()}
        cell.last_good_source = source if succeeded else cell.last_good_source
        self._set_left(cell, digests if succeeded else {**cell.left, **digests})

    def read(self, source: Input, by_python_cell: bool) -> Reading | None:
        """What a reply finds in a source now. None if the running cell itself has set it."""
        observer, observed = self._observer, _observed(source)
        if observer.is_assigned(observed):
            return None
        self.watch([source])
        # In a Python cell, a change in place may be the cell's own.
        is_small = 0 < observer.seen[observed].cost <= SMALL
        if is_small and not by_python_cell and observer.has_changed_in_place(observed):
            self._correct(observed)
        return self.peek(source)

    def read_from_another_thread(self, file: Input) -> Reading:
        self._to_watch.append(file)
        return Reading(file, file_digest(file.name))

    def peek(self, source: Input) -> Reading:
        """What the kernel holds in a source that is watched, and which cell left it."""
        cell, digest = self._current.get(source, _Current(self._order.top, UNSET))  # Only a tool has set it.
        return Reading(source, digest or UNSET, None if cell is self._order.top else cell)

    def seen(self, name: str) -> Inspection:
        return self._observer.seen.get(Input("variable", name), Inspection(None))

    def reached_from(self, names: Iterable[str]) -> set[str]:
        """These names, and the variables that the notebook's functions among them are known to read."""
        reached, new = set[str](), set(names)
        while new:
            reached |= new
            new = {each for name in new & self.namespace.keys() for each in self.seen(name).names} - reached
        return reached

    def take_as_given(self, file: Input) -> None:
        """Where no cell above a reply writes this file, what counts is what it holds now."""
        self._set_left(top := self._order.top, {**top.left, file: self._current[file].digest})

    def _holds_a_reply(self, source: Input) -> bool:
        return bool((digest := self._observer.seen[source].digest) and digest.outcomes)

    def _correct(self, source: Input) -> None:
        """A change that no cell made counts for the cell that last set the source."""
        digest, sources = self._observer.seen[source].digest, [source]
        if source.kind == "variable":
            known, value = self._current.get(Input("definition", source.name)), self.namespace.get(source.name)
            # %autoreload changes a module's functions between cells.
            if not (known and known.digest) or (inspect.isfunction(value) and value.__globals__ is not self.namespace):
                sources.append(Input("definition", source.name))
        for each in sources:
            cell = self._current[each].cell if each in self._current else self._order.top
            self._current[each] = _Current(cell, digest)
            if each in cell.left or cell is self._order.top:
                self._set_left(cell, {**cell.left, each: digest})

    def _set_left(self, cell: Cell, left: Mapping[Input, Digest | None]) -> None:
        watched = {each: digest for each, digest in left.items() if _observed(each) in self._observer.watched}
        with self._lock:
            cell.left, cell.left_and_read = left, watched
        for digest in filter(None, watched.values()):
            for feed in filter(None, (outcome.running for outcome in digest.outcomes)):
                feed.when_done(self._on_outcome)


def _observed(source: Input) -> Input:
    return Input("variable", source.name) if source.kind == "definition" else source
