"""A sweep of a few rows, as replies side by side."""

from dataclasses import replace
from html import escape

from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.console import wording
from mlx_notebook.console.tool_wording import calls_among_text
from mlx_notebook.formatting import clip
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.as_sent import AsSent, examples_text
from mlx_notebook.notebook.views.reply_output import final_text, renderer, thinking_panel, tone_of
from mlx_notebook.notebook.views.sweep_rows import RowCells, explanation
from mlx_notebook.notebook.views.thumbnails import thumbnails
from mlx_notebook.notebook.views.tool_panels import calls_html
from mlx_notebook.sweeps.results import figures
from mlx_notebook.sweeps.results.labels import LABEL_CHARACTERS
from mlx_notebook.sweeps.results.table import TableCell, cell_html, cut, saved_length
from mlx_notebook.sweeps.rows.row import SweepRow

MAX_CARDS = 4


class Cards:
    def __init__(self, rows: list[SweepRow], cells: RowCells, format: str) -> None:
        self._rows, self._cells, self._format = rows, cells, format

    def around(self, bodies: list[str]) -> str:
        """The cards, each with its row's inputs above the HTML that is given for it."""
        border = f"border:1px solid gray;border-color:{html.BORDER};border-radius:4px"
        style = f"flex:1 1 130px;min-width:0;overflow-wrap:break-word;{border};padding:6px 10px"
        labels, length = [self._label(row) for row in self._rows], self._saved_length()
        cards = "".join(
            f'<div class="mlxn-card" style="{style}"><div style="{html.MUTED};font-weight:600">'
            f"{cell_html(replace(label, whole=cut(label.whole, length)))}</div>\n"
            f"{thumbnails(row.images)}{AsSent(examples=examples_text(row.examples) or None).as_html()}{body}</div>\n"
            for row, label, body in zip(self._rows, labels, bodies, strict=True)
        )
        return f'<div style="display:flex;flex-wrap:wrap;gap:8px">\n{cards}</div>\n'

    def as_html(self) -> str:
        length = self._saved_length()
        return self.around([self._reply(row, length) + card_note(row, length) for row in self._rows])

    def reasoning_as_text(self) -> list[str]:
        length = self._saved_length()
        return [f"[row {row.index}, reasoning]\n{cut(_thinking(row), length)}" for row in self._rows if _thinking(row)]

    def _label(self, row: SweepRow) -> TableCell:
        inputs = list(zip(self._cells.inputs.names, self._cells.inputs.cells(row), strict=True))
        inputs += [("seed", TableCell(str(row.reply.seed)))] * self._cells.shows_seed
        # A variant's label is a little longer than LABEL_CHARACTERS, and must not lose the end that tells it apart.
        short = [f"{name}={clip(' '.join(each.preview.split()), LABEL_CHARACTERS + 8)}" for name, each in inputs]
        whole = [f"{name}={each.whole or each.preview}" for name, each in inputs]
        return TableCell(", ".join(short), "" if short == whole else "\n".join(whole))

    def _saved_length(self) -> int:
        texts = [(self._label(row).whole, _thinking(row), row.reply.partial_text) for row in self._rows]
        explanations = [explanation(row) for row in self._rows if row.reply.done]
        return saved_length([*explanations, *(text for each in texts for text in each)])

    def _reply(self, row: SweepRow, length: int) -> str:
        if not row.question:
            return ""
        render, thinking = renderer(options_of(row.reply), self._format), cut(_thinking(row), length)
        calls = calls_html(calls_among_text(row.feed)[0], render)
        return (thinking and thinking_panel(thinking)) + calls + render(cut(final_text(row.feed, render), length))


def card_note(row: SweepRow, length: int | None = None) -> str:
    """How a row ended, with its verdict and scores. Its error or reason is cut to `length`, if that is given."""
    why = str(row.error or row.reason or "")
    why = why if length is None else cut(why, length)
    if row.met_fault:
        return html.note(f"Not run: {why}", "notice")
    if row.error:
        return html.note(f"Failed: {why}", "failed")
    notes = html.note("Stopped." if row.stopped else wording.ending(row.feed), tone_of(row.feed))
    if row.passed is not None:
        verdict = "Passed" if row.passed else "Did not pass"
        notes += html.note(f"{verdict}: {why}" if why else f"{verdict}.", "good" if row.passed else "failed")
    scores = [f"{name} {figures.number(score)}" for name, score in row.scores.items() if score is not None]
    scores += [] if row.confidence is None else [f"confidence {figures.confidence(row.confidence)}"]
    return notes + (f'<div style="{html.MUTED}">{escape(" · ".join(scores))}</div>\n' if scores else "")


def _thinking(row: SweepRow) -> str:
    return "".join(row.feed.thinking)
