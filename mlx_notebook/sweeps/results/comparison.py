"""A paired comparison, as users hold it."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import input_name
from mlx_notebook.sweeps.results import figures
from mlx_notebook.sweeps.results.changes import Changes, changes_between, in_words
from mlx_notebook.sweeps.results.frames import index_of
from mlx_notebook.sweeps.results.input_columns import InputColumns
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.pairs import compare_sweeps, compare_variants
from mlx_notebook.sweeps.results.report import Report
from mlx_notebook.sweeps.results.statistics import Clusters, estimate_mean
from mlx_notebook.sweeps.results.table import CellTable, TableCell, cell
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

MAX_SHOWN_ROWS = 50
PAIRS_READ_FOR_CHANGES = 10
_CHANGES = {-1: "broken", 1: "fixed"}
_FRAME_COLUMNS = ("change", "reply_before", "reply_after", "error_before", "error_after", "seed_before", "seed_after")


class Pair(NamedTuple):
    before: SweepRow
    after: SweepRow
    change: int  # +1 if the row was fixed, and -1 if it was broken


class Comparison(Report):
    """How the pass rate changed, row by row, from one variant or sweep to another.

    `fixed` and `broken` count the rows that went from failing to passing, and back. `difference` is the change in
    pass rate and `interval` its 95% interval. `p_value` is the chance of so large a change if neither were better.
    """

    def __init__(self, run: SweepRows, before: SweepRows | None, variants: Any = None, on: Any = None) -> None:
        if not (variants is None or (isinstance(variants, tuple | list) and len(variants) == 2)):
            raise ChatError(f"variants takes two, the earlier and the later, and got {variants!r:.80}. Give a pair.")
        if on is not None and not before:
            raise ChatError("on pairs the rows of two sweeps, and variants share theirs. Pass the earlier sweep too.")
        columns = on if isinstance(on, list | None) else list(on) if isinstance(on, tuple) else [on]
        self._run = run
        result = self._result = (
            compare_sweeps(before, run, variants, columns) if before else compare_variants(run, variants)
        )
        self.fixed, self.broken = result.fixed, result.broken
        self.difference, self.interval, self.p_value = result.difference, result.interval, result.p_value
        self._variants = Variants(run.outline.variants)
        # A column of variants says nothing here, unless each pair lies within one of several variants.
        self._without = [] if before and not variants and len(self._variants.values) > 1 else self._variants.columns
        self._scores = [name for name in run.score_names if name in (before or run).score_names]
        self._warnings = list(dict.fromkeys([*(before or run).warnings, *run.warnings]))
        old, new = (side.of(side.run.ledger.reply) for side in (result.before, result.after))
        if same := int(((old == new) & (result.changes != 0) & ~result.has_error).sum()):
            self._warnings.append(
                f"{same:,} of the rows that changed {'has' if same == 1 else 'have'} the same reply on both sides, "
                "so it is the check, its judge or a label that changed, and not the answer."
            )

    @functools.cached_property
    def changes(self) -> Changes:
        """What differs between the sides, such as `prompt`, `model` or `temp`, each with its value before and after."""
        before, after = self._result.before, self._result.after
        _, firsts = np.unique(after.of(after.run.ledger.variant), return_index=True)
        places = [*firsts[:PAIRS_READ_FOR_CHANGES], *np.flatnonzero(self._result.changes)[:PAIRS_READ_FOR_CHANGES]]
        return changes_between(before.run, after.run, ((int(before.rows[at]), int(after.rows[at])) for at in places))

    def to_pandas(self) -> Any:
        """The rows that changed, under the input table's index: their inputs, `change` and both sides' replies."""
        pandas, records, labels = import_pandas("to_pandas"), [], []
        inputs = [column for column in self._run.columns if column not in self._without]
        names = [input_name(column, inputs) if column in _FRAME_COLUMNS else column for column in inputs]
        for pair in map(self._pair, np.flatnonzero(self._result.changes)):
            records.append([*(pair.after.inputs.labels[column] for column in inputs), *_results(pair)])
            labels.append(pair.after.inputs.frame_index)
        return pandas.DataFrame(records, columns=[*names, *_FRAME_COLUMNS], index=index_of(self._run, labels))

    def _parts(self) -> list[str | CellTable]:
        warnings = [f"Warning: {warning}" for warning in self._warnings]
        return [*warnings, self._result.sentences(), self._measures(), *self._changed_rows()]

    def _notes(self) -> list[str]:
        return [f"Changed {in_words(name, *values)}" for name, values in self.changes.items()]

    def _pair(self, at: Any) -> Pair:
        before, after = (side.run.row(int(side.rows[at])) for side in (self._result.before, self._result.after))
        return Pair(before, after, int(self._result.changes[at]))

    def _measures(self) -> CellTable:
        result = self._result
        passes = [int(side.of(side.run.ledger.passed).sum()) for side in (result.before, result.after)]
        rates = [f"{figures.percent(count / result.size)} ({count:,} of {result.size:,})" for count in passes]
        low, high = map(figures.points, result.interval)
        rows = [["passed", *rates, f"{figures.points(result.difference)} points (95% interval {low} to {high})"]]
        rows += filter(None, map(self._score_measure, self._scores))
        return CellTable(
            ["measure", result.before.name, result.after.name, "difference"], [[*map(TableCell, row)] for row in rows]
        )

    def _score_measure(self, name: str) -> list[str]:
        """A score's two means and its paired difference, over the pairs that have it on both sides."""
        result = self._result
        old, new = (side.of(side.run.ledger.scores[name]) for side in (result.before, result.after))
        if not (scored := ~np.isnan(new - old)).any():
            return []
        change = estimate_mean(Clusters.of(result.clusters, new - old))
        over = f", over {plural(change.count, 'pair')}" if change.count < result.size else ""
        difference = f"{'+' * (change.mean > 0)}{figures.number(change.mean)} ({figures.mean_interval(change)})"
        return [
            f"mean {name}{over}",
            *(figures.number(math.fsum(side[scored]) / change.count) for side in (old, new)),
            difference,
        ]

    def _changed_rows(self) -> list[str | CellTable]:
        """As many broken rows as fixed ones, as far as there are any, with the broken ones first."""
        if not (changed := self._result.fixed + self._result.broken):
            return []
        kinds = (np.flatnonzero(self._result.changes == change)[:MAX_SHOWN_ROWS] for change in _CHANGES)
        alternating = [at for places in itertools.zip_longest(*kinds) for at in places if at is not None]
        shown = sorted(map(self._pair, alternating[:MAX_SHOWN_ROWS]), key=lambda pair: pair.change)
        inputs = InputColumns(self._run, self._variants, ("row", "change", "before", "after"), self._without)
        rows = [
            [TableCell(str(pair.after.index)), TableCell(_CHANGES[pair.change]), *inputs.cells(pair.after)]
            + [_outcome(pair.before), _outcome(pair.after)]
            for pair in shown
        ]
        more = changed - len(shown)
        notes = [f"Not shown: {plural(more, 'more changed row')}. to_pandas() has all." if more else "", inputs.note()]
        return [CellTable(["row", "change", *inputs.names, "before", "after"], rows), *filter(None, notes)]


def _results(pair: Pair) -> list[Any]:
    """The values for _FRAME_COLUMNS."""
    rows = pair.before, pair.after
    replies, seeds = [row.reply.partial_text for row in rows], [row.reply.seed for row in rows]
    return [_CHANGES[pair.change], *replies, *(str(row.error) if row.error else None for row in rows), *seeds]


def _outcome(row: SweepRow) -> TableCell:
    remark = f"[Error: {row.error}]" if row.error else row.reason and f"[{row.reason}]"
    return cell("\n".join(filter(None, (row.reply.partial_text, remark))))
