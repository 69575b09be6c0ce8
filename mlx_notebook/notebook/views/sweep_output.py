"""A sweep's saved output: its pass rates, then a few replies side by side or a table with failures first."""

from collections import Counter
from html import escape
from typing import Any

from mlx_notebook.console import wording
from mlx_notebook.formatting import clip, plural
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.as_sent import AsSent
from mlx_notebook.notebook.views.pass_rates import PassRates
from mlx_notebook.notebook.views.sweep_cards import MAX_CARDS, Cards
from mlx_notebook.notebook.views.sweep_rows import RowCells, result_of, saved_rows
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.running.run import SweepRun


class SweepOutput:
    def __init__(self, session: str, run: SweepRun, format: str, sent: AsSent) -> None:
        self.run, self.format = run, format
        self.sent = sent.as_html("of the first row, ")
        self.variants = Variants(run.rows)
        self.row_cells = RowCells(run, self.variants)
        self.cards = Cards(run.rows, self.row_cells, format) if len(run.rows) <= MAX_CARDS else None
        turns = [row.turn for row in run.rows if row.turn]
        models = list(dict.fromkeys(wording.model_label(turn.model.name) for turn in turns))
        numbers = "/".join(map(str, sorted({turn.reply.turn for turn in turns})[:3]))
        size = plural(len(run.rows), "row")
        self.heading = f"{session} · turn {numbers} · sweep of {size} · {clip(', '.join(models), 200)}"
        self.heading += " · on a server" if any(turn.model.base_url for turn in turns) else ""

    def bundle(self) -> html.Bundle:
        """The output of a sweep that has ended. It does not depend on the order in which the rows ended."""
        rows = self.run.rows
        row_cells = RowCells(self.run, self.variants)  # Only now is it known which columns the check reads.
        cards = self.cards and Cards(rows, row_cells, self.format)
        rates = PassRates(self.run, self.variants, rows)
        saved = saved_rows(rows)
        table = row_cells.table(saved)
        results = Counter(map(result_of, rows))
        totals = " ".join(filter(None, (f"In all: {_listed(results)}.", row_cells.inputs.note())))
        left_out = ""
        if unsaved := results - Counter(map(result_of, saved)):
            left_out = (
                f"{len(saved)} rows are saved here, failures first. Left out: {_listed(unsaved)}. to_pandas() has all."
            )
        # On the page where the sweep ran, the live table takes the place of all that is in mlxn-rows.
        listing = (cards or table).as_html() + footnote(left_out)
        body = f'{self.sent}{rates.as_html()}<div class="mlxn-rows">\n{listing}</div>\n{footnote(totals)}'
        reasoning = cards.reasoning_as_text() if cards else []
        lines = [self.heading, *rates.as_text(), *table.as_text(), *reasoning, *filter(None, (left_out, totals))]
        metadata: dict[str, Any] = {"ran_tools": True} if self.run.runs_tools else {}
        return html.bundle(
            "\n".join(lines),
            html.frame(self.heading, body, "stopped" if results["stopped"] else "plain"),
            **metadata,
        )


def footnote(text: str) -> str:
    return text and f'<div style="{html.MUTED};margin-top:4px">{escape(text)}</div>\n'


def _listed(results: Counter[str]) -> str:
    return ", ".join(f"{count:,} {result}" for result, count in sorted(results.items()))
