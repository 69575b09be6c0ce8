"""Which of a sweep's inputs a table shows, and their cells."""

from collections.abc import Collection
from typing import Any

from mlx_notebook.formatting import clip, plural
from mlx_notebook.sweeps.inputs.grid import input_name
from mlx_notebook.sweeps.inputs.values import as_text
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.table import TableCell, cell
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

USUAL_COLUMNS = 8


class InputColumns:
    """The index, every variant and every column that the sweep uses, then others while there is room.

    `taken` are the names of the table's other columns, and `without` the inputs that it has no use for.
    """

    def __init__(
        self, run: SweepRows, variants: Variants, taken: Collection[str], without: Collection[Any] = ()
    ) -> None:
        self._variants = variants
        columns = [column for column in run.columns if column not in without]
        unused = [column for column in columns if column not in run.used_columns and column not in variants.columns]
        self._hidden = unused[max(USUAL_COLUMNS - (len(columns) - len(unused)), 0) :]
        self._shown = [column for column in columns if column not in self._hidden]
        self._has_index = bool(run.index_names)
        # Each shown column's place among the index's levels and the inputs.
        self.places = [
            *range(len(run.index_names)),
            *(len(run.levels) + run.columns.index(each) for each in self._shown),
        ]
        self.names = ["index" if name is None else str(name) for name in run.index_names]
        self.names += [
            input_name(column, [*taken, *columns]) if column in taken else str(column) for column in self._shown
        ]

    def cells(self, row: SweepRow) -> list[TableCell]:
        cells = [cell(as_text(label)) for label in row.inputs.frame_index if self._has_index]
        labels = self._variants.labels(row.inputs.variant_key)
        for column in self._shown:
            text = as_text(row.inputs.labels[column])
            is_shortened = column in labels and labels[column] != text
            cells.append(TableCell(labels[column], text) if is_shortened else cell(text))
        return cells

    def note(self) -> str:
        """Which columns are left out, or "" if none is."""
        if not self._hidden:
            return ""
        return (
            f"Not shown: {plural(len(self._hidden), 'unused column')} ({clip(', '.join(map(str, self._hidden)), 200)})."
        )
