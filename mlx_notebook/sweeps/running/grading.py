"""Running a sweep's check and scores on each row, and noticing results that cannot have been meant."""

import asyncio
import contextvars
import inspect
import math
import numbers
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy
from typing import Any

from mlx_notebook.chat.replies.check_log import CheckLog, current_check
from mlx_notebook.chat.replies.reply import Reply, resolved_of
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError, FaultError, one_line
from mlx_notebook.sweeps.inputs.functions import with_globals_snapshot
from mlx_notebook.sweeps.inputs.values import WatchedCells, as_cell
from mlx_notebook.sweeps.rows.row import RESULT_COLUMNS, SweepRow
from mlx_notebook.sweeps.running.column_advice import advice_for
from mlx_notebook.sweeps.running.findings import Tally
from mlx_notebook.sweeps.running.unreachable_labels import UnreachableLabels
from mlx_notebook.sweeps.running.verdicts import passes, verdict_and_reason

RowFunction = Callable[[Reply, WatchedCells], object]

# Each of these is a warning, in which {rows} is the number of rows that it concerns.
_ONLY_NONE = "The check gave None for {rows}, which counts as failing. If it only asserts, end it with `return True`."
_NOT_TEXT = (
    "No row passed, yet for {{rows}} the reply spells the value of {column}, which is not text. "
    "If the check compares the two, convert one of them first."
)


