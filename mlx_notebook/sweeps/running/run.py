"""A sweep at work: its rows are fed to the back end as it has room, and graded as they end."""

import contextvars
import functools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mlx_notebook.backends.recording.environment import warn_in_journal
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.step import other_model_note
from mlx_notebook.chat.turn import Turn
from mlx_notebook.filesystem.model_folders import is_named
from mlx_notebook.formatting import clip, inert, plural
from mlx_notebook.interrupts import interrupt_is_held, uninterrupted
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.events import Failed, Finished
from mlx_notebook.sweeps.inputs.grid import PREVIOUS
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import Outline, SweepRows
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.unreachable_labels import unreachable_label_warnings
from mlx_notebook.worker import Worker


class SweepRun(SweepRows):
    def __init__(
        self, runtime: Runtime, rows: list[SweepRow], outline: Outline, grader: Grader, min_pass: float | None
    ) -> None:
        super().__init__(rows, outline)
        self.min_pass = min_pass
        self.on_graded: Callable[[], None] = lambda: None
        self._runtime, self._grader = runtime, grader
        # Grading has a thread of its own, so that a check may wait for a judge model.
        self._grading = Worker("sweep")
        self._is_starting = False
        self._final_warnings: list[str] = []
        self._unsent = deque(sorted((row for row in rows if row.turn), key=_prefix_order))
        self.first_sent = self._unsent[0] if self._unsent else rows[0]
        self._taken: set[SweepRow] = set()  # those that have had their place in the engine's queue

    @property
    def warnings(self) -> list[str]:
        return self.outline.warnings + self._grader.warnings + self._final_warnings

    @property
    def runs_tools(self) -> bool:
        return any(row.turn and row.turn.runs_tools for row in self.rows)

    @property
    def used_columns(self) -> set[Any]:
        """Those that the prompt and the options name, and those that the check and the scores have read so far."""
        return (self.outline.used_columns | self._grader.columns_read).intersection(self.columns)

    def table_columns_used(self) -> set[str] | None:
        """The input table's columns that were sent or graded so far. None if whole rows are sent."""
        if (sent := self.outline.sent_columns) is None:
            return None
        used = set(map(str, sent | self._grader.columns_read))
        return used | {column.removesuffix("_input") for column in used}

    @uninterrupted()
    def start(self) -> None:
        """Send the first rows. Each row that ends sends another, so a store may answer them all in this call."""
        context = contextvars.copy_context()  # With it, ipykernel sends a check's prints to the right cell.
        for row in self.rows:
            row.raw_feed.when_done(functools.partial(self._request_ended, row))
            row.feed.when_done(functools.partial(self._grading.post, context.run, self._grade, row))
        self._runtime.pending.add(self)
        self._is_starting = True
        try:
            for _ in range(2 * self._runtime.router.engine_settings.max_batch):
                self._send_next()
        except KeyboardInterrupt:  # It broke out of a send that had stalled, so that row would never end.
            self.cancel("it was interrupted")
            raise
        finally:
            self._is_starting = False

    @uninterrupted()
    def cancel(self, note: str = "") -> None:
        self._unsent.clear()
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
        try:
            if row.inputs.follows:
                follow(row.feed, row.inputs.follows)
            turn.start()
        except Exception as error:
            row.feed.push(Failed(as_chat_error(error, "Sending the row")))

    def _grade(self, row: SweepRow) -> None:
        if self.has_previous:
            row.inputs.labels[PREVIOUS] = row.inputs.row[PREVIOUS].partial_text
        self._grader.grade(row)
        self.graded.append(row)
        self.on_graded()
        if len(self.graded) == len(self.rows):
            self._finish()

    def _finish(self) -> None:
        self._grading.stop()
        self._grader.close()
        self._final_warnings = _other_model_warnings(self.rows) + _fault_warnings(self.rows)
        self._final_warnings += unreachable_label_warnings(self.rows, self._grader.texts_in_check)
        self._report_to_ci()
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
