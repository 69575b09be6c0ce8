"""What a pass rate should be held against: answering with no model, and answering with no calibration."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.formatting import clip
from mlx_notebook.sweeps.inputs.grid import VariantKey
from mlx_notebook.sweeps.inputs.values import as_text
from mlx_notebook.sweeps.results.figures import percent
from mlx_notebook.sweeps.results.statistics import SIGNIFICANCE, Clusters, paired_p_value
from mlx_notebook.sweeps.rows.row import SweepRow

MAX_ANSWERS = 2_000  # With more different ones, the commonest is not worth finding.


@dataclass
class _Column:
    """One column that the check reads, in one variant."""

    rows: int = 0
    answers: Counter[str] = field(default_factory=Counter)
    with_copy: int = 0  # the rows that have a copied answer
    copy_equals: int = 0
    copy_contains: int = 0


@dataclass
class _Variant:
    graded: int = 0  # the rows whose check gave a verdict
    columns: defaultdict[Any, _Column] = field(default_factory=lambda: defaultdict(_Column))
    calibrated: Counter[tuple[bool, bool | None]] = field(default_factory=Counter)  # by verdict, with it and without


class Baselines:
    """It calls no check, which may be slow or ask a judge. So it needs a column that behaves as the right answer:
    each reply that equals it passes, and each reply that passes has it. Nothing depends on the order of the rows.
    """

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._variants: defaultdict[VariantKey, _Variant] = defaultdict(_Variant)
        self._not_the_answer: set[Any] = set()
        self._confirmed: set[Any] = set()  # the columns with a value that has passed, or that is one of the choices
        self._matched_loosely: set[Any] = set()  # those for which a reply that is not exactly that has passed

    def add(self, row: SweepRow) -> None:
        if row.passed is None:
            return
        variant = self._variants[row.inputs.variant_key]
        if row.raw_feed is not row.feed:
            variant.calibrated[row.passed, row.passed_uncalibrated if row.feed.finished else False] += 1
        if row.error:
            return
        variant.graded += 1
        reply, options = row.reply.partial_text, options_of(row.reply)
        for name in (row.checked_columns & row.inputs.row.keys()) - self._not_the_answer - row.inputs.variant.keys():
            answer = as_text(row.inputs.row[name])
            if (_folded(answer) not in _folded(reply)) if row.passed else reply == answer:
                self._not_the_answer.add(name)
            if answer and (row.passed or answer in options.among or answer in options.choice):
                self._confirmed.add(name)
            if row.passed and reply != answer:
                self._matched_loosely.add(name)
            column = variant.columns[name]
            column.rows += 1
            if answer and len(column.answers) <= MAX_ANSWERS:
                column.answers[answer] += 1
            if (copied := row.copied_answer) is not None:
                column.with_copy += 1
                column.copy_equals += answer == copied
                is_other_choice = copied != answer and copied in (*options.among, *options.choice)
                column.copy_contains += bool(answer) and _folded(answer) in _folded(copied) and not is_other_choice

    def without_a_model(self, key: VariantKey) -> list[str]:
        """A sentence for each baseline that is known."""
        variant = self._variants.get(key, _Variant())
        names = [name for name in self._confirmed - self._not_the_answer if name in variant.columns]
        if len(names) != 1 or (column := variant.columns[names[0]]).rows < variant.graded:
            return []
        lines = []
        answer, count = min(column.answers.items(), key=lambda item: (-item[1], item[0]), default=("", 0))
        if count > self._samples and len(column.answers) <= MAX_ANSWERS:
            lines.append(f"always answering {clip(answer, 40)!r} passes {_share(count, column.rows)}")
        # Where a copied answer only nearly matches, its verdict is known only if such a reply has passed.
        is_known = column.copy_contains == column.copy_equals or names[0] in self._matched_loosely
        if column.with_copy == column.rows and is_known:
            right = column.copy_contains
            lines.append(f"copying the nearest examples' answer passes {_share(right, column.rows)}")
        return lines

    def uncalibrated(self, key: VariantKey) -> str:
        passes = self._passes(key)
        return f"{_share(*passes[1:])} without calibration" if passes else ""

    def calibration_harm(self, key: VariantKey) -> str:
        if not (passes := self._passes(key)) or passes[0] >= passes[1]:
            return ""
        verdicts = self._variants[key].calibrated
        changes = [1] * verdicts[True, False] + [-1] * verdicts[False, True]
        is_chance = paired_p_value(Clusters.of(range(len(changes)), changes)) >= SIGNIFICANCE
        counts = f"{passes[0]:,} of {passes[2]:,} rows pass with it, and {passes[1]:,} without"
        return f"Calibration made it worse: {counts}{', though that could be chance' * is_chance}."

    def _passes(self, key: VariantKey) -> tuple[int, int, int] | None:
        """The rows that pass with calibration, those that pass without it, and all rows."""
        verdicts = self._variants.get(key, _Variant()).calibrated
        if not verdicts or any(without is None for _, without in verdicts):
            return None
        with_it, without_it = (sum(count for pair, count in verdicts.items() if pair[side]) for side in (0, 1))
        return with_it, without_it, verdicts.total()


def _folded(text: str) -> str:
    return text.strip().casefold()


def _share(count: int, rows: int) -> str:
    return f"{percent(count / rows)} ({count:,} of {rows:,})"
