"""Each variant's pass rate and mean scores, with their intervals."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.sweeps.results.labels import VariantKey, Variants
from mlx_notebook.sweeps.results.statistics import Clusters, Estimate, estimate_mean, estimate_rate
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

NAN = float("nan")


@dataclass(frozen=True)
class VariantSummary:
    key: VariantKey
    rows: int  # those that have ended, and ran
    stopped: int
    not_run: int  # those that met a fault
    inputs: int  # the number of different inputs among `rows`
    pass_rate: Estimate | None  # None if no row has a verdict
    scores: dict[str, Estimate | None]

    @property
    def ended(self) -> int:
        return self.rows + self.stopped + self.not_run


def has_one_input(rows: Iterable[SweepRow]) -> bool:
    return len({row.inputs.input_key for row in rows}) == 1


def clustered(values: Iterable[tuple[Hashable, float | None]]) -> Clusters:
    """Group (cluster, value) pairs by cluster, leaving out the missing values."""
    clusters: dict[Hashable, list[float]] = defaultdict(list)
    for cluster, value in values:
        if value is not None:
            clusters[cluster].append(value)
    return list(clusters.values())


def summarise(run: SweepRows, variants: Variants, ended: Iterable[SweepRow]) -> list[VariantSummary]:
    """Summarise the rows that have ended, for each variant in row order."""
    # A sweep of one input asks about that input alone, and for that question its samples are independent.
    by_input = not has_one_input(run.rows)

    def estimate(
        method: Callable[[Clusters], Estimate], rows: list[SweepRow], values: Iterable[float | None]
    ) -> Estimate | None:
        keys = (row.inputs.content if by_input else row.index for row in rows)
        return method(clusters) if (clusters := clustered(zip(keys, values, strict=True))) else None

    groups: dict[VariantKey, list[SweepRow]] = {key: [] for key in variants.values}
    for row in ended:
        groups[row.inputs.variant_key].append(row)
    summaries = []
    for key, group in groups.items():
        rows = [row for row in group if row.ran]
        rate = estimate(estimate_rate, rows, (row.passed for row in rows))
        scores = {
            name: estimate(estimate_mean, rows, [row.scores.get(name) for row in rows]) for name in run.score_names
        }
        inputs = len({row.inputs.content for row in rows})
        stopped, not_run = sum(row.stopped for row in group), sum(row.met_fault for row in group)
        summaries.append(VariantSummary(key, len(rows), stopped, not_run, inputs, rate, scores))
    return summaries


def summary_frame(run: SweepRows) -> Any:
    """The frame that `Sweep.summary` describes. It waits."""
    pandas = import_pandas("summary")
    run.wait()
    variants = Variants(run.rows)
    summaries = summarise(run, variants, run.rows)
    columns: dict[str, Any] = {
        "rows": [summary.rows for summary in summaries],
        "stopped": [summary.stopped for summary in summaries],
        **({"not_run": not_run} if any(not_run := [summary.not_run for summary in summaries]) else {}),
        **_estimate_columns("pass_rate", [summary.pass_rate for summary in summaries]),
    }
    for score in run.score_names:
        estimates, name = [summary.scores[score] for summary in summaries], score
        while any(name + suffix in columns for suffix in ("", "_low", "_high", "_rows")):
            name += "_score"
        columns |= _estimate_columns(name, estimates)
        columns[f"{name}_rows"] = [estimate.count if estimate else 0 for estimate in estimates]
    if not variants.columns:
        return pandas.DataFrame(columns, index=[variants.name(())])
    names = pandas.DataFrame([variants.index_entry(summary.key) for summary in summaries])
    return pandas.DataFrame(columns, index=names.set_index(variants.columns).index)


def _estimate_columns(name: str, estimates: list[Estimate | None]) -> dict[str, list[float]]:
    intervals = [(estimate and estimate.interval) or (NAN, NAN) for estimate in estimates]
    return {
        name: [estimate.mean if estimate else NAN for estimate in estimates],
        f"{name}_low": [low for low, _ in intervals],
        f"{name}_high": [high for _, high in intervals],
    }
