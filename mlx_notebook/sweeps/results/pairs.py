"""The paired rows of two variants or two sweeps, and what the pairs show."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.results.figures import points
from mlx_notebook.sweeps.results.labels import LABEL_CHARACTERS, Variants
from mlx_notebook.sweeps.results.matching import match_rows
from mlx_notebook.sweeps.results.statistics import SIGNIFICANCE, paired_p_value, rate_difference_interval
from mlx_notebook.sweeps.results.summary import clustered, has_one_input
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows


@dataclass(frozen=True)
class Pair:
    before: SweepRow
    after: SweepRow
    cluster: Hashable  # Pairs with the same cluster are not independent.

    @property
    def change(self) -> int:
        """+1 if the row was fixed, -1 if it was broken, and otherwise 0."""
        return bool(self.after.passed) - bool(self.before.passed)


class PairedResult:
    """The change in pass rate over the pairs in which both rows ran."""

    def __init__(self, before: str, after: str, pairs: list[Pair], ignored_columns: Sequence[str] = ()) -> None:
        self.before, self.after = before, after  # what to call each side
        self.pairs = [pair for pair in pairs if pair.before.ran and pair.after.ran]
        if not self.pairs:
            raise ChatError("No input finished on both sides, so there is nothing to compare. Run the sweep again.")
        self._ignored_columns = ignored_columns
        self.left_out = len(pairs) - len(self.pairs)
        self.changed = [pair for pair in self.pairs if pair.change]
        self.fixed = sum(pair.change > 0 for pair in self.changed)
        self.broken = len(self.changed) - self.fixed
        self.difference = (self.fixed - self.broken) / len(self.pairs)
        changes = clustered((pair.cluster, pair.change) for pair in self.pairs)
        self._clusters = len(changes)
        self.interval = rate_difference_interval(changes)
        self.p_value = paired_p_value(changes)

    def sentences(self) -> str:
        """The rows fixed and broken, whether that could be chance, and what else bears on the result."""
        low, high = (points(end) for end in self.interval)
        if self.p_value >= SIGNIFICANCE:
            verdict = "That could be chance"
        else:
            verdict = f"It is {'better' if self.difference > 0 else 'worse'}, and that is unlikely to be chance"
        p_value = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.{3 if self.p_value < 0.1 else 2}f}"
        # Long labels would bury the result. Wherever these sentences are shown, so are the labels, in this order.
        is_long = max(len(self.before), len(self.after)) > LABEL_CHARACTERS
        before, after = ("the first variant", "the second") if is_long else (self.before, self.after)
        text = (
            f"Against {before}, {after} fixed {plural(self.fixed, 'row')} and broke {self.broken:,} "
            f"of {len(self.pairs):,}: {points(self.difference)} points (95% interval {low} to {high}). "
            f"{verdict} ({p_value})."
        )
        if self._clusters < len(self.pairs):
            text += f" Rows of one input count together, so this rests on {plural(self._clusters, 'input')}."
        if errors := sum(bool(pair.before.error or pair.after.error) for pair in self.changed):
            text += f" An error accounts for {errors:,} of the changes."
        if self.left_out:
            text += f" This leaves out {plural(self.left_out, 'pair')} with a row that was stopped or not run."
        if ignored := self._ignored_columns:
            text += f" Rows were paired without the column{'s' * (len(ignored) > 1)} {', '.join(ignored)}."
        return text


def compare_variants(run: SweepRows) -> PairedResult:
    """The second variant of a sweep against its first. It waits."""
    _require_check(run, "This sweep")
    variants = Variants(run.rows)
    if len(variants.values) == 1:
        raise ChatError(
            "This sweep has one variant, so there is nothing to compare it with. "
            "Pass an earlier sweep, as in runs.compare(before), or give --prompts two prompts."
        )
    if len(variants.values) > 2:
        raise ChatError(
            f"This sweep has {len(variants.values):,} variants, of {' and '.join(map(str, variants.columns))}, and a "
            "comparison takes two. Sweep two of them, with the inputs in a table, or see them all in summary()."
        )
    before, after = ([row for row in run.rows if row.inputs.variant_key == key] for key in variants.values)
    by_input = not has_one_input(before)
    pairs = [
        Pair(old, new, new.inputs.content if by_input else new.index)
        for old, new in zip(before, after, strict=True)  # Each variant has the same inputs, in the same order.
    ]
    first, second = map(variants.name, variants.values)
    run.wait()
    return PairedResult(first, second, pairs)


def compare_sweeps(before: SweepRows, after: SweepRows) -> PairedResult:
    """One sweep against an earlier one. Their rows may be in any order. It waits for both."""
    _require_check(before, "The earlier sweep")
    _require_check(after, "This sweep")
    if before.samples != after.samples:
        raise ChatError(
            f"The earlier sweep has {plural(before.samples, 'sample')} of each input and this one has "
            f"{after.samples:,}, so their rows do not pair up. Run both with the same number."
        )
    before.wait()
    after.wait()  # Pairing needs to know which columns the checks read.
    several = any(len({row.inputs.variant_key for row in run.rows}) > 1 for run in (before, after))
    match = match_rows(before, after, by_variant=several)
    pairs = []
    by_input = not has_one_input(after.rows)
    for old, row in match.rows:
        # With --samples and no table, the variants stand in for the inputs.
        cluster = row.inputs.content if by_input else row.inputs.variant_key if several else row.index
        pairs.append(Pair(old, row, cluster))
    return PairedResult("the earlier sweep", "this sweep", pairs, match.ignored_columns)


def _require_check(run: SweepRows, subject: str) -> None:
    if not run.has_check:
        raise ChatError(f"{subject} has no check, so no row passed or failed. Run it with --expect.")
