"""How well a sweep's verdicts, such as a judge's, agree with the user's own."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.values import as_cell
from mlx_notebook.sweeps.results import figures
from mlx_notebook.sweeps.results.input_columns import InputColumns
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.report import Report
from mlx_notebook.sweeps.results.statistics import Clusters, estimate_rate
from mlx_notebook.sweeps.results.table import CellTable, TableCell, cell
from mlx_notebook.sweeps.rows.ledger import RESULTS
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

MAX_SHOWN_ROWS = 50


class Agreement(Report):
    """`rate` is the share of the labelled rows on which the two agree, and `kappa` is Cohen's.

    `false_passes` and `false_fails` count the rows that the sweep passed, and failed, against their labels.
    """

    def __init__(self, run: SweepRows, labels: Any) -> None:
        if not run.has_check:
            raise ChatError("This sweep has no check, so it has no verdicts. Run it with --expect.")
        labelled, verdicts = _by_row(run, labels), {RESULTS.index("pass"): True, RESULTS.index("fail"): False}
        judged = {row: own for row, own in sorted(labelled.items()) if run.ledger.result[row] in verdicts}
        if not judged:
            raise ChatError("No row has both a label and a verdict. Label some rows that passed or failed.")
        self._run, self._size, self._left_out = run, len(judged), len(labelled) - len(judged)
        self._wrong = [row for row, own in judged.items() if own != run.ledger.passed[row]]
        self._counts = counts = Counter((bool(run.ledger.passed[row]), own) for row, own in judged.items())
        self.false_passes, self.false_fails = counts[True, False], counts[False, True]
        self.rate = (self._size - len(self._wrong)) / self._size
        ours, theirs = (sum(n for pair, n in counts.items() if pair[side]) / self._size for side in (0, 1))
        by_chance = ours * theirs + (1 - ours) * (1 - theirs)
        self.kappa = (self.rate - by_chance) / (1 - by_chance) if by_chance < 1 else float("nan")

    def _parts(self) -> list[str | CellTable]:
        size, counts = self._size, self._counts
        low, high = estimate_rate(Clusters.of(np.arange(size), np.arange(size) >= len(self._wrong))).interval or (0, 1)
        bad, good = (counts[True, own] + counts[False, own] for own in (False, True))
        kappa = f"Kappa is {self.kappa:.2f}, where 0 is chance and 1 is full agreement."
        text = (
            f"The verdicts agree with {size - len(self._wrong):,} of {plural(size, 'label')}: "
            f"{figures.percent(self.rate)} (95% interval {low:.0%} to {high:.0%}). "
            f"{kappa if bad and good else 'Kappa says nothing until the labels have both passes and failures.'} "
            f"The sweep passed {self.false_passes:,} of the {bad:,} that should fail, "
            f"and failed {self.false_fails:,} of the {good:,} that should pass."
        )
        if self._left_out:
            text += f" This leaves out {plural(self._left_out, 'labelled row')} with an error, or with no verdict."
        inputs = InputColumns(self._run, Variants(self._run.outline.variants), ("row", "reply", "mistake"))
        rows = [
            [TableCell(str(row.index)), *inputs.cells(row), cell(row.reply.partial_text)]
            + [TableCell("false pass" if row.passed else "false fail")]
            for row in map(self._run.row, self._wrong[:MAX_SHOWN_ROWS])
        ]
        return [text, CellTable(["row", *inputs.names, "reply", "mistake"], rows)] if rows else [text]


def _by_row(run: SweepRows, labels: Any) -> dict[int, bool]:
    """Labels go by the index of `to_pandas()`. One for every row goes in order, so it suits an index that repeats."""
    is_series = is_from(labels, "pandas", "Series")
    if isinstance(labels, Mapping) or is_series:
        index = [_index_label(run, row) for row in range(run.size)]
        is_in_order = is_series and labels.index.tolist() == index
        pairs: Iterable[tuple[int, Any]] = enumerate(labels) if is_in_order else _found(index, labels.items())
    elif (isinstance(labels, Sequence) or hasattr(labels, "shape")) and len(labels) == run.size:
        pairs = enumerate(labels)
    else:
        raise ChatError(
            "agreement takes your own verdicts by index, as a dict or a Series such as {0: True, 5: False}, "
            f"or a list with one for each of the {run.size:,} rows, in which None is no verdict."
        )
    by_row = {row: verdict for row, label in pairs if (verdict := as_cell(label)) is not None}
    for verdict in by_row.values():
        if not (isinstance(verdict, int | float) and verdict in (0, 1)):
            raise ChatError(f"A label must be True or False, not {verdict!r:.40}. Convert it, as in labels == 'yes'.")
    return {row: bool(verdict) for row, verdict in by_row.items()}


def _index_label(run: SweepRows, row: int) -> Any:
    labels = run.inputs(row).frame_index if run.levels else (row,)
    return labels[0] if len(labels) == 1 else labels


def _found(index: list[Any], labels: Iterable[tuple[Any, Any]]) -> Iterable[tuple[int, Any]]:
    rows, counts = {label: row for row, label in enumerate(index)}, Counter(index)
    for label, verdict in labels:
        if label not in rows:
            raise ChatError(f"The sweep has no row with the index {label!r:.60}. Take the index from its to_pandas().")
        if counts[label] > 1:
            raise ChatError(
                f"{counts[label]} rows have the index {label!r:.60}, as with variants or samples. "
                "Give a list with an item for each row, and None for those that have no label."
            )
        yield rows[label], verdict
