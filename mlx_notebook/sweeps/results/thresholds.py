"""If only the sure rows are accepted, how many are there, and how right are they?"""

import functools
from typing import Any

import numpy as np

from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.results import figures
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.statistics import Clusters, estimate_rate
from mlx_notebook.sweeps.results.threshold_chart import MAX_CHARTS, Point, chart_html
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

MAX_THRESHOLDS, SHOWN_ROWS = 200, 12


def thresholds_frame(run: SweepRows) -> Any:
    """The frame that `Sweep.thresholds` describes. The run has ended."""
    if not run.has_check:
        raise ChatError("thresholds needs to know which rows are right. Run the sweep with --expect.")
    variants = Variants(run.outline.variants)
    curves = {key: _curve(run, number) for number, key in enumerate(variants.values)}
    if not any(curves.values()):
        raise ChatError("thresholds needs each row's confidence, which --among gives. Run the sweep with it.")
    frame = _frame_type()([point for curve in curves.values() for point in curve], columns=Point._fields)
    if len(curves) > 1:
        entries = [variants.index_entry(key) for key, curve in curves.items() for _ in curve]
        frame.index = import_pandas("thresholds").DataFrame(entries).set_index(variants.columns).index
    frame.charts = "".join(chart_html(variants.name(key), curves[key]) for key in list(curves)[:MAX_CHARTS])
    return frame


def _curve(run: SweepRows, variant: int) -> list[Point]:
    """A point for each confidence that a row has. A row that has an error is never accepted, but counts as a row."""
    ledger = run.ledger
    rows = np.flatnonzero((ledger.variant == variant) & ledger.ran)
    confidence, passed, contents = ledger.confidence[rows], ledger.passed[rows], ledger.content[rows]
    thresholds = np.unique(confidence[confidence > 0])
    if len(thresholds) > MAX_THRESHOLDS:
        thresholds = thresholds[np.linspace(0, len(thresholds) - 1, MAX_THRESHOLDS).round().astype(int)]
    curve = []
    for threshold in thresholds.tolist():
        is_sure = confidence >= threshold
        rate = estimate_rate(Clusters.of(contents[is_sure], passed[is_sure]))
        low, high = rate.interval or (0, 1)
        curve.append(Point(threshold, rate.count / len(rows), rate.mean, low, high, rate.count))
    return curve


@functools.cache
def _frame_type() -> Any:
    """The class is made late, since pandas is optional. Whatever is derived from such a frame is a plain one."""
    frame_type = import_pandas("thresholds").DataFrame

    class Thresholds(frame_type):  # type: ignore[valid-type, misc]
        _metadata = ["charts"]  # noqa: RUF012

        def _repr_html_(self) -> str:
            shown = self.iloc[np.unique(np.linspace(0, len(self) - 1, SHOWN_ROWS).round().astype(int))]
            table = shown.to_html(float_format="{:.3f}".format, formatters={"threshold": figures.confidence})
            return f"{self.charts}{table}<div>This shows {len(shown)} of the frame's {plural(len(self), 'row')}.</div>"

        def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
            return {}, {"mlx_notebook": {}}  # The pytest plugin then compares its text, and not its markup.

        def __reduce__(self) -> Any:
            return frame_type, (frame_type(self),)

    return Thresholds
