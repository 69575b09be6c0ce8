import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

import mlx_notebook as mn

NUMBERS = [{"n": n} for n in range(10)]
RATE = ["pass_rate", "pass_rate_low", "pass_rate_high"]


def is_small(reply, row):
    return int(reply.text) < 4


def test_a_row_for_each_variant(engine):
    prompts = {"same": "{{ n }}", "double": "{{ 2 * n }}"}
    score = {"size": lambda reply, row: int(reply.text), "odd": lambda reply, row: row["n"] if row["n"] % 2 else None}
    summary = mn.Session("m").sweep(prompts, NUMBERS, expect=is_small, score=score).summary()
    assert (summary.index.name, summary.index.tolist()) == ("prompt", ["same", "double"])
    assert summary[["rows", "stopped", "odd", "odd_rows"]].values.tolist() == [[10, 0, 5, 5]] * 2
    assert summary.loc["double", RATE].tolist() == pytest.approx([0.2, *proportion_confint(2, 10, method="wilson")])
    size = [4.5, *stats.ttest_1samp(range(10), 0).confidence_interval()]
    assert summary.loc["same", ["size", "size_low", "size_high"]].tolist() == pytest.approx(size, abs=1e-3)


def test_samples_that_agree_narrow_no_interval(engine):
    options = {"expect": is_small, "score": {"size": lambda reply, row: row["n"]}, "temp": 1}
    once, often = (mn.Session("m").sweep("{{ n }}", NUMBERS, samples=count, **options).summary() for count in (1, 6))
    columns = [*RATE, "size_low", "size_high"]
    assert often.rows.tolist() == [60] and often[columns].values == pytest.approx(once[columns].values)


def test_samples_of_a_single_input_are_independent(engine):
    runs = mn.Session("m").sweep("q", {"t": [0.5, 1]}, samples=20, temp="{{ t }}", expect=lambda r, row: r.seed < 5)
    assert runs.summary().loc[0.5, RATE].tolist() == pytest.approx([0.25, *proportion_confint(5, 20, method="wilson")])


def test_stopped_rows_are_counted_apart(engine):
    engine.manual = True
    runs = mn.Session("m").sweep("{{ n }}", NUMBERS, expect=is_small)
    engine.calls[0].finish("0")
    engine.calls[1].fail()
    runs.cancel()
    assert runs.summary().loc["all rows", ["rows", "stopped", "pass_rate"]].tolist() == [2, 8, 0.5]


def test_no_check_gives_no_rate_and_a_score_never_hides_a_column(engine):
    summary = mn.Session("m").sweep("{{ n }}", NUMBERS, score={"rows": lambda reply, row: 3}).summary()
    assert summary[RATE].isna().all(axis=None) and summary[["rows", "rows_score"]].values.tolist() == [[10, 3]]
