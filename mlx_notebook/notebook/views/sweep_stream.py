"""The messages that bring a live view of a sweep up to date. js/src/sweep-view.js reads them."""

import time
from collections.abc import Callable
from typing import Any

from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.pass_rates import PassRates
from mlx_notebook.notebook.views.reply_output import renderer
from mlx_notebook.notebook.views.reply_stream import TextStream, status_of
from mlx_notebook.notebook.views.sweep_cards import card_note
from mlx_notebook.notebook.views.sweep_output import SweepOutput, footnote
from mlx_notebook.notebook.views.sweep_pages import Query, rows_in_view, table_of

# The rates take a pass over every row, so they are made again only once the rows have grown by this factor.
RATES_GROWTH = 1.02
# A large sweep's first page is made again only so often, since that too takes a pass over every row.
SECONDS_A_PAGE_AND_ROW = 2e-6
KEPT = "The kernel has gone, so this stopped here. Run the cell again: the rows that had finished are kept."
NOT_KEPT = "The kernel has gone, so this stopped here. Run the cell again."


class SweepStream:
    """Sends the rates and the first page of rows whenever they change. A page asks for any other rows itself."""

    kind = "sweep"

    def __init__(self, final: SweepOutput, hint: str) -> None:
        self._final = final
        self._hint = hint
        self.work = self._run = final.run
        self.heading = final.heading
        self._card_rows = list(self._run.rows) if final.cards else []
        self._cards = [
            TextStream(row.feed, renderer(row.turn.options, final.format) if row.turn else html.plain)
            for row in self._card_rows
        ]
        self._rated = self._paged = 0  # how many rows had ended when the rates and the page were made
        self._paged_at = 0.0
        self._rates = PassRates(self._run, final.variants).as_html()
        self._in_view: list[int] = []
        self._shown: dict[str, Any] = {"rates": self._rates}  # the last that was sent under each key
        self._began_at = 0.0  # from when the rate is taken

    def watch(self, callback: Callable[[], None]) -> None:
        self._run.on_news = callback
        self._run.when_done(callback)
        for row in self._card_rows or [self._run.first_sent]:
            row.feed.watch(callback)

    def setup(self) -> dict[str, Any]:
        final = self._final
        skeletons = [TextStream.skeleton()] * len(self._cards)
        rows = final.cards.around(skeletons) if final.cards else final.row_cells.table([]).as_html()
        body = f'{final.sent}<div class="mlxn-rates">{self._rates}</div>{final.around_rows(rows)}'
        body += footnote(final.row_cells.inputs.note())
        gone = KEPT if self._run.store.number else NOT_KEPT
        return {"html": html.frame(self.heading, body), "hint": self._hint, "gone": gone}

    def delta(self, last: bool) -> dict[str, Any]:
        run, ended = self._run, self._run.ledger.ended
        now: dict[str, Any] = {"status": self._progress(ended)}
        if last or (ended > self._rated and ended >= self._rated * RATES_GROWTH):
            self._rated, now["rates"] = ended, PassRates(run, self._final.variants).as_html()
        if self._cards:
            now["notes"] = [card_note(row) if run.ledger.result[row.index] else "" for row in self._card_rows]
        elif last or (ended > self._paged and time.monotonic() > self._paged_at + run.size * SECONDS_A_PAGE_AND_ROW):
            self._paged, self._paged_at = ended, time.monotonic()
            in_view, now["ended"] = rows_in_view(run, Query())
            if in_view != self._in_view or last:
                self._in_view, now["table"] = in_view, table_of(run, in_view)
        delta = {key: value for key, value in now.items() if value != self._shown.get(key)}
        self._shown |= delta
        if any(cards := [card.delta(last) for card in self._cards]):
            delta["cards"] = cards
        return delta

    def whole(self) -> dict[str, Any]:
        return self._shown | {"cards": [card.whole() for card in self._cards]}

    def ending(self) -> dict[str, Any]:
        return {"note": "", "footer": html.note(self._hint, "plain")}

    def _progress(self, ended: int) -> dict[str, Any]:
        run, first = self._run, self._run.first_sent.feed
        if not ended and first.progress:
            return status_of(first)
        parts, computed = [f"{ended:,} of {run.size:,} rows"], ended - run.reused
        parts += [f"{run.reused:,} reused"] * bool(run.reused)
        # Loading and the shared prefix are paid once, and a reused row takes no time, so neither counts.
        if not (computed and self._began_at):
            self._began_at = (not run.reused and first.first_token_at) or time.perf_counter()
        if computed and ended < run.size and (seconds := time.perf_counter() - self._began_at) > 0:
            rate = computed / seconds
            parts.append(f"{rate:,.{int(rate < 10)}f} a second" if rate >= 1 else f"{1 / rate:.1f} s each")
            parts.append(f"about {_duration((run.size - ended) / rate)} left")
        label = " · ".join(parts)
        return {"phase": "writing", "label": label, "share": round(ended / run.size, 3), "notice": self._notice()}

    def _notice(self) -> str:
        """The first row's notice, which may be about the whole engine, and that of one other running row."""
        first = self._run.first_sent
        others = (row.feed.notice for row in self._run.open_rows if row is not first and not row.feed.ending)
        return " ".join(filter(None, (self._run.store.problem, first.feed.notice, next(filter(None, others), ""))))


def _duration(seconds: float) -> str:
    if seconds > 90 * 60:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{max(seconds, 1):.0f} s"
