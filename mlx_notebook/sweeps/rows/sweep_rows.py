"""A sweep's rows and what describes them: all that its statistics, its table and its file are made from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Failed, Finished
from mlx_notebook.sweeps.inputs.grid import IndexLevel
from mlx_notebook.sweeps.rows.row import SweepRow


@dataclass(frozen=True)
class Outline:
    """What is known of a sweep before any row runs."""

    columns: list[Any]
    samples: int = 1
    levels: tuple[IndexLevel, ...] = ()  # of the inputs' pandas index
    used_columns: set[Any] = field(default_factory=set)  # those that the prompt and the options name
    sent_columns: set[Any] | None = None  # exactly those that go into requests; None if whole rows do
    has_check: bool = False
    has_previous: bool = False  # whether its rows come from an earlier sweep's
    score_names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    source: dict[str, Any] = field(default_factory=dict)  # the template and options, as they were written


class SweepRows:
    """A `SweepRun` fills these in. A sweep that was loaded from a file has only these."""

    def __init__(self, rows: list[SweepRow], outline: Outline) -> None:
        self.rows, self.outline = rows, outline
        self.columns, self.samples, self.levels = outline.columns, outline.samples, outline.levels
        self.score_names = outline.score_names
        self.has_check, self.has_previous = outline.has_check, outline.has_previous
        self.index_names = [level.name for level in self.levels] if rows[0].inputs.index else []
        self.graded: list[SweepRow] = []  # in the order that they ended
        self.all_graded = Feed()  # ends when every row is graded

    @staticmethod
    def already_graded(rows: list[SweepRow], outline: Outline) -> "SweepRows":
        result = SweepRows(rows, outline)
        for row in rows:
            row.end_validation()
        result.graded += rows
        result.all_graded.push(Finished("end"))
        return result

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