class Grader:
    """Grades one row at a time, on the sweep's thread."""

    def __init__(self, expect: Any, scores: Any, literals: Iterable[Any] = ()) -> None:
        """`literals` are the constants that are written in a cell's check."""
        if expect is not None and not callable(expect):
            raise ChatError("expect must be a function of (reply, row). Pass a lambda.")
        if not (scores is None or (isinstance(scores, Mapping) and all(map(callable, scores.values())))):
            raise ChatError('score must map names to functions of (reply, row). Write score={"name": function}.')
        self.expect: RowFunction | None = with_globals_snapshot(expect)
        self.scores: dict[str, RowFunction] = {
            name: with_globals_snapshot(each) for name, each in (scores or {}).items()
        }
        for name in self.scores:
            if not isinstance(name, str) or not name or name in RESULT_COLUMNS:
                raise ChatError(f"{name!r} cannot name a score. Use text other than {', '.join(RESULT_COLUMNS)}.")
        constants = (*literals, *getattr(getattr(expect, "__code__", None), "co_consts", ()))
        self._labels = UnreachableLabels({each for each in constants if isinstance(each, str)})
        self._missing_columns: set[Any] = set()
        self.columns_read: set[Any] = set()  # by the check and the scores, so far
        self._stopped = threading.Event()
        self._log = CheckLog(self._stopped)  # This is the log of the row that is being graded.
        self._doubts_if_none_passes: Counter[str] = Counter()
        self._any_passed = False
        self._score_errors: dict[str, Tally[ChatError]] = {name: Tally() for name in self.scores}
        self._runner = asyncio.Runner()  # One loop serves every row, so a check can keep an asynchronous client.

    def warnings(self, columns: list[Any]) -> list[str]:
        """In an order and words that do not depend on which row ended first."""
        doubts = {} if self._any_passed else dict(self._doubts_if_none_passes)
        found = [text.replace("{rows}", plural(count, "row")) for text, count in sorted(doubts.items())]
        for name, errors in self._score_errors.items():
            if errors.count:
                rows = plural(errors.count, "row")
                found.append(
                    f"The score {name} failed on {rows}, which its mean leaves out. Row {errors.index}: {errors.first}"
                )
        missing = sorted(self._missing_columns.copy(), key=str)[:3]
        return found + [f"There is no column {name!r}.{advice_for(name, columns)}" for name in missing]

    def label_warnings(self) -> list[str]:
        """These hold only once every row is graded."""
        return self._labels.warnings()

    def grade(self, row: SweepRow) -> None:
        """Fill in the row's results. Nothing that a user's function does can raise from here."""
        try:
            self._grade(row)
        except BaseException as error:  # A check may raise an error that cannot even be put into words.
            row.passed, row.error = False if self.expect else None, ChatError(f"Grading raised {type(error).__name__}.")
            row.end_validation()

    def leave_ungraded(self, row: SweepRow) -> None:
        """End a row without calling any of the user's code."""
        row.error, row.scores = row.feed.error, dict.fromkeys(self.scores)
        if row.feed.finished:
            row.grading_stopped, row.reason = True, "The sweep was stopped before this row's check had ended."
        row.passed = False if row.error and self.expect and not row.met_fault else None
        row.end_validation()

    def _grade(self, row: SweepRow) -> None:
        row.error, row.scores = row.feed.error, dict.fromkeys(self.scores)
        # A reply that was cut short has no value, but its text can still be checked.
        if row.feed.finished and row.turn and row.turn.options.constrained and not row.cut_short:
            try:
                row.value = row.reply.value
            except BaseException as error:
                row.error, row.rejected = _described(error, "The schema"), True
        row.end_validation()
        if row.error and self.expect and not row.met_fault:
            row.passed = False
        if row.error or not row.feed.finished:
            return
        self._log = log = CheckLog(self._stopped)
        marker = current_check.set(log)
        verdict = self._check(row, self.expect) if self.expect else None
        problems = {name: self._score(row, name, function) for name, function in self.scores.items()}
        current_check.reset(marker)
        # A judge may have been stopped, or have met a fault. The row's grades then mean nothing.
        errors = (log.fault, row.error, *problems.values())
        fault = next((error for error in errors if isinstance(error, FaultError)), None)
        if log.was_stopped or fault:
            row.passed, row.reason, row.error, row.scores = None, None, fault, dict.fromkeys(self.scores)
            if not fault:
                row.grading_stopped, row.reason = True, "It could not be graded without a reply that was stopped."
            return
        if self.expect and not row.error:
            self._notice(verdict, row)
            self._labels.add(row)
        if self.expect and row.raw_feed is not row.feed:
            row.passed_uncalibrated = self._check_uncalibrated(row, self.expect)
        for name, problem in problems.items():
            if problem:
                self._score_errors[name].add(row.index, problem)

    def stop(self) -> None:
        """From any thread: cancel what checks and scores have asked of a model, and whatever they ask later."""
        self._stopped.set()
        self._log.cancel_requests()

    def close(self) -> None:
        self._runner.close()

    def _call(self, function: RowFunction, row: SweepRow) -> Any:
        # The variants of an input share its cells, so a function that changes a list must get its own.
        cells = {key: copy(cell) if type(cell) in (list, dict, set) else cell for key, cell in row.inputs.row.items()}
        watched = WatchedCells(cells)
        if function is self.expect:
            row.checked_columns = watched.read
        try:
            result = function(row.reply, watched)
            # Awaiting a Reply would give its text, which would hide the mistake of returning one.
            if inspect.isawaitable(result) and not isinstance(result, Reply):
                result = self._runner.run(_awaited(result), context=contextvars.copy_context())
            return result
        except KeyError as error:
            self._missing_columns |= {key for key in watched.read - cells.keys() if (key,) == error.args}
            raise
        finally:
            # It is replaced and not changed, since other threads read it.
            self.columns_read = self.columns_read | watched.read

    def _check(self, row: SweepRow, expect: RowFunction) -> Any:
        """Give the row its result, and return the verdict as the check gave it."""
        try:
            verdict, row.reason = verdict_and_reason(self._call(expect, row))
            row.passed = passes(verdict)
            return verdict
        except BaseException as error:
            row.passed, row.error = False, _described(error, "expect")
            if isinstance(error, AssertionError):
                row.reason = str(error) or "An assertion failed."
            return None

    def _check_uncalibrated(self, row: SweepRow, expect: RowFunction) -> bool | None:
        """The verdict on the model's own answer, or None if a judge could not give one."""
        reply, other = row.reply, copy(row)
        other.reply = Reply(row.raw_feed, reply.session, reply.turn, reply.model, resolved_of(reply))
        if other.reply.text == reply.text:
            return row.passed
        self._log = log = CheckLog(self._stopped)
        marker = current_check.set(log)
        self._check(other, expect)
        current_check.reset(marker)
        return None if log.was_stopped or log.fault or isinstance(other.error, FaultError) else other.passed

    def _notice(self, verdict: Any, row: SweepRow) -> None:
        if row.passed:
            self._any_passed = True
            return
        if verdict is None and not row.reason:
            self._doubts_if_none_passes[_ONLY_NONE] += 1
        if not isinstance(row.value, str | None):
            return
        text = row.reply.text.strip()
        for column, value in row.inputs.row.items():
            # One empty cell turns a column of whole numbers into floats, so 1.0 counts as "1".
            is_spelt = isinstance(value, numbers.Number) and str(value) in (text, f"{text}.0")
            if is_spelt and column in row.checked_columns:
                self._doubts_if_none_passes[_NOT_TEXT.format(column=column)] += 1

    def _score(self, row: SweepRow, name: str, function: RowFunction) -> ChatError | None:
        """Give the row its score, or return why it has none."""
        try:
            row.scores[name] = _as_score(self._call(function, row))
        except BaseException as error:
            return _described(error, "It")
        return None


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _described(error: BaseException, culprit: str) -> ChatError:
    if isinstance(error, ChatError):
        return type(error)(str(error))
    return ChatError(f"{culprit} raised {type(error).__name__}: {one_line(error)}")


def _as_score(result: Any) -> float | None:
    number = as_cell(result)
    if number is None:
        return None
    if not hasattr(number, "__float__"):
        raise ChatError(f"It gave a {type(number).__name__}, not a number.")
    if not math.isfinite(number):
        raise ChatError(f"It gave {number}, which has no mean.")
    return float(number)
