"""What stands above a sweep's rows: warnings, each variant's pass rate and scores, and what their difference means."""

from html import escape

from mlx_notebook.formatting import plural
from mlx_notebook.notebook.views import html
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import VariantKey
from mlx_notebook.sweeps.results import figures
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.pairs import against_the_first, compare_variants
from mlx_notebook.sweeps.results.statistics import Estimate
from mlx_notebook.sweeps.results.summary import VariantSummary, summarise
from mlx_notebook.sweeps.running.run import SweepRun

MAX_VARIANTS = 24


class PassRates:
    """The figures for the rows that have ended. Variants are compared only once every row has."""

    def __init__(self, run: SweepRun, variants: Variants) -> None:
        is_measured = run.has_check or run.score_names
        summaries = [each for each in summarise(run) if each.ended] if is_measured else []
        self._warnings = [f"Warning: {warning}" for warning in run.warnings]
        self._shown = [(variants.name(each.key), each) for each in summaries[:MAX_VARIANTS]]
        self._remarks = []
        self._uncalibrated = {each.key: run.baselines.uncalibrated(each.key) for _, each in self._shown if run.done}
        self._notes = []
        if more := len(summaries[MAX_VARIANTS:]):
            self._remarks.append(f"Not shown: {plural(more, 'more variant')}. summary() has all.")
        if run.has_check and run.done:
            self._remarks += _paired_result(run) if len(variants.values) == 2 else _overlap(summaries)
            self._notes += _baselines(run, [(name, each.key) for name, each in self._shown])
            self._notes += against_the_first(run, MAX_VARIANTS) if len(variants.values) > 2 else []

    def as_text(self) -> list[str]:
        lines = [f"{name}: {line}" for name, summary in self._shown for line in _lines(summary)]
        return [*self._warnings, *lines, *self._remarks]

    def notes(self) -> list[str]:
        """The rest of its text, which nbval does not compare."""
        uncalibrated = [f"{name}: {line}" for name, each in self._shown if (line := self._uncalibrated.get(each.key))]
        return uncalibrated + self._notes

    def as_html(self) -> str:
        warnings = "".join(html.note(warning, "notice") for warning in self._warnings)
        bars = "".join(
            f"<div>{escape(name)}</div>{_bar(summary.pass_rate)}"
            f"<div>{''.join(f'<div>{escape(line)}</div>' for line in self._all_lines(summary))}</div>\n"
            for name, summary in self._shown
        )
        # The bar gives way in a narrow window, so that no word has to.
        bar = "minmax(30px,160px)" if any(summary.pass_rate for _, summary in self._shown) else "0"
        grid = f"display:grid;grid-template-columns:auto {bar} auto;justify-content:start;overflow-wrap:normal"
        texts = self._remarks + self._notes
        remarks = "".join(f'<div style="margin-bottom:6px">{escape(text)}</div>\n' for text in texts)
        return warnings + (bars and f'<div style="{grid};gap:4px 12px;margin:6px 0">\n{bars}</div>\n') + remarks

    def _all_lines(self, summary: VariantSummary) -> list[str]:
        rate, *others = _lines(summary) or [""]
        return list(filter(None, (rate, self._uncalibrated.get(summary.key), *others)))


def _baselines(run: SweepRun, variants: list[tuple[str, VariantKey]]) -> list[str]:
    """Each once, with the variants that it is for, unless that is all of them."""
    names_of: dict[str, list[str]] = {}
    for name, key in variants:
        for line in run.baselines.without_a_model(key):
            names_of.setdefault(line, []).append(name)
    return [
        f"With no model, {line}{'' if len(names) == len(variants) else ' for ' + '; '.join(names)}."
        for line, names in names_of.items()
    ]


def _lines(summary: VariantSummary) -> list[str]:
    if not summary.rows:
        return ["No row could be run." if summary.not_run else "Every row was stopped."]
    lines = []
    if (rate := summary.pass_rate) and rate.interval:
        counts = f"{round(rate.mean * rate.count):,} of {rate.count:,}"
        if summary.inputs < summary.rows:
            counts += f" samples of {plural(summary.inputs, 'input')}"
        low, high = rate.interval
        lines.append(f"{figures.percent(rate.mean)} passed ({counts}; 95% interval {low:.0%} to {high:.0%})")
    for name, score in summary.scores.items():
        if score:
            over = f"{score.count:,} of {summary.rows:,} rows; " if score.count < summary.rows else ""
            lines.append(f"mean {name} {figures.number(score.mean)} ({over}{figures.mean_interval(score)})")
        else:
            lines.append(f"No row has a value for {name}.")
    if summary.rows < summary.ended:
        why = "not run" if summary.not_run else "stopped"
        lines.append(f"This covers {summary.rows:,} of {summary.ended:,} rows. The rest were {why}.")
    return lines


def _paired_result(run: SweepRun) -> list[str]:
    try:
        return [compare_variants(run).sentences()]
    except ChatError as error:  # The sweep was stopped before any input had finished in both variants.
        return [str(error)]


def _overlap(summaries: list[VariantSummary]) -> list[str]:
    rates = sorted((each.pass_rate for each in summaries if each.pass_rate), key=lambda rate: -rate.mean)
    best = [rate.interval for rate in rates[:2] if rate.interval]
    overlap = len(best) == 2 and best[0][0] <= best[1][1]
    return ["The best two intervals overlap, so the difference may be chance."] if overlap else []


def _bar(rate: Estimate | None) -> str:
    """The rate as a bar, and its interval as whiskers. An untrusted notebook drops any colour that is a variable."""
    if not (rate and rate.interval):
        return "<div></div>"
    low, high = rate.interval
    whiskers = f"position:absolute;top:3px;height:8px;left:{low:.1%};width:{high - low:.1%};box-sizing:border-box"
    return (
        '<div class="mlxn-bar" aria-hidden="true" '
        'style="position:relative;height:14px;margin-top:3px;background-color:rgba(128,128,128,0.2)">'
        f'<div style="width:{rate.mean:.1%};height:100%;background-color:rgba(33,150,243,0.65)"></div>'
        f'<div style="{whiskers};border-left:2px solid;border-right:2px solid">'
        '<div style="margin-top:3px;border-top:2px solid"></div></div></div>'
    )
