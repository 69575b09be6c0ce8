"""A sweep at work: its rows are fed to the back end as it has room, and graded as they end."""

import contextvars
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.backends.recording.environment import warn_in_journal
from mlx_notebook.chat.log.history import History
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.step import other_model_note
from mlx_notebook.chat.turn import Turn
from mlx_notebook.filesystem.model_folders import is_named, signature
from mlx_notebook.formatting import clip, inert, plural
from mlx_notebook.interrupts import interrupt_is_held, uninterrupted
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.events import Failed, Finished
from mlx_notebook.sweeps.inputs.grid import PREVIOUS, IndexLevel
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.memory import RowMemory
from mlx_notebook.sweeps.running.row import SweepRow
from mlx_notebook.sweeps.running.unreachable_labels import unreachable_label_warnings


@dataclass(frozen=True)
class Outline:
    """What is known of a sweep before any row runs."""

    columns: list[Any]
    samples: int = 1
    levels: tuple[IndexLevel, ...] = ()  # of the inputs' pandas index
    used_columns: set[Any] = field(default_factory=set)  # those that the prompt and the options name
    has_check: bool = False
    has_previous: bool = False  # whether its rows come from an earlier sweep's
    score_names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    source: dict[str, Any] = field(default_factory=dict)  # the template and options, as they were written


