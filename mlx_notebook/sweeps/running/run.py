"""A sweep at work: its rows are graded as they end, and then go to its store."""

import contextvars
import copy
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from mlx_notebook.backends.recording.environment import warn_in_journal
from mlx_notebook.chat.replies.calibrated import Offsets
from mlx_notebook.chat.replies.feed import awaiting_this_tool
from mlx_notebook.chat.values.lookups import listener
from mlx_notebook.formatting import clip, inert
from mlx_notebook.interrupts import StateLock, uninterrupted
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Cancelled, Failed, Finished
from mlx_notebook.store.runs.run_store import RunStore
from mlx_notebook.sweeps.inputs.grid import PREVIOUS, PROMPT, Grid, VariantKey
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.rows import kept_run
from mlx_notebook.sweeps.rows.ledger import RESULTS, hash_of
from mlx_notebook.sweeps.rows.outline import Outline
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.stored_rows import RowsOfThisRun
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows
from mlx_notebook.sweeps.running.baselines import Baselines
from mlx_notebook.sweeps.running.findings import Errors
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.mistakes import TemplateDoubts
from mlx_notebook.sweeps.running.row_maker import RowMaker, ended_row
from mlx_notebook.sweeps.running.send_order import WEIGHT_MADE_TOGETHER, SendOrder
from mlx_notebook.sweeps.running.sender import Sender
from mlx_notebook.worker import Worker

GRACE_SECONDS = 1.5  # After Stop, checks have this long for the rows that had ended.
MOST_VARIANTS_WARNED_OF = 3
GATHERING_SECONDS = 0.02  # A large sweep writes the rows that end within this time together.
_CALIBRATION_ADVICE = (
    " It suits only rows whose answers are about equally common. Remove --calibrate, or calibrate on such rows and "
    "freeze() that."
)
_NOT_IN_THE_KEY = ("expect", "score", "min_pass", "fresh", "out", "wait", "format")


