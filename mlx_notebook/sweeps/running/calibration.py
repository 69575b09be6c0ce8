"""--calibrate: taking a prompt's bias towards some texts out of the scores of --among.

Within each variant, each text's mean score over the rows is subtracted before the likeliest is chosen. This is batch
calibration, from Zhou et al., arXiv:2309.17249. The back end writes each row's own scores to its turn's `raw_feed`,
and the reply that users hold stays empty until all of its variant's rows have ended.
"""

import functools
import math
import threading
from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import cast

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.turn import Turn
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError, FaultError
from mlx_notebook.protocol.events import Cancelled, Failed, Finished, Notice, Progress
from mlx_notebook.protocol.scores import Scores, likeliest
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
                _hold_back(turn)
                turn.raw_feed.when_done(functools.partial(self._row_ended, key, turn))

    def _row_ended(self, key: tuple[int, ...], turn: Turn) -> None:
        if turn.raw_feed.lost:
            turn.feed.push(turn.raw_feed.wait())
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
        if is_last_of_variant:
            _release(self._turns[key])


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


def _hold_back(turn: Turn) -> None:
    """Have the back end write to a feed that no user reads. Only its progress is passed on."""
    raw = turn.raw_feed = Feed()

    def pass_on_progress() -> None:
        if progress := raw.progress:
            turn.feed.push(progress)

    raw.watch(pass_on_progress)
    turn.feed.when_done(raw.cancel)  # Cancelling the reply must stop its request too.


def _release(turns: list[Turn]) -> None:
    """End the replies of a variant, all of whose requests have ended."""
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
        return
    means = {text: _mean([row[text] for row in scores.values()]) for text in turns[0].options.among}
    for turn, row in scores.items():
        _answer(turn, tuple(score - means[text] for text, score in row.items()))


def _mean(scores: list[float]) -> float:
    """A text that the prefill rules out gets 0, so that its scores stay at -inf."""
    return fmean([score for score in scores if math.isfinite(score)] or [0.0])


def _answer(turn: Turn, scores: Scores) -> None:
    raw, feed = turn.raw_feed, turn.feed
    own, chosen = raw.result, likeliest(scores)
    ending = cast(Finished, own.ending)
    # A back end reports the tokens of its own answer only, and they must not pass for those of another text.
    tokens = own.tokens if chosen == likeliest(ending.scores) else ()
    result = replace(own, ending=replace(ending, scores=scores), text=turn.options.among[chosen], tokens=tokens)
    *events, last = result.events(raw.cache_note, raw.lead, raw.cached_tokens)
    for event in (*events, Notice(raw.notice)):
        feed.push(event)
    feed.began_at, feed.first_token_at, feed.last_token_at = raw.began_at, raw.first_token_at, raw.last_token_at
    feed.push(last)