class SweepRun:
    """With no grader, its rows already have their results, and it is done from the start."""

    def __init__(
        self, rows: list[SweepRow], outline: Outline, grader: Grader | None = None, min_pass: float | None = None
    ) -> None:
        self.rows, self.outline, self.min_pass = rows, outline, min_pass
        self.columns, self.samples, self.levels = outline.columns, outline.samples, outline.levels
        self.score_names = outline.score_names
        self.has_check, self.has_previous = outline.has_check, outline.has_previous
        self.index_names = [level.name for level in self.levels] if rows[0].inputs.index else []
        self.graded: list[SweepRow] = [] if grader else list(rows)  # in the order that they ended
        self.on_graded: Callable[[], None] = lambda: None
        self.memory = RowMemory()  # To reuse another run's rows, put its memory here before starting.
        self._earlier = RowMemory()
        self.all_graded = Feed()  # ends when every row is graded
        self._grader = grader
        self._is_starting = False
        self._final_warnings: list[str] = []
        self._unsent = deque(sorted((row for row in rows if row.turn), key=_prefix_order))
        self.first_sent = self._unsent[0] if self._unsent else rows[0]
        self._files = {model: signature(model) for model in {row.turn.model for row in rows if row.turn}}
        self._taken: set[SweepRow] = set()  # those that have had their place in the engine's queue
        self._ended: queue.SimpleQueue[SweepRow] = queue.SimpleQueue()
        if not grader:
            for row in rows:
                row.end_validation()
            self.all_graded.push(Finished("end"))

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the figures, as sentences. The list is complete once the sweep is done."""
        of_grading = self._grader.warnings if self._grader else []
        return self.outline.warnings + of_grading + self._final_warnings

    @property
    def runs_tools(self) -> bool:
        return any(row.turn and row.turn.runs_tools for row in self.rows)

    @property
    def used_columns(self) -> set[Any]:
        """Those that the prompt and the options name, and those that the check and the scores have read so far."""
        read = self._grader.columns_read if self._grader else set()
        return (self.outline.used_columns | read).intersection(self.columns)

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

    @uninterrupted()
    def start(self, history: History) -> None:
        """Send the first rows. Each row that ends sends another, so a recording may answer them all in this call."""
        # A row never reuses one of its own run, since which of two equal rows ended first is down to chance.
        self._earlier = self.memory.copy()
        for row in self.rows:
            row.raw_feed.when_done(functools.partial(self._request_ended, row))
            row.feed.when_done(functools.partial(self._ended.put, row))
        # Grading has a thread of its own, so that a check may wait for a judge model.
        grading = [self._grade_rows, self._grader]
        name = "mlx_notebook sweep"
        threading.Thread(target=contextvars.copy_context().run, args=grading, name=name, daemon=True).start()
        history.pending.add(self)
        history.runtime.pending.add(self)
        self._is_starting = True
        try:
            for _ in range(2 * history.runtime.router.engine_settings.max_batch):
                self._send_next()
        except KeyboardInterrupt:  # It broke out of a send that had stalled, so that row would never end.
            self.cancel("it was interrupted")
            raise
        finally:
            self._is_starting = False

    @uninterrupted()
    def cancel(self, note: str = "") -> None:
        self._unsent.clear()
        if self._grader:
            self._grader.stop()
        for row in self.rows:
            row.raw_feed.cancel(note)

    @uninterrupted()
    def fail(self, error: ChatError) -> None:
        self._unsent.clear()
        for row in self.rows:
            row.raw_feed.push(Failed(error))

    def cancel_unsent(self, model: str | None, note: str) -> None:
        waiting = [row for row in self.rows if row.inputs.follows and not row.inputs.follows.ending]
        for row in [*self._unsent.copy(), *waiting]:
            if row.turn and is_named(row.turn.model, model):
                row.feed.cancel(note)

    def check_min_pass(self) -> None:
        """If there is a minimum, wait, and raise ChatError unless every row ran and enough of them passed."""
        if self.min_pass is None:
            return
        self.wait()
        passed, total = sum(bool(row.passed) for row in self.rows), len(self.rows)
        if stopped := sum(row.stopped for row in self.rows):
            raise ChatError(
                f"The sweep was stopped after {total - stopped} of {total} rows, so its pass rate is unknown. "
                "Run it again."
            )
        if faults := _fault_warnings(self.rows):
            raise ChatError(f"The pass rate is unknown. {faults[0]}")
        if passed / total < self.min_pass:
            raise ChatError(
                f"{passed} of {total} rows passed ({passed / total:.1%}), below the minimum of "
                f"{self.min_pass:.1%}. {' '.join(self.warnings) or 'Improve the prompt, or lower --min-pass.'}"
            )

    def _request_ended(self, row: SweepRow) -> None:
        if row.turn and row.raw_feed.finished:
            row.reused = row.turn.reused
            self.memory.keep(row.turn, self._files[row.turn.model])
        if row in self._taken:
            self._send_next()

    def _send_next(self) -> None:
        if self._is_starting and self._unsent and interrupt_is_held():
            self.cancel("it was interrupted")
        with suppress(IndexError):  # No row is left.
            while (row := self._unsent.popleft()).feed.ending or not row.turn:
                pass
            self._taken.add(row)
            send = functools.partial(self._send, row, row.turn)
            if row.inputs.follows:
                row.inputs.follows.when_done(send)
            else:
                send()

    def _send(self, row: SweepRow, turn: Turn) -> None:
        def offer_earlier_reply() -> None:
            if earlier := self._earlier.find(turn, self._files[turn.model]):
                turn.succeed(earlier, None)

        try:
            if row.inputs.follows:
                follow(row.feed, row.inputs.follows)
            # The request is known only when the turn before it has ended.
            if turn.past.pending:
                turn.past.pending.when_done(offer_earlier_reply)
            else:
                offer_earlier_reply()
            turn.start()
        except Exception as error:
            row.feed.push(Failed(as_chat_error(error, "Sending the row")))

    def _grade_rows(self, grader: Grader) -> None:
        for _ in self.rows:
            row = self._ended.get()
            if self.has_previous:
                row.inputs.labels[PREVIOUS] = row.inputs.row[PREVIOUS].partial_text
            grader.grade(row)
            self.graded.append(row)
            self.on_graded()
        grader.close()
        self._final_warnings = _other_model_warnings(self.rows) + _fault_warnings(self.rows)
        self._final_warnings += unreachable_label_warnings(self.rows, grader.texts_in_check)
        self._report_to_ci()
        self._earlier = RowMemory()
        self.memory.trim(len(self.rows))
        self.all_graded.push(Finished("end"))

    def _report_to_ci(self) -> None:
        opening = clip(" ".join(next(row.prompt for row in self.rows if row.turn).split()), 60)
        for warning in self.warnings:
            warn_in_journal(inert(f"In the sweep that begins {opening!r}: {warning}"))


def follow(feed: Feed, earlier: Feed) -> None:
    """End a row as the earlier sweep's row ended, if that one has an error or was stopped."""
    if error := earlier.error:
        feed.push(Failed(type(error)(f"The row that this one follows failed: {error}")))
    elif earlier.lost:
        feed.cancel("the row that it follows was stopped")


def _other_model_warnings(rows: list[SweepRow]) -> list[str]:
    others = {row.reply.model: row.other_model for row in rows if row.other_model}
    return [f"For {name}: {other_model_note(other)}" for name, other in others.items()]


def _fault_warnings(rows: list[SweepRow]) -> list[str]:
    if not (lost := [row for row in rows if row.met_fault]):
        return []
    count = f"{len(lost):,} of {plural(len(rows), 'row')}"
    return [f"{count} could not be run, and are left out of the figures. {lost[0].error}"]


def _prefix_order(row: SweepRow) -> tuple[str, ...]:
    """Rows that begin alike run together, while their prefix is in the cache."""
    if not (turn := row.turn):
        return ()
    parent = f"{turn.past.session} {turn.past.answer_count}"
    opening = next((entry.messages[0].text for entry in row.conversation.entries if entry.messages), "")
    return str(turn.model), turn.system or "", parent, opening, row.prompt
