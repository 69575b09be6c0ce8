"""A sweep's rows as the cells of a table, and which of them a saved output holds."""

from collections.abc import Callable

import numpy as np

from mlx_notebook.console import wording
from mlx_notebook.console.tool_wording import call_text, use_text
from mlx_notebook.formatting import clip
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.as_sent import examples_text
from mlx_notebook.notebook.views.thumbnails import IN_TABLE, thumbnail_url
from mlx_notebook.protocol.events import Finished
from mlx_notebook.sweeps.results import figures
from mlx_notebook.sweeps.results.input_columns import InputColumns
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.table import PREVIEW_CHARACTERS, CellTable, TableCell, cell
from mlx_notebook.sweeps.rows.ledger import RANK_OF_RESULT, RANKS, occurrences
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.stored_rows import RESULT_SORT_KEYS
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

MAX_SAVED_ROWS = 50


def explanation(row: SweepRow) -> str:
    """The row's error, or else its check's reason and whether its reply or its history was cut short."""
    if row.error:
        return str(row.error)
    lacks_history = isinstance(row.feed.ending, Finished) and row.feed.ending.dropped_messages
    ending = wording.ending(row.feed) if row.cut_short or lacks_history else ""
    return "\n".join(filter(None, (row.reason, ending)))


def saved_rows(run: SweepRows) -> list[SweepRow]:
    """At most MAX_SAVED_ROWS, by rank. Where not all of a rank fit, each variant and result gets an equal share."""
    ledger = run.ledger
    ranks = RANK_OF_RESULT[ledger.result]
    turns = occurrences(ledger.variant.astype(np.uint32) * len(RANKS) + ledger.result)
    chosen = np.lexsort((turns, ranks))[:MAX_SAVED_ROWS].tolist()
    return [run.row(index) for index in sorted(chosen, key=lambda index: (ranks[index], index))]


def _images_cell(row: SweepRow) -> TableCell:
    urls = tuple(thumbnail_url(image, IN_TABLE) for image in row.images)
    return TableCell(" ".join(map(str, row.images)), thumbnails=urls)


def _calls_cell(row: SweepRow) -> TableCell:
    uses = [use for _, use in row.feed.tool_uses]
    brief = ", ".join(call_text(use.name, use.arguments) + " failed" * bool(use.error) for use in uses)
    return TableCell(clip(brief, PREVIEW_CHARACTERS), "\n".join(map(use_text, uses)))


def _examples_cell(row: SweepRow) -> TableCell:
    answers = ", ".join(" ".join(answer.split()) for answer in row.examples[1::2])
    return TableCell(clip(answers, PREVIEW_CHARACTERS // 2), examples_text(row.examples))


_CELLS: dict[str, Callable[[SweepRow], TableCell]] = {
    "seed": lambda row: TableCell(str(row.reply.seed)),
    "images": _images_cell,
    "examples": _examples_cell,
    "calls": _calls_cell,
    "reply": lambda row: cell(row.reply.partial_text),
    "confidence": lambda row: TableCell("" if row.confidence is None else figures.confidence(row.confidence)),
}


class RowCells:
    """Each row as its number, inputs, reply and scores. The last two cells are its result and why."""

    def __init__(self, run: SweepRows, variants: Variants, as_text: bool = False) -> None:
        """nbval compares the text, so that leaves out a row's examples and its confidence."""
        traits, self._scores = run.traits, run.score_names
        self.shows_seed = traits.has_random_seed or run.samples > 1
        is_shown = {"seed": self.shows_seed, "images": traits.has_images, "calls": traits.runs_tools, "reply": True}
        extras = {"examples": traits.has_examples, "confidence": traits.has_among}
        is_shown |= {name: has and not as_text and name not in self._scores for name, has in extras.items()}
        self._shown = [name for name in _CELLS if is_shown[name]]
        results = [*self._shown, *self._scores, "result", "why"]
        self.inputs = InputColumns(run, variants, ["row", *results])
        self.columns = ["row", *self.inputs.names, *results]
        # These give each heading's place among the keys by which a stored row is sorted.
        of_results = enumerate((*RESULT_SORT_KEYS, *self._scores), len(run.levels) + len(run.columns))
        self.sort_keys = {name: at for at, name in of_results} | dict(
            zip(self.inputs.names, self.inputs.places, strict=True)
        )

    def cells(self, row: SweepRow) -> list[TableCell]:
        result = row.result
        return [
            TableCell(str(row.index)),
            *self.inputs.cells(row),
            *(_CELLS[name](row) for name in self._shown),
            *(TableCell("" if (score := row.scores[name]) is None else figures.number(score)) for name in self._scores),
            TableCell(result, colour=html.TONES["failed"] if RANKS[result] == 0 else ""),
            cell(explanation(row)),
        ]

    def table(self, rows: list[SweepRow]) -> CellTable:
        width = len(self.columns) - (not any(map(explanation, rows)))
        return CellTable(self.columns[:width], [self.cells(row)[:width] for row in rows])
