"""The paired rows of two variants or two sweeps, and what the pairs show."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import VariantKey
from mlx_notebook.sweeps.results.figures import points
from mlx_notebook.sweeps.results.labels import LABEL_CHARACTERS, Variants
from mlx_notebook.sweeps.results.matching import MatchedRows, match_rows
from mlx_notebook.sweeps.results.statistics import (
    SIGNIFICANCE,
    Clusters,
    holm,
    paired_p_value,
    rate_difference_interval,
)
from mlx_notebook.sweeps.rows.ledger import RESULTS, Indexes
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows


class Side(NamedTuple):
    """One side of the pairs."""

    name: str
    run: SweepRows
    rows: Indexes

    def of(self, field: Any) -> Any:
        """Its rows' values in one of its ledger's arrays."""
        return field[self.rows]


class PairedResult:
    """The change in pass rate over the pairs in which both rows ran. `count` is the number of pairs in all."""

    def __init__(self, before: Side, after: Side, count: int, clusters: Any, match: MatchedRows | None = None) -> None:
        """Pairs with the same value in `clusters` are not independent."""
        ran = before.of(before.run.ledger.ran) & after.of(after.run.ledger.ran)
        self.before, self.after = (side._replace(rows=side.rows[ran]) for side in (before, after))
        self.size, self.clusters = int(ran.sum()), clusters[ran]
        if not self.size:
            raise ChatError("No input finished on both sides, so there is nothing to compare. Run the sweep again.")
        self._match, self.left_out = match, count - self.size
        old, new = (side.of(side.run.ledger.passed).astype(np.int8) for side in (self.before, self.after))
        self.changes = new - old  # +1 where a row was fixed, and -1 where it was broken
        self.fixed, self.broken = int((self.changes > 0).sum()), int((self.changes < 0).sum())
        self.difference = (self.fixed - self.broken) / self.size
        errors = [side.of(side.run.ledger.result) == RESULTS.index("error") for side in (self.before, self.after)]
        self.has_error = errors[0] | errors[1]
        changes = Clusters.of(self.clusters, self.changes)
        self._clusters = len(changes)
        self.interval = rate_difference_interval(changes)
        self.p_value = paired_p_value(changes)

    def sentences(self) -> str:
        """The rows fixed and broken, whether that could be chance, and what else bears on the result."""
        low, high = (points(end) for end in self.interval)
        # Long labels would bury the result. Wherever these sentences are shown, so are the labels, in this order.
        is_long = max(len(self.before.name), len(self.after.name)) > LABEL_CHARACTERS
        before, after = ("the first variant", "the second") if is_long else (self.before.name, self.after.name)
        text = (
            f"Against {before}, {after} fixed {plural(self.fixed, 'row')} and broke {self.broken:,} "
            f"of {self.size:,}: {points(self.difference)} points (95% interval {low} to {high}). "
            f"{self.verdict(self.p_value)}"
        )
        if self._clusters < self.size:
            text += f" Rows of one input count together, so this rests on {plural(self._clusters, 'input')}."
        if errors := int(self.has_error[self.changes != 0].sum()):
            text += f" An error accounts for {errors:,} of the changes."
        if self.left_out:
            text += f" This leaves out {plural(self.left_out, 'pair')} with a row that was stopped or not run."
        if unmatched := self._match and self._match.unmatched:
            text += f" It leaves out {plural(unmatched, 'row')} that only one side has."
        if ignored := self._match and self._match.ignored_columns:
            text += f" Rows were paired without the column{'s' * (len(ignored) > 1)} {', '.join(ignored)}."
        return text

    def verdict(self, p_value: float) -> str:
        verdict = f"It is {'better' if self.difference > 0 else 'worse'}, and that is unlikely to be chance"
        shown = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.{3 if p_value < 0.1 else 2}f}"
        return f"{'That could be chance' if p_value >= SIGNIFICANCE else verdict} ({shown})."


def compare_variants(run: SweepRows, chosen: Sequence[Any] | None = None) -> PairedResult:
    """The second of two chosen variants against the first. A sweep of only two needs none chosen. It waits."""
    _require_check(run, "This sweep")
    variants = Variants(run.outline.variants)
    if len(variants.values) == 1:
        raise ChatError(
            "This sweep has one variant, so there is nothing to compare it with. "
            "Pass an earlier sweep, as in runs.compare(before), or give --prompts two prompts."
        )
    if len(variants.values) > 2 and chosen is None:
        raise ChatError(
            f"This sweep has {len(variants.values):,} variants, of {' and '.join(map(str, variants.columns))}, and a "
            "comparison takes two. Choose them with variants=(first, second), or see them all in summary()."
        )
    return _pair_variants(run, variants, *(variants.values if chosen is None else map(variants.find, chosen)))


def against_the_first(run: SweepRows, most: int) -> list[str]:
    """A sentence for each later variant, up to the `most`th, with a p-value that allows for how many there are."""
    variants, results = Variants(run.outline.variants), []
    first, *others = variants.values
    for key in others[: most - 1]:
        with suppress(ChatError):  # The sweep was stopped before the two had an input in common.
            results.append(_pair_variants(run, variants, first, key))
    p_values = holm([result.p_value for result in results], len(others))
    lines = [
        f"{result.after.name} fixed {plural(result.fixed, 'row')} and broke {result.broken:,} of {result.size:,}: "
        f"{points(result.difference)} points. {result.verdict(p_value)}"
        for result, p_value in zip(results, p_values, strict=True)
    ]
    return lines and [f"Against {variants.name(first)}, with each p adjusted for {len(others):,} comparisons:", *lines]


def _pair_variants(run: SweepRows, variants: Variants, *keys: VariantKey) -> PairedResult:
    run.wait()
    ledger = run.ledger
    old, new = (np.flatnonzero((ledger.variant == number) & ledger.ran) for number in map(variants.number, keys))
    # An input has the same slot in every variant.
    _, in_old, in_new = np.intersect1d(ledger.slot[old], ledger.slot[new], assume_unique=True, return_indices=True)
    first, second = map(variants.name, keys)
    before, after = Side(first, run, old[in_old]), Side(second, run, new[in_new])
    return PairedResult(
        before, after, run.outline.slots, after.rows if run.outline.has_one_input else after.of(ledger.content)
    )


def compare_sweeps(
    before: SweepRows, after: SweepRows, chosen: Sequence[Any] | None = None, on: list[Any] | None = None
) -> PairedResult:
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
    names, rows = ["the earlier sweep", "this sweep"], []
    for at, (run, wanted) in enumerate(zip((before, after), chosen or (), strict=False)):
        key = (variants := Variants(run.outline.variants)).find(wanted)
        rows.append(np.flatnonzero(run.ledger.variant == variants.number(key)))
        names[at] += f"'s {variants.name(key)}" if variants.columns else ""
    return paired_sides(before, after, match_rows(before, after, (rows[0], rows[1]) if rows else None, on), names)


def paired_sides(
    before: SweepRows, after: SweepRows, match: MatchedRows, names: Sequence[str] = ("", "")
) -> PairedResult:
    clusters = after.contents()[match.after]
    if after.outline.has_one_input:  # With --samples and no table, any variants stand in for the inputs.
        variants = after.ledger.variant[match.after]
        clusters = variants if np.ptp(variants) else match.after
    sides = Side(names[0], before, match.before), Side(names[1], after, match.after)
    return PairedResult(*sides, len(match.after), clusters, match)


def _require_check(run: SweepRows, subject: str) -> None:
    if not run.has_check:
        raise ChatError(f"{subject} has no check, so no row passed or failed. Run it with --expect.")
