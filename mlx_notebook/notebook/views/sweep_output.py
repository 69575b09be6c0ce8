"""A sweep's saved output: its pass rates, then a few replies side by side or a table with failures first."""

from collections import Counter
from html import escape
from typing import Any

from mlx_notebook.console import wording
from mlx_notebook.formatting import clip, inert, plural
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.as_sent import AsSent
from mlx_notebook.notebook.views.pass_rates import PassRates
from mlx_notebook.notebook.views.sweep_cards import MAX_CARDS, Cards
from mlx_notebook.notebook.views.sweep_pages import shown_runs
from mlx_notebook.notebook.views.sweep_rows import RowCells, saved_rows
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.running.run import SweepRun


class SweepOutput:
    def __init__(self, session: str, run: SweepRun, format: str, sent: AsSent, is_watched: bool = False) -> None:
        """If nobody watches, as under `refresh`, it leaves out what differs from one run to the next."""
        self.run, self.format, self._session, self._is_watched = run, format, session, is_watched
        self.sent = sent.as_html("of the first row, ")
        self.variants = Variants(run.outline.variants)
        self.row_cells = RowCells(run, self.variants)
        self.cards = Cards(list(run.rows), self.row_cells, format) if run.size <= MAX_CARDS else None
        shown_runs[run.store.token] = run

    @property
    def heading(self) -> str:
        traits = self.run.traits
        models = clip(", ".join(dict.fromkeys(map(wording.model_label, traits.model_names))), 200)
        numbers = "/".join(map(str, sorted(traits.turn_numbers)[:3]))
        heading = f"{self._session} · turn {numbers} · sweep of {plural(self.run.size, 'row')} · {models}"
        return heading + " · on a server" * traits.is_remote

    def around_rows(self, rows: str) -> str:
        """Its classes are for js/src/sweep-table.js. Unlike other attributes, they survive in an untrusted notebook."""
        table = (
            f" mlxn-table mlxn-ended-{self.run.ledger.ended}" + f" mlxn-run-{self.run.store.token}" * self._is_watched
        )
        return f'<div class="mlxn-rows{"" if self.cards else table}">\n{rows}</div>\n'

    def bundle(self) -> html.Bundle:
        """The output of a sweep that has ended. It does not depend on the order in which the rows ended."""
        run = self.run
        row_cells = RowCells(run, self.variants)  # Only now is it known which columns the check reads.
        cards = self.cards and Cards(list(run.rows), row_cells, self.format)
        rates, saved = PassRates(run, self.variants), saved_rows(run)
        table, results = row_cells.table(saved), +Counter(run.ledger.counts)
        text_table = RowCells(run, self.variants, as_text=True).table(saved)
        totals = " ".join(filter(None, (f"In all: {_listed(results)}.", row_cells.inputs.note())))
        left_out = ""
        if unsaved := results - Counter(row.result for row in saved):
            left_out = f"{len(saved)} rows are saved here, failures first. Left out: {_listed(unsaved)}."
        keeping = self._keeping() if self._is_watched else ""
        listing = (cards or table).as_html() + footnote(left_out)
        body = f"{self.sent}{rates.as_html()}{self.around_rows(listing)}{footnote(f'{totals} {keeping}'.strip())}"
        body += html.note(run.store.problem, "notice")
        reasoning = cards.reasoning_as_text() if cards else []
        left_out = left_out and f"{left_out} to_pandas() has all."
        lines = [self.heading, *rates.as_text(), *text_table.as_text(), *reasoning, *filter(None, (left_out, totals))]
        metadata: dict[str, Any] = {"ran_tools": True} if run.runs_tools else {}
        if aside := inert("".join(f"\n{note}" for note in rates.notes())):
            metadata["aside"] = aside
        return html.bundle(
            "\n".join(lines) + aside,
            html.frame(self.heading, body, "stopped" if results["stopped"] else "plain"),
            **metadata,
        )

    def _keeping(self) -> str:
        run, store = self.run, self.run.store
        reused = f"{run.reused:,} of them {'was' if run.reused == 1 else 'were'} reused." if run.reused else ""
        kept = f"Kept as run {store.number}: mn.Sweep.load({store.number}) opens it." if store.number else ""
        return f"{reused} {kept}".strip()


def footnote(text: str) -> str:
    return text and f'<div style="{html.MUTED};margin-top:4px">{escape(text)}</div>\n'


def _listed(results: Counter[str]) -> str:
    return ", ".join(f"{count:,} {result}" for result, count in sorted(results.items()))