class SweepRun(SweepRows):
    stored: RowsOfThisRun
    grid: Grid

    def __init__(
        self,
        outline: Outline,
        grid: Grid,
        maker: RowMaker,
        order: SendOrder,
        first_rows: list[SweepRow],
        grader: Grader,
        doubts: TemplateDoubts,
        store: RunStore,
        min_pass: float | None,
    ) -> None:
        super().__init__(grid.size, outline, RowsOfThisRun(outline, store, grid), grid)
        self.store, self.min_pass, self.doubts, self.errors = store, min_pass, doubts, Errors()
        self.first_rows = first_rows  # until it starts
        self.first_sent = next(row for row in first_rows if row.turn)
        self.first = min((row for row in first_rows if row.turn), key=lambda row: row.index)
        self.must_be_waited_for = maker.calls_code and not order.is_at_end
        self.sent_columns: set[Any] | None = None  # exactly those that go into requests; None if whole rows do
        self.reused = 0
        self.maker, self.baselines = maker, Baselines(grid.samples)
        self.offsets: dict[VariantKey, Offsets] = {}  # those of each variant that it has calibrated
        self.on_news: Callable[[], None] = lambda: None  # called when a row is graded or has a notice
        self._runtime, self._grader = maker.runtime, grader
        # Grading has a thread of its own, so that a check may wait for a judge model.
        self._grading, self._context = Worker("sweep", idle_seconds=1, paused=True), contextvars.copy_context()
        self._ungraded: deque[SweepRow] = deque()
        self._claimed: set[int] = set()  # the open rows that a thread is recording
        self._final_warnings: list[str] | None = None
        # It guards the ledger and the tallies, which a check that hangs leaves to another thread.
        self._lock = StateLock()
        self._notify, maker.runtime.notify = maker.runtime.notify, self._pass_on_notice
        self._sender = Sender(grid.size, maker, order, self._note_made, self._note_ended, self._finish_soon)
        self._sender.add(first_rows)

    @property
    def warnings(self) -> list[str]:
        if self._final_warnings is not None:
            return self._final_warnings
        return self.doubts.warnings + self.outline.warnings + self._grader.warnings(self.columns)

    @property
    def runs_tools(self) -> bool:
        return self.traits.runs_tools

    @property
    def open_rows(self) -> list[SweepRow]:
        return list(self._sender.open.values())

    @property
    def used_columns(self) -> set[Any]:
        """Those that the prompt and the options name, and those that the check and the scores have read so far."""
        return (self.outline.used_columns | self._grader.columns_read).intersection(self.columns)

    def table_columns_used(self) -> set[str] | None:
        """The input table's columns that were sent or graded so far, here or in a sweep that follows. None for all."""
        if self.sent_columns is None:
            return None
        used = set(map(str, self.sent_columns | self._grader.columns_read | self.read_by_followers))
        return used | {column.removesuffix("_input") for column in used}

    def row(self, index: int) -> SweepRow:
        if not self.done:
            self._sender.make_now(index)
        if row := self._sender.open.get(index):
            return row
        return self.stored.row(index) if self._sender.is_made[index] else self._row_never_made(index)

    def start(self) -> None:
        # With this context, ipykernel sends a check's prints to the right cell.
        self._context = contextvars.copy_context()
        self._context.run(awaiting_this_tool.set, (*awaiting_this_tool.get(), self.all_graded))
        self._context.run(listener.set, None)
        with uninterrupted():
            self.first_rows, self.store.summary = [], lambda: kept_run.summary_json(self)
            if not self._sender.unmade_ending:
                self.store.begin(self._resume_key(), self._runtime.router.today, kept_run.outline_json(self))
            self._runtime.pending.add(self)
            self._grading.resume()
            try:
                self._sender.start()
            except KeyboardInterrupt:  # It broke out of a send that had stalled, so that row would never end.
                self.cancel("it was interrupted")
                raise

    @uninterrupted()
    def cancel(self, note: str = "") -> None:
        if self.done:
            return
        self._grader.stop()
        self._sender.end_all(Cancelled(note))
        self.store.flush()  # The process may be about to end.
        timer = threading.Timer(GRACE_SECONDS, self._give_up_grading)
        timer.name, timer.daemon = "mlx_notebook sweep's end", True
        with suppress(RuntimeError):  # No thread starts once Python has begun to exit.
            timer.start()
        self.when_done(timer.cancel)

    def fail(self, error: ChatError) -> None:
        self._sender.end_all(Failed(error))

    def cancel_unsent(self, model: str | None, note: str) -> None:
        self._sender.cancel_unsent(model, note)

    def check_min_pass(self) -> None:
        """If there is a minimum, wait, and raise ChatError unless every row ran and enough of them passed."""
        if self.min_pass is None:
            return
        self.wait()
        passed, total = self.ledger.counts["pass"], self.size
        if stopped := self.ledger.counts["stopped"]:
            raise ChatError(
                f"The sweep was stopped after {total - stopped} of {total} rows, so its pass rate is unknown. "
                "Run it again."
            )
        if self.errors.faults.count:
            raise ChatError(f"The pass rate is unknown. {self.errors.fault_warning(total)}")
        if passed / total < self.min_pass:
            raise ChatError(
                f"{passed} of {total} rows passed ({passed / total:.1%}), below the minimum of "
                f"{self.min_pass:.1%}. {' '.join(self.warnings) or 'Improve the prompt, or lower --min-pass.'}"
            )

    def _resume_key(self) -> str:
        """Equal for runs of the same sweep, even if its check has changed."""
        written = {name: texts for name, texts in self.outline.source.items() if name not in _NOT_IN_THE_KEY}
        return f"{hash_of((sorted(written.items()), self.size, self.first.prompt, self.first.asked_with)):x}"

    def _note_made(self, row: SweepRow) -> None:
        row.scores = dict.fromkeys(self.score_names)
        if row.turn:
            self.traits.add(row.index, row.turn)
            self.doubts.add(row)

    def _pass_on_notice(self, text: str) -> None:
        self.on_news()
        self._notify(text)

    def _note_ended(self, row: SweepRow) -> None:
        self._ungraded.append(row)
        self._grading.post(self._context.run, self._grade_ended_rows)

    def _finish_soon(self) -> None:
        self._grading.post(self._finish_if_whole)

    def _grade_ended_rows(self) -> None:
        if not self._ungraded:
            return
        if self.size > WEIGHT_MADE_TOGETHER:
            time.sleep(GATHERING_SECONDS)
        rows = [self._ungraded.popleft() for _ in range(len(self._ungraded))]
        self.store.flush()  # No row counts as done until its reply would survive a crash.
        for row in rows:
            if row.index in self._sender.open:
                self._record(row, self._grader.grade)
        self._finish_if_whole()

    def _give_up_grading(self) -> None:
        """A check that hangs cannot be stopped, so the sweep ends without it."""
        for row in self.open_rows:
            row.feed.cancel()
            self._record(row, self._grader.leave_ungraded)
        self._finish_if_whole()

    def _record(self, row: SweepRow, grade: Callable[[SweepRow], None]) -> None:
        if self.has_previous:
            row.inputs.labels[PREVIOUS] = row.inputs.row[PREVIOUS].partial_text
        grade(graded := copy.copy(row))  # A check may return long after the row was given up.
        with self._lock:
            if row.index in self._claimed or row.index not in self._sender.open:
                return
            self._claimed.add(row.index)
            vars(row).update(vars(graded))
        with self.maker.holding_files():
            entry = self.entry_of(row)
            self.stored.add(row, entry)
        with self._lock:
            self.add_to_ledger(row, entry)
            self.errors.add(row)
            self.baselines.add(row)
            self.reused += row.feed.is_reused
            self._sender.close(row)
            self._claimed.remove(row.index)
        self.on_news()

    def _calibration_warnings(self) -> list[str]:
        harms = {key: harm for key in self.outline.variants if (harm := self.baselines.calibration_harm(key))}
        if not harms:
            return []
        variants, advice = Variants(self.outline.variants), _CALIBRATION_ADVICE * bool(self.offsets)
        named = [f"For {variants.name(key)}: " * (len(variants.values) > 1) + harm for key, harm in harms.items()]
        return [" ".join(named[:MOST_VARIANTS_WARNED_OF]) + advice]

    def _row_never_made(self, index: int) -> SweepRow:
        row = ended_row(
            index, self.inputs(index), self._sender.unmade_ending or Cancelled(""), self.first.reply.session
        )
        row.scores = dict.fromkeys(self.score_names)
        if self.grid.has_prompts:
            row.inputs.row.setdefault(PROMPT, None)
        self._grader.leave_ungraded(row)
        return row

    def _finish_if_whole(self) -> None:
        with self._lock:
            is_whole = self.ledger.ended == self.size or (self._sender.unmade_ending and not self._sender.open)
            if not is_whole or self._final_warnings is not None:
                return
            if len(never_made := np.flatnonzero(self.ledger.result == 0)):
                first = self._row_never_made(int(never_made[0]))
                self.ledger.add_many(never_made, RESULTS.index(first.result))
                self.errors.add(first, len(never_made))
            self._final_warnings = self.warnings + self.errors.warnings(self.size) + self._grader.label_warnings()
            self._final_warnings += self._calibration_warnings()
        try:
            self.grid.note_used(set(self.columns) if (used := self.table_columns_used()) is None else used)
            self.store.end(kept_run.outline_json(self), is_whole=self.ledger.ran_count == self.size)
            opening = clip(" ".join(self.first.prompt.split()), 60)
            for warning in self.warnings:
                warn_in_journal(inert(f"In the sweep that begins {opening!r}: {warning}"))
        finally:
            self.all_graded.push(Finished("end"))
        self._grading.post(self._grader.close)
        self._grading.stop()
