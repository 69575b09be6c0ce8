import math

import numpy as np
import pytest
from scipy import stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from mlx_notebook.sweeps.results import statistics
from mlx_notebook.sweeps.results.statistics import Clusters, t_95

TRIALS = 400
# This is three standard errors of the simulation below 95%.
LEAST_COVERAGE = 0.917


def on_lists(function):
    """The function, given each cluster's values as a list."""
    return lambda clusters: function(
        Clusters(np.array(list(map(math.fsum, clusters))), np.array(list(map(len, clusters))))
    )


estimate_mean, estimate_rate = on_lists(statistics.estimate_mean), on_lists(statistics.estimate_rate)
paired_p_value = on_lists(statistics.paired_p_value)
rate_difference_interval = on_lists(statistics.rate_difference_interval)


def test_the_p_value_of_very_many_changes_agrees_with_the_exact_one():
    assert paired_p_value(changes(15_150, 14_850, 30_000)) == pytest.approx(
        stats.binomtest(15_150, 30_000).pvalue, abs=1e-5
    )


def alone(values):
    return [[value] for value in values]


def changes(fixed, broken, rows):
    return alone([1] * fixed + [-1] * broken + [0] * (rows - fixed - broken))


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


def test_t_agrees_with_scipy():
    degrees = [*range(1, 40), 100, 20_000]
    assert [t_95(number) for number in degrees] == pytest.approx(stats.t.ppf(0.975, degrees), abs=1e-3)


@pytest.mark.parametrize(("passed", "rows"), [(0, 1), (1, 1), (0, 10), (3, 10), (24, 60), (60, 60)])
def test_a_rate_of_independent_rows_has_wilsons_interval(passed, rows):
    estimate = estimate_rate(alone([1] * passed + [0] * (rows - passed)))
    assert estimate.interval == pytest.approx(proportion_confint(passed, rows, method="wilson"))
    assert (estimate.mean, estimate.count) == (passed / rows, rows)


@pytest.mark.parametrize("passed", [0, 4, 10])
def test_samples_that_all_agree_are_worth_one_row(passed):
    estimate = estimate_rate([[1] * 8] * passed + [[0] * 8] * (10 - passed))
    assert estimate.interval == pytest.approx(proportion_confint(passed, 10, method="wilson"))


def test_samples_are_never_worth_more_than_independent_rows():
    assert estimate_rate([[1, 0]] * 10).interval == pytest.approx(proportion_confint(10, 20, method="wilson"))


@pytest.mark.parametrize("sizes", [[1] * 12, [4] * 9, [1, 5, 2, 7, 3, 3]])
def test_a_mean_has_statsmodels_cluster_robust_interval(sizes):
    random = np.random.default_rng(0)
    clusters = [random.normal(random.normal(), size=size) for size in sizes]
    groups = np.repeat(range(len(sizes)), sizes)
    fit = OLS(np.concatenate(clusters), np.ones(sum(sizes))).fit("pinv", "cluster", {"groups": groups}, use_t=True)
    estimate = estimate_mean(clusters)
    assert (estimate.mean, *estimate.interval) == pytest.approx((*fit.params, *fit.conf_int()[0]), abs=1e-3)
    assert estimate_mean([cluster[::-1] for cluster in clusters[::-1]]) == estimate


@pytest.mark.parametrize("clusters", [[[3.0]], [[1.0, 2.0]], [[0.1]] * 7])
def test_a_mean_with_no_spread_between_inputs_has_no_interval(clusters):
    assert estimate_mean(clusters).interval is None


@pytest.mark.parametrize(("fixed", "broken"), [(0, 0), (1, 0), (5, 0), (0, 6), (12, 11), (7, 7), (20, 9), (5100, 4900)])
def test_the_p_value_is_the_exact_mcnemar_test(fixed, broken):
    expected = mcnemar([[3, broken], [fixed, 2]], exact=True).pvalue
    assert paired_p_value(changes(fixed, broken, fixed + broken + 5)) == pytest.approx(expected, rel=1e-8)


def test_with_samples_the_p_value_is_scipys_exact_permutation_test_of_whole_inputs():
    clusters = np.random.default_rng(1).choice([-1, 0, 1], p=[0.2, 0.3, 0.5], size=(10, 4))
    expected = stats.permutation_test([clusters.sum(axis=1)], np.sum, permutation_type="samples").pvalue
    assert paired_p_value(clusters) == pytest.approx(expected)
    assert paired_p_value([[1] * 50] * 3 + [[0] * 50] * 9) == pytest.approx(0.25)


def test_the_interval_of_a_difference_is_bonett_and_prices():
    gain, loss = 13 / 62, 12 / 62
    expected = stats.norm.interval(0.95, gain - loss, np.sqrt((gain + loss - (gain - loss) ** 2) / 62))
    assert rate_difference_interval(changes(12, 11, 60)) == pytest.approx(expected)
    assert rate_difference_interval([cluster * 5 for cluster in changes(12, 11, 60)]) == pytest.approx(expected)


def test_the_interval_of_a_difference_holds_the_estimate_and_claims_no_more_than_the_test():
    for fixed in range(31):
        for broken in range(31 - fixed):
            low, high = rate_difference_interval(pairs := changes(fixed, broken, 30))
            assert -1 <= low <= (fixed - broken) / 30 <= high <= 1 and high - low > 0.1
            assert paired_p_value(pairs) < 0.05 or low <= 0 <= high


@pytest.mark.parametrize(("inputs", "samples", "easiness"), [(20, 8, (0.3, 0.2)), (8, 10, (2, 2)), (30, 4, (1.8, 0.2))])
def test_rates_and_means_of_samples_cover_the_truth(inputs, samples, easiness):
    random = np.random.default_rng(2)
    chances = random.beta(*easiness, size=(TRIALS, inputs, 1))
    passes = (random.random((TRIALS, inputs, samples)) < chances).tolist()
    truth = easiness[0] / sum(easiness)
    assert LEAST_COVERAGE < coverage([estimate_rate(trial).interval for trial in passes], truth) < 0.995
    scores = (random.normal(size=(TRIALS, inputs, 1)) + random.normal(size=(TRIALS, inputs, samples))).tolist()
    assert LEAST_COVERAGE < coverage([estimate_mean(trial).interval for trial in scores], 0) < 0.985


@pytest.mark.parametrize(
    ("inputs", "samples", "fixed", "broken"),
    [(20, 1, 0.05, 0), (60, 1, 0.2, 0.2), (10, 1, 0.3, 0.05), (20, 5, 0.05, 0), (15, 6, 0.25, 0.25)],
)
def test_a_difference_covers_the_truth_even_when_few_rows_change(inputs, samples, fixed, broken):
    random = np.random.default_rng(3)
    effects = random.choice([1, -1, 0], p=[fixed, broken, 1 - fixed - broken], size=(TRIALS, inputs, 1))
    trials = np.repeat(effects, samples, axis=2).tolist()
    assert coverage(map(rate_difference_interval, trials), fixed - broken) > LEAST_COVERAGE
    if fixed == broken:
        assert np.mean([paired_p_value(trial) < 0.05 for trial in trials]) < 0.06
