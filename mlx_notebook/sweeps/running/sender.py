"""Feeding a sweep's rows to the back end as it has room, and making more as they run low."""

import functools
from collections import deque
from collections.abc import Callable, Iterable

from mlx_notebook.chat.turn import Turn
from mlx_notebook.filesystem.model_folders import is_named
from mlx_notebook.interrupts import StateLock, interrupt_is_held, uninterrupted
from mlx_notebook.protocol.errors import ServerLostError, as_chat_error
from mlx_notebook.protocol.events import Cancelled, Ending, Failed
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.running.row_maker import RowMaker, follow
from mlx_notebook.sweeps.running.send_order import WEIGHT_MADE_TOGETHER, SendOrder
from mlx_notebook.worker import Worker


class Sender:
    """A row is open from when it is made until `close`. Any thread may call it.

    `on_made` hears of each row before it is sent, and `on_ended` after.
    `on_stopped_making` hears when no more will be made.
    """

    def __init__(
        self,
        size: int,
        maker: RowMaker,
        order: SendOrder,
        on_made: Callable[[SweepRow], None],
        on_ended: Callable[[SweepRow], None],
        on_stopped_making: Callable[[], None],
    ) -> None:
        self.open: dict[int, SweepRow] = {}
        self.is_made = bytearray(size)
        self.unmade_ending: Ending | None = None  # how the rows that were never made have ended
        self._maker, self._order = maker, order
        self._on_made, self._on_ended, self._on_stopped_making = on_made, on_ended, on_stopped_making
        self._room = 2 * maker.runtime.router.engine_settings.max_batch  # for rows in flight
        self._low = self._room // 2
        self._unsent: deque[SweepRow] = deque()
        self._ungraded_weight = 0.0
        self._unloaded: list[tuple[str | None, str]] = []  # the models, each with a note
        self._making = Worker("rows", idle_seconds=5)
        self._is_making = self._has_started = self._is_starting = False
        self._lock = StateLock()  # It guards the fields. Nothing is made or sent under it.

    @uninterrupted()
    def start(self) -> None:
        """Send the first rows. Each row that ends sends another, so a store may answer them all in this call."""
        self._has_started = self._is_starting = True
        try:
            for row in list(self.open.values()):
                self._listen_to(row)
            self._advance()
        finally:
            self._is_starting = False

    def add(self, rows: Iterable[SweepRow]) -> None:
        """Queue these rows, unless another thread has made them meanwhile."""
        with uninterrupted():
            with self._lock:
                new = [row for row in rows if self._is_wanted(row.index)]
                for row in new:
                    self._on_made(row)
                    self.open[row.index], self.is_made[row.index] = row, True
                self._unsent += new
            if self._has_started:
                for row in new:
                    self._listen_to(row)
                self._advance()

    def make_now(self, index: int) -> None:
        """Someone has asked for this row, so it cannot wait for its turn to be made."""
        if self._is_wanted(index):
            self.add([self._maker.row(index)])

    def close(self, row: SweepRow) -> None:
        with self._lock:
            del self.open[row.index]
            self._ungraded_weight -= row.weight
            self._make_more_if_low()

    @uninterrupted()
    def end_all(self, ending: Cancelled | Failed) -> None:
        self._unsent.clear()
        self.stop_making(ending)
        for row in list(self.open.values()):
            if isinstance(ending, Cancelled):
                row.raw_feed.cancel(ending.note)
            else:
                row.raw_feed.push(ending)

    def stop_making(self, ending: Ending) -> None:
        with self._lock:
            self.unmade_ending = self.unmade_ending or ending
        self._on_stopped_making()

    def cancel_unsent(self, model: str | None, note: str) -> None:
        self._unloaded.append((model, note))
        rows = [row for row in list(self.open.values()) if row.turn and is_named(row.turn.model, model)]
        if rows and self._maker.has_one_model:
            self.stop_making(Cancelled(note))
        unsent = set(self._unsent.copy())
        for row in rows:
            if row in unsent or (row.inputs.follows and not row.inputs.follows.ending):
                row.feed.cancel(note)

    def _is_wanted(self, index: int) -> bool:
        return not (self.is_made[index] or self.unmade_ending)

    def _listen_to(self, row: SweepRow) -> None:
        row.feed.when_done(functools.partial(self._row_ended, row))

    def _row_ended(self, row: SweepRow) -> None:
        with self._lock:
            self._ungraded_weight += row.weight
        if (
            isinstance(error := row.feed.error, ServerLostError)
            and self._maker.has_one_model
            and not self.unmade_ending
        ):
            self.stop_making(Failed(error))
        self._on_ended(row)

    def _advance(self) -> None:
        while True:
            if self._is_starting and self._unsent and interrupt_is_held():
                self.end_all(Cancelled("it was interrupted"))
            with self._lock:
                self._make_more_if_low()
                if not (self._room and self._unsent):
                    return
                if (row := self._unsent.popleft()).feed.ending or not row.turn:
                    continue
                self._room -= 1
            row.raw_feed.when_done(self._request_ended)
            if row.inputs.follows:
                row.inputs.follows.when_done(functools.partial(self._send, row, row.turn))
            else:
                self._send(row, row.turn)

    def _request_ended(self) -> None:
        with self._lock:
            self._room += 1
        self._advance()

    def _send(self, row: SweepRow, turn: Turn) -> None:
        try:
            if row.inputs.follows:
                follow(row.feed, row.inputs.follows)
            for note in (note for model, note in self._unloaded if is_named(turn.model, model)):
                row.feed.cancel(note)
            turn.start()
        except Exception as error:
            row.feed.push(Failed(as_chat_error(error, "Sending the row")))

    def _make_more_if_low(self) -> None:
        """A slow check holds the making back, or its rows would pile up in memory."""
        is_low = len(self._unsent) <= self._low and self._ungraded_weight < WEIGHT_MADE_TOGETHER
        if is_low and not (self._is_making or self.unmade_ending or self._order.is_at_end):
            self._is_making = True
            self._making.post(self._make_more)

    def _make_more(self) -> None:
        try:
            self.add(self._order.next_rows(is_wanted=self._is_wanted))
        except BaseException as error:
            self.stop_making(Failed(as_chat_error(error, "Making the rows")))
        with self._lock:
            self._is_making = False
            self._make_more_if_low()
