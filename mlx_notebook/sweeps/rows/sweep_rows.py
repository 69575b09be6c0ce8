"""A sweep's rows and what describes them: all that its statistics, its table and its file are made from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, overload

import numpy as np

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Failed, Finished
from mlx_notebook.protocol.result import Json
from mlx_notebook.store.runs.own_database import OwnDatabase
from mlx_notebook.sweeps.inputs.grid import Combination, Grid
from mlx_notebook.sweeps.rows.ledger import RESULTS, Entry, Ledger, hash_of
from mlx_notebook.sweeps.rows.outline import Outline, Traits
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.stored_rows import StoredRows


class _Rows(Sequence[SweepRow]):
    def __init__(self, size: int, row: Callable[[int], SweepRow]) -> None:
        self._indexes, self._row = range(size), row

    def __len__(self) -> int:
        return len(self._indexes)

    def __iter__(self) -> Iterator[SweepRow]:
        return map(self._row, self._indexes)

    @overload
    def __getitem__(self, index: int) -> SweepRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[SweepRow]: ...
    def __getitem__(self, index: int | slice) -> SweepRow | list[SweepRow]:
        return (
            list(map(self._row, self._indexes[index])) if isinstance(index, slice) else self._row(self._indexes[index])
        )


class SweepRows:
    """A `SweepRun` fills these in. A sweep that was loaded has only these."""

    def __init__(self, size: int, outline: Outline, stored: StoredRows, grid: Grid | None = None) -> None:
        self.size, self.outline, self.stored, self.grid = size, outline, stored, grid
        self.traits = Traits()
        self.columns, self.samples, self.levels = outline.columns, outline.samples, outline.levels
        self.score_names = outline.score_names
        self.has_check, self.has_previous = outline.has_check, outline.has_previous
        self.index_names = [level.name for level in self.levels] if outline.has_own_index else []
        self._variant_numbers = {key: number for number, key in enumerate(outline.variants)}
        self.ledger = Ledger(size, outline.score_names)
        if grid:
            self.ledger.variant[:] = grid.variant_numbers()
        self.digest = 0  # a hash of every row's prompt, reply and grades, whatever order they ended in
        self.all_graded = Feed()  # ends when every row is graded
        self.read_by_followers: set[Any] = set()  # the columns that later sweeps over this one use

    @staticmethod
    def of_rows(rows: list[SweepRow], outline: Outline) -> "SweepRows":
        loaded = SweepRows(len(rows), outline, StoredRows(outline, OwnDatabase()))
        for row in rows:
            loaded.stored.pin(row)
            loaded.add_to_ledger(row, loaded.entry_of(row))
        loaded.all_graded.push(Finished("end"))
        return loaded

    @property
    def rows(self) -> Sequence[SweepRow]:
        """Each is made or read from the store as it is asked for."""
        return _Rows(self.size, self.row)

    def row(self, index: int) -> SweepRow:
        return self.stored.row(index)

    def inputs(self, index: int) -> Combination:
        """A row's inputs, without its reply."""
        return self.stored.inputs(index)

    def entry_of(self, row: SweepRow) -> Entry:
        inputs = row.inputs
        hashes = hash_of(inputs.input_key), hash_of(row.reply.partial_text) >> 32
        variant, result = self._variant_numbers[inputs.variant_key], RESULTS.index(row.result)
        scores = list(row.scores.values())
        return Entry(variant, inputs.slot, *hashes, result, bool(row.passed), scores, row.confidence or 0)

    def add_to_ledger(self, row: SweepRow, entry: Entry) -> None:
        self.ledger.add(row.index, entry)
        self.digest += hash_of((row.index, entry, row.prompt, row.asked_with.get("system"), "".join(row.feed.thinking)))

    def content_hash(self) -> object:
        """Once it has ended, this is equal for sweeps that have the same inputs, replies and grades."""
        return self.digest, self.size, self.ledger.counts

    def note_used(self, columns: set[Any]) -> None:
        """A sweep over this one has used these columns."""
        self.read_by_followers = self.read_by_followers | columns
        if self.grid:
            self.grid.note_used(columns)

    def described(self) -> Json:
        """Its outline as it stands now, with the user's values yet to be encoded."""
        return {"rows": self.size} | replace(
            self.outline, used_columns=self.used_columns, warnings=self.warnings
        ).to_json()

    def contents(self) -> Any:
        """For each row, a hash of its input. Those of rows that were stopped before they were made are found now."""
        content = self.ledger.content
        for index in np.flatnonzero(content == 0).tolist():
            content[index] = hash_of(self.inputs(index).input_key)
        return content

    @property
    def pass_rate(self) -> float | None:
        """The share that has passed so far, of the rows that ran."""
        ran = self.ledger.ran_count
        return self.ledger.counts["pass"] / ran if self.has_check and ran else None

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the figures, as sentences. The list is complete once the sweep is done."""
        return self.outline.warnings

    @property
    def used_columns(self) -> set[Any]:
        return self.outline.used_columns.intersection(self.columns)

    @property
    def done(self) -> bool:
        return self.all_graded.ending is not None

    def wait(self) -> object:
        """Raises ChatError in a forked child if the sweep was unfinished at the fork, since it has no results there."""
        if isinstance(ending := self.all_graded.wait(), Failed):
            raise as_chat_error(ending.error, "The sweep")
        return ending

    def when_done(self, callback: Callable[[], None]) -> None:
        self.all_graded.when_done(callback)

    def cancel(self, note: str = "") -> None:
        """Stop the rows that have not finished."""
