"""Collecting what one call of a magic reads, as its templates and expressions report it."""

import builtins
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_notebook.chat.log.inputs import Input, Reading
from mlx_notebook.chat.templating.render import is_template
from mlx_notebook.chat.turn import Turn
from mlx_notebook.chat.values.lookups import listener
from mlx_notebook.notebook.cells.cell_source import is_chat_cell
from mlx_notebook.notebook.cells.inputs.assignments import stored_by
from mlx_notebook.notebook.cells.inputs.observer import DEFAULTS
from mlx_notebook.notebook.cells.inputs.tracker import Tracker
from mlx_notebook.notebook.cells.inputs.value_digest import LARGEST, digest_value

MAX_FILES = 1_000  # Each is looked at before and after every cell.
_TAKE_CODE = ("--tool", "--schema", "--expect", "--score")
_TAGS = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_COLUMN = re.compile(r"""\[\s*(?:"([^"]*)"|'([^']*)')\s*\]|\.(\w+)\b(?!\()""")
_BRACKETS = re.compile(r"\[[^\[\]()]*\]|\([^\[\]()]*\)")
_ROW_CHOICES = re.compile(r"(\.(head|tail|sample|iloc|loc)\b|\s)*")


class Reads:
    """A `Listener`. With no tracker, as in a terminal, it notes nothing."""

    def __init__(self, tracker: Tracker | None = None, cell_source: str = "") -> None:
        self._by_python_cell = not is_chat_cell(cell_source)
        # These are the names that no cell above gives it, such as a loop's variable or a sweep's columns.
        self.hidden: set[Any] = set(stored_by(cell_source)) if self._by_python_cell else set()
        self.used_by_tools: set[str] = set()
        # The columns that a sweep uses of the tables that it goes through, or None if it uses whole rows.
        self.swept_columns: Callable[[], Collection[str] | None] = lambda: None
        self._tracker = tracker
        self._readings: dict[Input, Reading | None] = {}
        self._columns: dict[Input, set[str] | None] = {}  # None for the whole value
        self._swept: set[Input] = set()
        self._noted: set[tuple[str, str]] = set()
        self._files = 0
        self._tools: set[int] = set()
        self._is_open = False
        self._late: list[Reading] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        marker, self._is_open = listener.set(self), True
        try:
            yield
        finally:
            listener.reset(marker)

    def close(self, files_go_on: bool) -> list[Reading]:
        """What was read. Tools run later, in copies of this context, and what they look up is not noted.

        With `files_go_on`, the list gains the files that a sweep's later rows read.
        """
        readings = sorted(map(self._with_columns, filter(None, self._readings.values())), key=_is_of_a_file)
        self._is_open, self._late = False, readings if files_go_on else None
        return readings

    def names(self, text: str, names: Iterable[str], flag: str = "") -> None:
        if not (self._tracker and self._is_open) or (text, flag) in self._noted:
            return
        self._noted.add((text, flag))
        code = "\n".join(_TAGS.findall(text)) if is_template(text) and flag in ("", "--expect", "--score") else text
        for name in sorted(self._of_the_notebook(names)):
            self._tracker.watch([Input("variable", name)])
            seen = self._tracker.seen(name)
            # Calling the user's code, or a method of an object such as a client, may change its state.
            is_called = (seen.has_code or seen.is_partial) and re.search(rf"\b{name}(\.\w+)*\(", code)
            self._read(source := Input("definition" if flag in _TAKE_CODE or is_called else "variable", name))
            for use in re.finditer(rf"(?<![\w.]){name}\b", code):
                self._note_use(source, code[use.end() :], seen.digest.columns if seen.digest else {}, flag)
            self._read_definitions(seen.names)
            path = self._tracker.namespace.get(name)
            if issubclass(type(path), Path) and re.search(rf"\b{name}\.read_(text|bytes)\(", code):
                self.file(str(path))

    def file(self, name: str) -> None:
        if not self._tracker or (source := Input("file", name)) in self._readings or self._files >= MAX_FILES:
            return
        self._files += 1
        if self._is_open:
            self._read(source)
        elif self._late is not None:
            self._readings[source] = reading = self._tracker.read_from_another_thread(source)
            self._late.append(reading)

    def turn(self, turn: Turn) -> None:
        """Note the defaults that apply to it, and what its tools read, which may be those of an earlier turn."""
        if not self._tracker:
            return
        for source in DEFAULTS:
            if source.name not in turn.overrides:
                self._read(source)
        for function in filter(None, turn.functions.values()):
            if id(function) not in self._tools:
                self._tools.add(id(function))
                self._read_definitions(names := digest_value(function, self._tracker.namespace, LARGEST).names)
                self.used_by_tools |= self._tracker.reached_from(names)

    def _of_the_notebook(self, names: Iterable[str], hidden: Collection[Any] | None = None) -> set[str]:
        known = self._tracker.namespace if self._tracker else {}
        hidden = self.hidden if hidden is None else hidden
        return {name for name in names if name not in hidden and (name in known or not hasattr(builtins, name))}

    def _read_definitions(self, names: Iterable[str]) -> None:
        """Read the variables that a function names, and those that its helpers do."""
        for name in sorted(self._of_the_notebook(names, hidden=())):
            is_new = (source := Input("definition", name)) not in self._columns or self._columns[source] is not None
            self._columns[source] = None
            if is_new and self._tracker:
                self._read(source)
                self._read_definitions(self._tracker.seen(name).names)

    def _read(self, source: Input) -> None:
        if self._tracker and source not in self._readings:
            self._readings[source] = self._tracker.read(source, self._by_python_cell)

    def _note_use(self, source: Input, rest: str, columns: Mapping[str, str], flag: str) -> None:
        """Note which of a table's columns is used, given the code that follows its name."""
        if (used := self._columns.setdefault(source, set())) is None:
            return
        if (found := _COLUMN.match(rest)) and found[found.lastindex or 0] in columns:
            used.add(found[found.lastindex or 0])
        elif flag == "--each" and columns and _only_chooses_rows(rest):
            self._swept.add(source)
            used.update(column for column in columns if re.search(rf"""["'.]{re.escape(column)}\b""", rest))
        else:
            self._columns[source] = None

    def _with_columns(self, reading: Reading) -> Reading:
        if (used := self._columns.get(reading.source)) is None:
            return reading
        swept = self.swept_columns if reading.source in self._swept else tuple
        return replace(reading, columns=lambda: None if (more := swept()) is None else {*used, *more})


def _is_of_a_file(reading: Reading) -> bool:
    return reading.source.kind == "file"


def _only_chooses_rows(code: str) -> bool:
    """Whether what follows a table's name is a chain such as `[mask].head(5)`, to which other columns do not matter."""
    while _BRACKETS.search(code):
        code = _BRACKETS.sub("", code)
    return _ROW_CHOICES.fullmatch(code) is not None
