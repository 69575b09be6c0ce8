"""A sweep's saved output: pass rates, then a few replies side by side or the start of a table."""

from collections import Counter
from html import escape

from mlx_notebook.chat.sweeps.run import SweepRow, SweepRun
from mlx_notebook.console import wording
from mlx_notebook.formatting import clip, plural
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.pass_rates import PassRates, label_of, show_value
from mlx_notebook.notebook.views.reply_output import final_text, renderer, thinking_panel, tone_of

MAX_CARDS = 4
MAX_SAVED_ROWS = 50
MAX_COLUMNS = 8
CELL_CHARACTERS = 200
CARD_CHARACTERS = 20_000


def result_of(row: SweepRow) -> str:
    if row.error:
        return "error"
    if row.feed.lost:
        return "stopped"
    if row.passed is not None:
        return "pass" if row.passed else "fail"
    return "cut short" if row.reply.finish_reason == "length" else "done"


class SweepOutput:
    def __init__(self, session: str, run: SweepRun, format: str) -> None:
        self.run = run
        self.format = format
        self.has_cards = len(run.rows) <= MAX_CARDS
        self._inputs = run.columns[:MAX_COLUMNS]
        self._shows_seed = any(row.turn and row.turn.random_seed for row in run.rows) or run.samples > 1
        self.columns = ["row", *map(str, self._inputs), *["seed"] * self._shows_seed, "reply", "result"]
        turns = [row.turn for row in run.rows if row.turn]
        models = list(dict.fromkeys(wording.model_label(turn.model.name) for turn in turns))
        numbers = "/".join(map(str, sorted({turn.reply.turn for turn in turns})[:3]))
        size = plural(len(run.rows), "row")
        self.heading = f"{session} · turn {numbers} · sweep of {size} · {clip(', '.join(models), CELL_CHARACTERS)}"

    def cells(self, row: SweepRow) -> list[str]:
        inputs = [show_value(row.inputs.labels[column], CELL_CHARACTERS) for column in self._inputs]
        said = "\n".join(filter(None, (clip(row.reply.partial_text, CELL_CHARACTERS), str(row.error or ""))))
        seed = [str(row.reply.seed)] * self._shows_seed
        return [str(row.index), *inputs, *seed, clip(said, 3 * CELL_CHARACTERS), result_of(row)]

    def card_label(self, row: SweepRow) -> str:
        seed = {"seed": row.reply.seed} if self._shows_seed else {}
        return label_of({column: row.inputs.labels[column] for column in self._inputs} | seed)

    def card_note(self, row: SweepRow) -> str:
        if row.error:
            return html.note(f"Failed: {row.error}", "failed")
        ending = "Stopped." if row.feed.lost else wording.ending(row.feed)
        verdict = {True: html.note("Passed.", "good"), False: html.note("Did not pass.", "failed"), None: ""}
        return html.note(ending, tone_of(row.feed)) + verdict[row.passed]

    def cards(self, bodies: list[str]) -> str:
        style = f"flex:1 1 130px;min-width:0;border:1px solid {html.BORDER};border-radius:4px;padding:6px 10px"
        cards = "".join(
            f'<div class="mlxn-card" style="{style}">'
            f'<div style="{html.MUTED};font-weight:600">{escape(self.card_label(row))}</div>\n{body}</div>\n'
            for row, body in zip(self.run.rows, bodies, strict=True)
        )
        return f'<div style="display:flex;flex-wrap:wrap;gap:8px">\n{cards}</div>\n'

    def bundle(self) -> html.Bundle:
        rows, rates = self.run.rows, PassRates(self.run.rows)
        for row in rows:
            rates.count(row)
        results = Counter(map(result_of, rows))
        totals = ", ".join(f"{count:,} {result}" for result, count in sorted(results.items()))
        if len(rows) > MAX_SAVED_ROWS:
            totals += f". The first {MAX_SAVED_ROWS} rows are saved here, and to_pandas() has all"
        table = [self.cells(row) for row in rows[:MAX_SAVED_ROWS]]
        details = self.cards([self._card_body(row) for row in rows]) if self.has_cards else self._table(table)
        totals_html = f'<div style="{html.MUTED};margin-top:4px">{totals}.</div>\n'
        body = f'{rates.as_html()}<div class="mlxn-rows">\n{details}{totals_html}</div>\n'
        lines = [" | ".join(" ".join(cell.split()) for cell in cells) for cells in [self.columns, *table]]
        text = "\n".join([self.heading, *rates.as_text(), *lines, f"{totals}."])
        whole = "\n".join([text, *filter(None, map(self._left_out_of_line, rows[:MAX_SAVED_ROWS]))])
        frame = html.frame(self.heading, body, "stopped" if results["stopped"] else "plain")
        return html.bundle(whole, frame, earlier_texts=[text])

    def _left_out_of_line(self, row: SweepRow) -> str:
        """The reply as the HTML shows it, if the row's line of text cuts it or loses its white space."""
        text = clip(row.reply.partial_text, CARD_CHARACTERS if self.has_cards else CELL_CHARACTERS)
        thinking = clip("".join(row.feed.thinking), CARD_CHARACTERS) if self.has_cards else ""
        if not thinking and text == " ".join(clip(text, CELL_CHARACTERS).split()):
            return ""
        return "\n".join(filter(None, [f"[Row {row.index}]", thinking and f"[Reasoning]\n{thinking}\n[Answer]", text]))

    def _card_body(self, row: SweepRow) -> str:
        if not row.turn:
            return self.card_note(row)
        render, thinking = (
            renderer(row.turn.options, self.format),
            clip("".join(row.feed.thinking), CARD_CHARACTERS),
        )
        answer = render(clip(final_text(row.feed, render), CARD_CHARACTERS))
        return (thinking and thinking_panel(thinking)) + answer + self.card_note(row)

    def _table(self, table: list[list[str]]) -> str:
        def line(tag: str, cells: list[str]) -> str:
            style = "text-align:left;white-space:pre-wrap"
            return "<tr>" + "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>\n"

        body = "".join(line("td", cells) for cells in table)
        return (
            '<div style="max-height:420px;overflow:auto;overflow-wrap:normal" tabindex="0">'
            '<table style="margin:0;table-layout:auto">\n'
            f"<thead>{line('th', self.columns)}</thead><tbody>\n{body}</tbody></table></div>\n"
        )
