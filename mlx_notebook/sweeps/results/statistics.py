"""95% intervals and a paired test, for values that come in clusters.

A cluster holds the values of one input. Samples of an input resemble each other, so only the clusters count as
independent. Sums go through `math.fsum`, so no result depends on the order of the values.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

Clusters = Sequence[Sequence[float]]
Interval = tuple[float, float]

SIGNIFICANCE = 0.05
Z_95 = 1.959963984540054
_T_95_FOR_FEW_DEGREES = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445}


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: Interval | None  # None if the values give no way to estimate it
    count: int  # of values, in all the clusters


def estimate_rate(clusters: Clusters) -> Estimate:
    """The share of ones among zeros and ones, with Wilson's interval at the effective sample size."""
    rate, count = _mean(clusters), sum(map(len, clusters))
    # At worst an input's samples all agree, and are worth one row between them. At best they are independent.
    effective = fewest = count**2 / sum(len(cluster) ** 2 for cluster in clusters)
    if 1 < len(clusters) < count and 0 < rate < 1:
        margin = _margin(clusters)
        effective = min(max(Z_95**2 * rate * (1 - rate) / margin**2, fewest), count) if margin else count
    weight = Z_95**2 / effective
    middle = (rate + weight / 2) / (1 + weight)
    spread = Z_95 * math.sqrt(rate * (1 - rate) / effective + weight / (4 * effective)) / (1 + weight)
    return Estimate(rate, (0.0 if rate == 0 else middle - spread, 1.0 if rate == 1 else middle + spread), count)


def estimate_mean(clusters: Clusters) -> Estimate:
    """The mean, with Student's interval. Clusters that all agree give no interval, as one of no width would mislead."""
    mean = _mean(clusters)
    vary = len({_mean([cluster]) for cluster in clusters}) > 1
    margin = _margin(clusters) if vary else None
    return Estimate(mean, None if margin is None else (mean - margin, mean + margin), sum(map(len, clusters)))


def rate_difference_interval(changes: Clusters) -> Interval:
    """The interval for the mean of paired changes, each +1 (fixed), -1 (broken) or 0.

    This is Bonett and Price's interval, which imagines one more input that was fixed and one more that was broken.
    Without them, the interval would shrink to nothing when few rows change.
    """
    size = sum(map(len, changes)) / len(changes)
    totals = [(math.fsum(cluster), float(len(cluster))) for cluster in changes] + [(size, size), (-size, size)]
    count = math.fsum(rows for _, rows in totals)
    middle = math.fsum(net for net, _ in totals) / count
    margin = Z_95 * math.sqrt(math.fsum((net - middle * rows) ** 2 for net, rows in totals)) / count
    low, high = max(middle - margin, -1.0), min(middle + margin, 1.0)
    # The interval is approximate, so it may not rule out "no difference" where the exact test does not.
    return (low, high) if paired_p_value(changes) < SIGNIFICANCE else (min(low, 0.0), max(high, 0.0))


def paired_p_value(changes: Clusters) -> float:
    """The exact two-sided chance of so large a net change, if each cluster was as likely to go the other way.

    With one change in each cluster, this is the exact McNemar test.
    """
    import numpy  # It is slow to import, and loading the extension does not need it.

    nets = [round(math.fsum(cluster)) for cluster in changes]
    chance_of_gain = numpy.ones(1)  # indexed by the sum of the nets that come out positive
    for size, count in sorted(Counter(abs(net) for net in nets if net).items()):
        step = numpy.zeros(size * count + 1)
        step[::size] = [_binomial_chance(heads, count) for heads in range(count + 1)]
        chance_of_gain = numpy.convolve(chance_of_gain, step)
    smaller_side = min(sum(net for net in nets if net > 0), -sum(net for net in nets if net < 0))
    return min(2 * math.fsum(chance_of_gain[: smaller_side + 1]), 1.0)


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


def _mean(clusters: Clusters) -> float:
    return math.fsum(value for cluster in clusters for value in cluster) / sum(map(len, clusters))


def _margin(clusters: Clusters) -> float:
    """Half the width of Student's interval for the mean, from its cluster-robust standard error."""
    mean, number = _mean(clusters), len(clusters)
    residuals = sorted(math.fsum(cluster) - mean * len(cluster) for cluster in clusters)
    return t_95(number - 1) * math.sqrt(number / (number - 1)) * math.hypot(*residuals) / sum(map(len, clusters))


def _binomial_chance(heads: int, tosses: int) -> float:
    ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
    return math.exp(ways - tosses * math.log(2))
