"""A sweep whose rows continue, or judge, those of an earlier sweep."""

from dataclasses import replace

from mlx_notebook.sweeps.inputs.grid import PREVIOUS, Axis, Combination, input_name
from mlx_notebook.sweeps.inputs.values import Cells
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows


def sweep_axis(run: SweepRows) -> Axis:
    """The rows of an earlier sweep, which may still be running. They keep their variants, index and keys."""
    # In a chain of sweeps `previous` is always the latest reply, but a user's column of that name is kept.
    outline = run.outline
    names = {column: column for column in run.columns if column != PREVIOUS}
    if PREVIOUS in run.columns and not run.has_previous:
        names = {column: column for column in run.columns} | {PREVIOUS: input_name(PREVIOUS, run.columns)}

    def kept(cells: Cells) -> Cells:
        return {names[column]: value for column, value in cells.items() if column in names}

    def point(at: int) -> Combination:
        row = run.rows[at]
        return replace(
            row.inputs,
            row=kept(row.inputs.row) | {PREVIOUS: row.reply},
            labels=kept(row.inputs.labels) | {PREVIOUS: row.reply.partial_text},  # This is set again when it has ended.
            variant=kept(row.inputs.variant),
            template=None,
            conversation=row.conversation,
            follows=row.outcome,
        )

    axis = Axis(
        "sweep",
        run.size,
        [*names.values(), PREVIOUS],
        point,
        run.levels,
        outline.has_own_index,
        variants={key: kept(labels) for key, labels in outline.variants.items()},
        slots=outline.slots,
        samples=outline.slots if outline.has_one_input else 1,
        variant_numbers=run.ledger.variant,
        note_used=run.note_used,
    )
    if grid := run.grid:
        return replace(axis, not_plain=grid.not_plain, nth=grid.nth, group=grid.group)
    return axis
