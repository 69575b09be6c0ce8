"""The messages that bring a live view of a sweep up to date. js/src/sweep-view.js reads them."""

import time
from collections.abc import Callable
from typing import Any

from mlx_notebook.chat.sweeps.run import SweepRow
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.pass_rates import PassRates
from mlx_notebook.notebook.views.reply_output import renderer
from mlx_notebook.notebook.views.reply_stream import TextStream, status_of
from mlx_notebook.notebook.views.sweep_output import SweepOutput


class SweepStream:
    kind = "sweep"

    def __init__(self, final: SweepOutput, hint: str) -> None:
        self._final = final
        self._hint = hint
        self.work = self._run = final.run
        self.heading = final.heading
        self._rates = PassRates(self._run.rows)
        self._cards = [
            TextStream(row.feed, renderer(row.turn.options, final.format) if row.turn else html.plain)
            for row in (self._run.rows if final.has_cards else [])
        ]
        self._sent = 0
        self._status: dict[str, Any] = {}
        self._first_sent = self._run.first_sent

    def watch(self, callback: Callable[[], None]) -> None:
        self._run.on_scored = callback
        self._run.when_done(callback)
        for row in self._run.rows if self._cards else [self._first_sent]:
            row.feed.watch(callback)

    def setup(self) -> dict[str, Any]:
        cards = self._final.cards([TextStream.skeleton()] * len(self._cards)) if self._cards else ""
        body = f'<div class="mlxn-rates"></div><div class="mlxn-rows">{cards}</div>'
        return {"html": html.frame(self.heading, body), "hint": self._hint, "columns": self._final.columns}

    def delta(self, last: bool) -> dict[str, Any]:
        rows = self._run.scored[self._sent :]
        self._sent += len(rows)
        for row in rows:
            self._rates.count(row)
        delta = self._results(rows) if rows else {}
        if any(cards := [card.delta(last) for card in self._cards]):
            delta["cards"] = cards
        if (status := self._progress()) != self._status:
            delta["status"] = self._status = status
        return delta

    def whole(self) -> dict[str, Any]:
        cards = [card.whole() for card in self._cards]
        return self._results(self._run.scored[: self._sent]) | {"cards": cards, "status": self._status}

    def ending(self) -> dict[str, Any]:
        return {"note": "", "footer": html.note(self._hint, "plain")}

    def _results(self, rows: list[SweepRow]) -> dict[str, Any]:
        if self._cards:
            return {
                "rates": self._rates.as_html(),
                "notes": [[row.index, self._final.card_note(row)] for row in rows],
            }
        return {"rates": self._rates.as_html(), "rows": [self._final.cells(row) for row in rows]}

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
            "notice": first.notice,
        }
