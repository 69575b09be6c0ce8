"""The messages that bring a live view of a sweep up to date. js/src/sweep-view.js reads them."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.pass_rates import PassRates
from mlx_notebook.notebook.views.reply_output import renderer
from mlx_notebook.notebook.views.reply_stream import TextStream, status_of
from mlx_notebook.notebook.views.sweep_cards import card_note
from mlx_notebook.notebook.views.sweep_output import SweepOutput, footnote
from mlx_notebook.notebook.views.sweep_rows import RANKS, result_of
from mlx_notebook.sweeps.results.table import TableCell, row_html, table_html
from mlx_notebook.sweeps.rows.row import SweepRow

# The rates take a pass over every row, so they are made again only once the rows have grown by this factor.
RATES_GROWTH = 1.02


class SweepStream:
    """Sends each row once, and each long text once however many rows hold it."""

    kind = "sweep"

    def __init__(self, final: SweepOutput, hint: str) -> None:
        self._final = final
        self._hint = hint
        self.work = self._run = final.run
        self.heading = final.heading
        self._cards = [
            TextStream(row.feed, renderer(row.turn.options, final.format) if row.turn else html.plain)
            for row in (self._run.rows if final.cards else [])
        ]
        self._sent = self._rated = 0  # how many rows the page has, and how many its rates cover
        self._rates = PassRates(self._run, final.variants, []).as_html()
        self._text_numbers: dict[str, int] = {}
        self._status: dict[str, Any] = {}
        self._first_sent = self._run.first_sent
        self._with_notice: dict[int, SweepRow] = {}  # running rows that have a notice, such as of a loop

    def watch(self, callback: Callable[[], None]) -> None:
        self._run.on_graded = callback
        self._run.when_done(callback)
        for row in self._run.rows if self._cards else [self._first_sent]:
            row.feed.watch(callback)
        for row in self._run.rows:
            row.feed.watch(functools.partial(self._look_for_notice, row, callback))

    def setup(self) -> dict[str, Any]:
        final = self._final
        skeletons = [TextStream.skeleton()] * len(self._cards)
        rows = final.cards.around(skeletons) if final.cards else table_html(final.row_cells.columns)
        body = f'{final.sent}<div class="mlxn-rates">{self._rates}</div><div class="mlxn-rows">{rows}</div>'
        body += footnote(final.row_cells.inputs.note())
        return {"html": html.frame(self.heading, body), "hint": self._hint}

    def delta(self, last: bool) -> dict[str, Any]:
        rows = self._run.graded[self._sent :]
        self._sent += len(rows)
        delta = self._results(rows, self._text_numbers) if rows else {}
        if last or (rows and self._sent >= self._rated * RATES_GROWTH):
            self._rated = self._sent
            rates = PassRates(self._run, self._final.variants, self._run.graded[: self._sent])
            delta["rates"] = self._rates = rates.as_html()
        if any(cards := [card.delta(last) for card in self._cards]):
            delta["cards"] = cards
        if (status := self._progress()) != self._status:
            delta["status"] = self._status = status
        return delta

    def whole(self) -> dict[str, Any]:
        # Going through the rows in the same order gives each text the number that it had before.
        results = self._results(self._run.graded[: self._sent], {})
        return results | {"rates": self._rates, "cards": [card.whole() for card in self._cards], "status": self._status}

    def ending(self) -> dict[str, Any]:
        return {"note": "", "footer": html.note(self._hint, "plain")}

    def _results(self, rows: list[SweepRow], text_numbers: dict[str, int]) -> dict[str, Any]:
        """The rows, with those of their long texts that are not yet in `text_numbers`, which gains them."""
        if self._cards:
            return {"notes": [[row.index, card_note(row)] for row in rows]}
        texts = {}

        def numbered(cell: TableCell) -> TableCell:
            if not cell.whole:
                return cell
            if cell.whole not in text_numbers:
                text_numbers[cell.whole] = len(text_numbers)
                texts[str(text_numbers[cell.whole])] = cell.whole
            return replace(cell, text_number=text_numbers[cell.whole])

        cells = self._final.row_cells.cells
        table = [{"rank": RANKS[result_of(row)], "html": row_html(map(numbered, cells(row)))} for row in rows]
        return {"rows": table, "texts": texts}

    def _progress(self) -> dict[str, Any]:
        first, total = self._first_sent.feed, len(self._run.rows)
        if not self._sent and first.progress:
            return status_of(first)
        label = f"{self._sent:,} of {total:,} rows"
        # From the first token, as loading and the shared prefix are paid once.
        if 0 < self._sent < total and first.first_token_at:
            left = (time.perf_counter() - first.first_token_at) / self._sent * (total - self._sent)
            label += f" · about {f'{left / 60:.0f} min' if left > 90 else f'{max(left, 1):.0f} s'} left"
        return {
            "phase": "writing",
            "label": label,
            "share": round(self._sent / total, 3),
            "notice": self._notice(),
        }

    def _look_for_notice(self, row: SweepRow, callback: Callable[[], None]) -> None:
        if row.feed.ending:
            self._with_notice.pop(row.index, None)
        elif row.feed.notice and self._with_notice.get(row.index) is not row:
            self._with_notice[row.index] = row
            callback()

    def _notice(self) -> str:
        """The first row's notice, which may be about the whole engine, and that of one other running row."""
        others = (row.feed.notice for row in list(self._with_notice.values()) if row is not self._first_sent)
        return f"{self._first_sent.feed.notice} {next(others, '')}".strip()
