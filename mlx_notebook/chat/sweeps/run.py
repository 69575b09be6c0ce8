"""One prompt over many rows: planned at once, fed to the engine as it has room, and scored."""

import contextvars
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mlx_notebook.chat.context import Context
from mlx_notebook.chat.feed import Feed
from mlx_notebook.chat.history import History
from mlx_notebook.chat.messages import question
from mlx_notebook.chat.options.resolution import checked_value, resolve
from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.sweeps.grid import Combination, Grid
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError, as_chat_error, one_line
from mlx_notebook.protocol.events import Failed, Finished
from mlx_notebook.storage.model_folders import is_named

Expect = Callable[[Reply, dict[Any, Any]], object]
Plan = Callable[[dict[str, Any]], tuple[Context, str, dict[str, Any]]]


@dataclass(eq=False)
class SweepRow:
    index: int
    inputs: Combination
    reply: Reply
    feed: Feed
    turn: Turn | None  # None if it could not be planned
    passed: bool | None = None  # stays None if cancelled, or with nothing expected
    error: ChatError | None = None


class SweepRun:
    def __init__(self, rows: list[SweepRow], grid: Grid, expect: Expect | None, min_pass: float | None) -> None:
        self.rows = rows
        self.columns, self.samples = grid.columns, grid.samples
        self.expect = expect
        self.min_pass = min_pass
        self.scored: list[SweepRow] = []  # in the order that they ended
        self.on_scored: Callable[[], None] = lambda: None
        self._unsent = deque(sorted((row for row in rows if row.turn), key=_prefix_order))
        self.first_sent = self._unsent[0]
        self._sent: set[SweepRow] = set()
        self._ended: queue.SimpleQueue[SweepRow] = queue.SimpleQueue()
        self._whole = Feed()  # ends when every row is scored

    @property
    def done(self) -> bool:
        return self._whole.ending is not None

    def wait(self) -> object:
        return self._whole.wait()

    def when_done(self, callback: Callable[[], None]) -> None:
        self._whole.when_done(callback)

    def start(self, history: History) -> None:
        history.pending.add(self)
        history.runtime.pending.add(self)
        for row in self.rows:
            row.feed.when_done(functools.partial(self._row_ended, row))
        # Its own thread, so that `expect` may wait for a judge model.
        scoring = contextvars.copy_context()
        threading.Thread(target=scoring.run, args=[self._score], name="mlx_notebook sweep", daemon=True).start()
        for _ in range(2 * history.runtime.router.engine_settings.max_batch):
            self._send_next()

    def cancel(self, note: str = "") -> None:
        self._unsent.clear()
        for row in self.rows:
            row.feed.cancel(note)

    def fail(self, error: ChatError) -> None:
        self._unsent.clear()
        for row in self.rows:
            row.feed.abort(Failed(error))

    def cancel_unsent(self, model: str | None, note: str) -> None:
        for row in list(self._unsent):
            if row.turn and is_named(row.turn.model, model):
                row.feed.cancel(note)

    def check_min_pass(self) -> None:
        """Waits, if there is a minimum."""
        if self.min_pass is None:
            return
        self.wait()
        if any(row.passed is None for row in self.rows):
            raise ChatError("The sweep was stopped, so its pass rate is unknown. Run it again.")
        passed, total = sum(bool(row.passed) for row in self.rows), len(self.rows)
        if passed / total < self.min_pass:
            raise ChatError(
                f"{passed} of {total} rows passed ({passed / total:.1%}), below the minimum of "
                f"{self.min_pass:.1%}. Improve the prompt, or lower --min-pass."
            )

    def _row_ended(self, row: SweepRow) -> None:
        self._ended.put(row)
        if row in self._sent:
            self._send_next()

    def _send_next(self) -> None:
        with suppress(IndexError):  # no row is left
            while (row := self._unsent.popleft()).feed.ending or not row.turn:
                pass
            self._sent.add(row)
            try:
                row.turn.start()
            except Exception as error:
                row.feed.push(Failed(as_chat_error(error, "Sending the row")))

    def _score(self) -> None:
        for _ in self.rows:
            row = self._ended.get()
            row.error = row.feed.error
            if self.expect and row.error:
                row.passed = False
            elif self.expect and row.feed.finished:
                try:
                    row.passed = _verdict(self.expect(row.reply, dict(row.inputs.row)))
                except BaseException as error:
                    row.passed = False
                    cause = f"expect raised {type(error).__name__}: {one_line(error)}"
                    row.error = type(error)(str(error)) if isinstance(error, ChatError) else ChatError(cause)
            self.scored.append(row)
            self.on_scored()
        self._whole.push(Finished("end"))


def plan_sweep(
    runtime: Runtime, grid: Grid, plan: Plan, session: str | None, expect: Expect | None, min_pass: Any
) -> SweepRun:
    """Render and check every row now, with the variables of this moment. Nothing is sent yet."""
    if min_pass is not None:
        min_pass = checked_value("min_pass", min_pass)
        if expect is None:
            raise ChatError("min_pass needs something to pass. Add expect.")
    if expect is not None and not callable(expect):
        raise ChatError("expect must be a function of (reply, row). Pass a lambda.")
    rows: list[SweepRow] = []
    for inputs in grid:
        # In a prompt, an empty cell is empty text and never "nan".
        cells = {key: "" if value is None else value for key, value in inputs.row.items()}
        try:
            turns = _sample_turns(runtime, *plan(grid.variables(cells)), session, grid.samples)
        except ChatError as error:
            for _ in range(grid.samples):
                feed = Feed()
                feed.push(Failed(type(error)(str(error))))
                rows.append(SweepRow(len(rows), inputs, Reply(feed, session, 0, "", resolve({})), feed, None))
            continue
        if grid.samples > 1 and turns[0].options.temp == 0:
            raise ChatError("At temp 0 every sample is the same. Raise temp, or remove samples.")
        rows += [SweepRow(len(rows) + offset, inputs, turn.reply, turn.feed, turn) for offset, turn in enumerate(turns)]
    if not any(row.turn for row in rows) and (first := rows[0].feed.error):
        raise first  # the cell's mistake, not a row's
    return SweepRun(rows, grid, expect, min_pass)


def _verdict(result: object) -> bool:
    if isinstance(result, Reply) or callable(result):  # always true, and never what was meant
        raise ChatError(f"expect gave a {type(result).__name__}, not true or false. Call it, or compare its .text.")
    return bool(result)


def _sample_turns(
    runtime: Runtime, context: Context, text: str, given: dict[str, Any], session: str | None, count: int
) -> list[Turn]:
    turns = [context.plan_turn(runtime, question(text), given, session, background=True)]
    seeds = (turns[0].options.seed + offset for offset in range(1, count))
    return turns + [
        context.plan_turn(runtime, turns[0].messages, given | {"seed": seed}, session, True) for seed in seeds
    ]


def _prefix_order(row: SweepRow) -> tuple[str, ...]:
    """Rows that begin alike run together, while their prefix is in the cache."""
    if not (turn := row.turn):
        return ()
    parent = f"{turn.past.session} {turn.past.answer_count}"
    return str(turn.model), turn.system or "", parent, turn.messages[0].text
