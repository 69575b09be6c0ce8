"""A sweep's estimates in words."""

import math

from mlx_notebook.sweeps.results.statistics import Estimate


def percent(share: float) -> str:
    """It is never rounded to 0% or 100%, which would say that no row, or every row, passed."""
    text = f"{share:.0%}"
    if text == "0%" and share > 0:
        return "<1%"
    return ">99%" if text == "100%" and share < 1 else text


def confidence(share: float) -> str:
    """With enough places to differ from 1, and rounded down, so that it can be used as a threshold."""
    places = min(max(1 - math.floor(math.log10(max(1 - share, 1e-9))), 3), 9)
    return f"{math.floor(share * 10**places) / 10**places:.{places}f}"


def points(difference: float) -> str:
    """A difference of two rates, in signed percentage points."""
    return f"{100 * difference:+.{1 if abs(difference) < 0.1 else 0}f}" if difference else "0"


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def mean_interval(estimate: Estimate) -> str:
    if not estimate.interval:
        return "too little variation for an interval"
    low, high = estimate.interval
    return f"95% interval {number(low)} to {number(high)}"
