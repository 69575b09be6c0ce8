"""95% intervals and a paired test, for values that come in clusters.

A cluster holds the values of one input. Samples of an input resemble each other, so only the clusters count as
independent. Sums go through `math.fsum`, so no result depends on the order of the clusters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Interval = tuple[float, float]

SIGNIFICANCE = 0.05
EXACT_UP_TO = 20_000  # Beyond this many changes, the normal curve gives the same p-value to three places.
Z_95 = 1.959963984540054
_T_95_FOR_FEW_DEGREES = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445}


@dataclass(frozen=True)
class Clusters:
    """The sum and the number of each cluster's values, as arrays."""

    totals: Any
    sizes: Any

    @staticmethod
    def of(keys: Any, values: Any) -> "Clusters":
        """Group values by their keys, leaving out those that are NaN."""
        is_known = ~np.isnan(values := np.asarray(values, float))
        _, cluster, sizes = np.unique(np.asarray(keys)[is_known], return_inverse=True, return_counts=True)
        return Clusters(np.bincount(cluster, values[is_known]), sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def count(self) -> int:
        return int(self.sizes.sum())

    @property
    def mean(self) -> float:
        return math.fsum(self.totals) / self.count


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: Interval | None  # None if the values give no way to estimate it
    count: int  # of values, in all the clusters


def estimate_rate(clusters: Clusters) -> Estimate:
    """The share of ones among zeros and ones, with Wilson's interval at the effective sample size."""
    rate, count = clusters.mean, clusters.count
    # At worst an input's samples all agree, and are worth one row between them. At best they are independent.
    effective = fewest = count**2 / int((clusters.sizes**2).sum())
    if 1 < len(clusters) < count and 0 < rate < 1:
        margin = _margin(clusters)
        effective = min(max(Z_95**2 * rate * (1 - rate) / margin**2, fewest), count) if margin else count
    weight = Z_95**2 / effective
    middle = (rate + weight / 2) / (1 + weight)
    spread = Z_95 * math.sqrt(rate * (1 - rate) / effective + weight / (4 * effective)) / (1 + weight)
    return Estimate(rate, (0.0 if rate == 0 else middle - spread, 1.0 if rate == 1 else middle + spread), count)


def estimate_mean(clusters: Clusters) -> Estimate:
    """The mean, with Student's interval. Clusters that all agree give no interval, as one of no width would mislead."""
    mean = clusters.mean
    margin = _margin(clusters) if np.ptp(clusters.totals / clusters.sizes) else None
    return Estimate(mean, None if margin is None else (mean - margin, mean + margin), clusters.count)


def rate_difference_interval(changes: Clusters) -> Interval:
    """The interval for the mean of paired changes, each +1 (fixed), -1 (broken) or 0.

    This is Bonett and Price's interval, which imagines one more input that was fixed and one more that was broken.
    Without them, the interval would shrink to nothing when few rows change.
    """
    size = changes.count / len(changes)
    nets, rows = np.append(changes.totals, [size, -size]), np.append(changes.sizes, [size, size])
    count = math.fsum(rows)
    middle = math.fsum(nets) / count
    margin = Z_95 * math.sqrt(math.fsum((nets - middle * rows) ** 2)) / count
    low, high = max(middle - margin, -1.0), min(middle + margin, 1.0)
    # The interval is approximate, so it may not rule out "no difference" where the exact test does not.
    return (low, high) if paired_p_value(changes) < SIGNIFICANCE else (min(low, 0.0), max(high, 0.0))


def paired_p_value(changes: Clusters) -> float:
    """The exact two-sided chance of so large a net change, if each cluster was as likely to go the other way.

    With one change in each cluster, this is the exact McNemar test.
    """
    nets = np.rint(changes.totals[changes.totals != 0]).astype(int)
    smaller_side = int(min(nets[nets > 0].sum(), -nets[nets < 0].sum()))
    if len(nets) > EXACT_UP_TO // 10 and abs(nets).sum() > EXACT_UP_TO:
        distance = abs(nets.sum()) - np.gcd.reduce(nets)  # This is the correction for continuity.
        return min(math.erfc(distance / math.sqrt(2 * (nets**2).sum())), 1.0)
    chance_of_gain = np.ones(1)  # indexed by the sum of the nets that come out positive
    for size, count in zip(*np.unique(abs(nets), return_counts=True), strict=True):
        step = np.zeros(size * count + 1)
        step[::size] = [_binomial_chance(heads, count) for heads in range(count + 1)]
        chance_of_gain = np.convolve(chance_of_gain, step)
    return min(2 * math.fsum(chance_of_gain[: smaller_side + 1]), 1.0)


def holm(p_values: Sequence[float], tests: int) -> list[float]:
    """Holm's adjustment of p-values for being among this many tests. Those that are not given count as 1."""
    adjusted, least = list(p_values), 0.0
    for rank, at in enumerate(np.argsort(p_values, kind="stable")):
        adjusted[at] = least = min(max(least, p_values[at] * (tests - rank)), 1.0)
    return adjusted


def t_95(degrees: int) -> float:
    """The 97.5th percentile of Student's t, to within 0.001, by its expansion in powers of 1 / degrees."""
    z = Z_95
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return _T_95_FOR_FEW_DEGREES.get(degrees) or sum(term / degrees**power for power, term in enumerate(terms))


def _margin(clusters: Clusters) -> float:
    """Half the width of Student's interval for the mean, from its cluster-robust standard error."""
    number, residuals = len(clusters), np.sort(clusters.totals - clusters.mean * clusters.sizes)
    return t_95(number - 1) * math.sqrt(number / (number - 1)) * float(np.hypot.reduce(residuals)) / clusters.count


def _binomial_chance(heads: int, tosses: int) -> float:
    ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
    return math.exp(ways - tosses * math.log(2))
