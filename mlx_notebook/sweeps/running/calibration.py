"""--calibrate: taking a prompt's bias towards some texts out of the scores of --among.

Within each variant, each text's mean score over the rows is subtracted before the likeliest is chosen. This is batch
calibration, from Zhou et al., arXiv:2309.17249. The back end writes each row's own scores to its turn's `raw_feed`,
and the reply that users hold stays empty until all of its variant's rows have ended.
"""

import functools
import math
import threading
from collections import defaultdict
from statistics import fmean

from mlx_notebook.chat.replies.calibrated import Offsets, hold_back, release
from mlx_notebook.chat.turn import Turn
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError, FaultError
from mlx_notebook.protocol.events import Cancelled, Failed, Finished, Progress
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.running.run import SweepRun

# Calibrated scores average to zero. One row would be a tie, and two would always get opposite answers.
MIN_ROWS = 3
_TOO_FEW = f"calibration needs the scores of at least {MIN_ROWS} rows in each variant"


class Calibration:
    """Holds back the replies of a sweep that has yet to start. Making one raises ChatError if it cannot apply."""

    def __init__(self, run: SweepRun) -> None:
        self._run = run
        variants: dict[tuple[int, ...], list[SweepRow]] = defaultdict(list)
        for row in sorted(run.first_rows, key=lambda row: row.index):
            variants[row.inputs.variant_key].append(row)
        for rows in variants.values():
            _check(rows)
        self._turns = {key: [row.turn for row in rows if row.turn] for key, rows in variants.items()}
        self._lock = threading.Lock()  # Rows end on any thread, so it guards the counts.
        self._waiting = {key: len(turns) for key, turns in self._turns.items()}
        self._scored = 0
        for key, turns in self._turns.items():
            for turn in turns:
                turn.raw_feed = hold_back(turn.feed)
                turn.raw_feed.when_done(functools.partial(self._row_ended, key, turn))

    def _row_ended(self, key: tuple[int, ...], turn: Turn) -> None:
        total = self._run.size
        with self._lock:
            self._waiting[key] -= 1
            self._scored += turn.raw_feed.finished
            is_last_of_variant, scored = not self._waiting[key], self._scored
            if not any(self._waiting.values()) and 0 < scored < total:
                self._run.outline.warnings.append(
                    f"Calibration had the scores of only {scored:,} of the {total:,} rows, as the rest failed or "
                    "were stopped. With them, other rows' answers may change too."
                )
        # Until a row has its reply, the view shows the progress of the one that was sent first.
        self._run.first_sent.feed.push(Progress("queue", f"the scores to calibrate: {scored:,} of {total:,} rows"))
        if is_last_of_variant and (offsets := _offsets(self._turns[key])):
            self._run.offsets[key] = offsets
            for each in self._turns[key]:
                release(each.raw_feed, each.feed, each.options.among, offsets)


def _check(rows: list[SweepRow]) -> None:
    options = [row.turn.options for row in rows if row.turn]
    if not all(each.among for each in options):
        raise ChatError("calibrate adjusts the scores that among gives. Add among, or remove calibrate.")
    if len(rows) < MIN_ROWS:
        raise ChatError(
            f"calibrate compares the rows of a sweep with each other, so it needs at least {MIN_ROWS} in each "
            f"variant, and here it has {plural(len(rows), 'row')}. Give more rows with each, or remove calibrate."
        )
    if len({(frozenset(each.among), each.prefill) for each in options}) > 1:
        raise ChatError(
            "calibrate takes each text's mean over a variant's rows, so those need the same among texts and the "
            "same prefill. Give them the same, or remove calibrate."
        )


def _offsets(turns: list[Turn]) -> Offsets:
    """Those of a variant whose requests have all ended. If too few have scores, it ends their rows instead."""
    scores = {
        turn: dict(zip(turn.options.among, ending.scores, strict=True))
        for turn in turns
        if isinstance(ending := turn.raw_feed.ending, Finished)
    }
    if len(scores) < MIN_ROWS:
        was_stopped = any(isinstance(turn.feed.ending, Cancelled) for turn in turns)
        failure = FaultError(f"This row has no answer, as too many others failed: {_TOO_FEW}. Mend those rows.")
        for turn in scores:
            turn.feed.push(Cancelled(_TOO_FEW) if was_stopped else Failed(failure))
        return {}
    return {text: _mean([row[text] for row in scores.values()]) for text in turns[0].options.among}


def _mean(scores: list[float]) -> float:
    """A text that the prefill rules out gets 0, so that its scores stay at -inf."""
    return fmean([score for score in scores if math.isfinite(score)] or [0.0])
