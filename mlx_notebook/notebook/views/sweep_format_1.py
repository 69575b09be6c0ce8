"""A sweep's plain text as version 0.1.0 wrote it. Notebooks saved by it are compared with this, so it cannot change."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from mlx_notebook.chat.sweeps.row import SweepRow
from mlx_notebook.chat.sweeps.run import SweepRun
from mlx_notebook.formatting import clip


def text_in_format_1(heading: str, run: SweepRun, shows_seed: bool) -> str:
    rows = [row if run.check_uses_value else _without_value_error(row) for row in run.rows]
    inputs = run.columns[:8]
    table = [["row", *map(str, inputs), *["seed"] * shows_seed, "reply", "result"]]
    for row in rows[:50]:
        values = [_show(row.inputs.labels[column], 200) for column in inputs]
        said = "\n".join(filter(None, (clip(row.reply.partial_text, 200), str(row.error or ""))))
        table.append([str(row.index), *values, *[str(row.reply.seed)] * shows_seed, clip(said, 600), _result(row)])
    lines = [" | ".join(" ".join(cell.split()) for cell in cells) for cells in table]
    totals = ", ".join(f"{count:,} {result}" for result, count in sorted(Counter(map(_result, rows)).items()))
    if len(rows) > 50:
        totals += ". The first 50 rows are saved here, and to_pandas() has all"
    return "\n".join([heading, *_pass_rates(rows), *lines, f"{totals}."])


def _without_value_error(row: SweepRow) -> SweepRow:
    """In 0.1.0, a constrained reply with no valid value was an error only to a check that asked for the value."""
    return replace(row, error=None) if row.rejected else row


def _result(row: SweepRow) -> str:
    if row.error:
        return "error"
    if row.stopped:
        return "stopped"
    if row.passed is not None:
        return "pass" if row.passed else "fail"
    return "cut short" if row.reply.finish_reason == "length" else "done"


def _pass_rates(rows: list[SweepRow]) -> list[str]:
    variants = {row.inputs.variant_key: row.inputs.variant for row in rows}
    totals = Counter(row.inputs.variant_key for row in rows if row.passed is not None)
    passes = Counter(row.inputs.variant_key for row in rows if row.passed)
    scored = [key for key in variants if totals[key]]
    lines = []
    for key in scored[:24]:
        label = ", ".join(f"{name}={_show(value, 40)}" for name, value in variants[key].items()) or "all rows"
        passed, total = passes[key], totals[key]
        low, high = _wilson(passed, total)
        lines.append(
            f"{label}: {passed / total:.0%} passed ({passed} of {total}; 95% interval {low:.0%} to {high:.0%})"
        )
    if len(scored) > 24:
        lines.append(f"{len(scored) - 24} more variants are not shown.")
    ranked = sorted(((passes[key], totals[key]) for key in scored), key=lambda counts: -counts[0] / counts[1])
    if len(ranked) > 1 and _wilson(*ranked[0])[0] <= _wilson(*ranked[1])[1]:
        lines.append("The best two intervals overlap, so the difference may be chance.")
    return lines


def _wilson(passed: int, total: int) -> tuple[float, float]:
    rate, weight = passed / total, 1.96**2 / total
    middle = (rate + weight / 2) / (1 + weight)
    spread = 1.96 * math.sqrt(rate * (1 - rate) / total + weight / (4 * total)) / (1 + weight)
    return max(middle - spread, 0.0), min(middle + spread, 1.0)


def _show(value: Any, limit: int) -> str:
    if value is None:
        return ""
    text = value.__name__ if hasattr(value, "__qualname__") else str(value)
    return clip(f"<{type(value).__name__}>" if " at 0x" in text and not isinstance(value, str) else text, limit)
