"""A sweep whose rows continue, or judge, those of an earlier sweep."""

from dataclasses import replace

from mlx_notebook.sweeps.inputs.grid import PREVIOUS, Axis, input_name
from mlx_notebook.sweeps.inputs.values import Cells
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows


def sweep_axis(run: SweepRows) -> Axis:
    """The rows of an earlier sweep, which may still be running. They keep their variants, index and keys."""
    # In a chain of sweeps `previous` is always the latest reply, but a user's column of that name is kept.
    names = {column: column for column in run.columns if column != PREVIOUS}
    if PREVIOUS in run.columns and not run.has_previous:
        names = {column: column for column in run.columns} | {PREVIOUS: input_name(PREVIOUS, run.columns)}

    def kept(cells: Cells) -> Cells:
        return {names[column]: value for column, value in cells.items() if column in names}

    points = [
        replace(
            row.inputs,
            row=kept(row.inputs.row) | {PREVIOUS: row.reply},
            labels=kept(row.inputs.labels) | {PREVIOUS: None},  # This is filled in when the reply has ended.
            variant=kept(row.inputs.variant),
            template=None,
            conversation=row.conversation,
            follows=row.outcome,
        )
        for row in run.rows
    ]
    return Axis("sweep", points, run.levels)
