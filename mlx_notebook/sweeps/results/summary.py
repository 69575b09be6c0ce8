"""Each variant's pass rate and mean scores, with their intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.sweeps.inputs.grid import VariantKey
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.statistics import Clusters, Estimate, estimate_mean, estimate_rate
from mlx_notebook.sweeps.rows.ledger import NOT_RUN, STOPPED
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


def summarise(run: SweepRows) -> Iterator[VariantSummary]:
    """Summarise the rows that have ended, for each variant in row order."""
    ledger = run.ledger
    by_variant = np.argsort(ledger.variant, kind="stable")
    ends = np.cumsum(np.bincount(ledger.variant, minlength=len(run.outline.variants)))
    for key, group in zip(run.outline.variants, np.split(by_variant, ends[:-1]), strict=True):
        results = ledger.result[group]
        rows = group[(results != 0) & (results < NOT_RUN)]
        contents = ledger.content[rows]
        # A sweep of one input asks about that input alone, and for that question its samples are independent.
        keys = rows if run.outline.has_one_input else contents
        rate = estimate_rate(Clusters.of(keys, ledger.passed[rows])) if run.has_check and len(rows) else None
        scored = {name: Clusters.of(keys, values[rows]) for name, values in ledger.scores.items()}
        scores = {name: estimate_mean(clusters) if clusters.count else None for name, clusters in scored.items()}
        stopped, not_run = int((results == STOPPED).sum()), int((results == NOT_RUN).sum())
        yield VariantSummary(key, len(rows), stopped, not_run, len(np.unique(contents)), rate, scores)


def summary_frame(run: SweepRows) -> Any:
    """The frame that `Sweep.summary` describes. It waits."""
    pandas = import_pandas("summary")
    run.wait()
    variants = Variants(run.outline.variants)
    summaries = list(summarise(run))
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
