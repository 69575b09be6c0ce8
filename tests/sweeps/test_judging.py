"""Thresholds, a judge's agreement, and comparisons of chosen variants or on chosen columns."""

import base64
import math
import random
import re
from xml.etree import ElementTree

import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

import mlx_notebook as mn
from mlx_notebook.sweeps.results.statistics import holm


def sweep(template, each, **options):
    return mn.Session("m").sweep(template, each, **{"expect": lambda reply, row: reply.text == row["label"]} | options)


def test_thresholds_count_the_rows_that_are_at_least_that_sure(engine):
    rows = [
        {"text": f"{'y ' * n}{at}", "label": label}
        for at, (n, label) in enumerate([(1, "n"), (2, "n"), (2, "y"), (3, "y")])
    ]
    frame = sweep("{{ text }}", [*rows, {"text": "FAIL", "label": "y"}], among=["y", "n"]).thresholds()
    assert frame.threshold.tolist() == pytest.approx([1 / (1 + math.exp(-n)) for n in (1, 2, 3)])
    assert (frame.coverage.tolist(), frame.pass_rate.tolist()) == ([0.8, 0.6, 0.2], [0.5, 2 / 3, 1])
    assert (frame.pass_rate_low[1], frame.pass_rate_high[1]) == pytest.approx(proportion_confint(2, 3, method="wilson"))
    assert type(frame[frame.coverage > 0.5]) is pd.DataFrame


def test_each_variant_has_a_chart_whose_label_stays_text(engine):
    frame = sweep(
        {"<a>": "y {{ text }}", "b": "{{ text }}"}, [{"text": "y", "label": "y"}], among=["y", "n"]
    ).thresholds()
    charts = [
        ElementTree.fromstring(base64.b64decode(each)) for each in re.findall('base64,(.*?)"', frame._repr_html_())
    ]
    assert frame.index.tolist() == ["<a>", "b"] and "prompt=<a>" in "".join(charts[0].itertext()) and len(charts) == 2
    assert "<a>" not in frame._repr_html_()


@pytest.mark.parametrize(("options", "message"), [({}, "--among"), ({"among": ["y"], "expect": None}, "--expect")])
def test_thresholds_say_what_they_need(engine, options, message):
    with pytest.raises(mn.ChatError, match=message):
        sweep("{{ label }}", [{"label": "y"}], **options).thresholds()


@pytest.mark.parametrize("seed", range(5))
def test_kappa_is_the_reference_librarys(engine, seed):
    draw = random.Random(seed)
    table = pd.DataFrame({"said": draw.choices("yn", k=40), "label": "y"}, index=[f"r{n}" for n in range(40)])
    labels = pd.Series({index: draw.random() < 0.4 for index in draw.sample(list(table.index), 25)})
    verdicts = table.said[labels.index] == "y"
    found = sweep("{{ said }}", table).agreement(labels)
    assert (found.rate, found.kappa) == pytest.approx(
        ((verdicts == labels).mean(), cohen_kappa_score(verdicts, labels))
    )
    assert (found.false_passes, found.false_fails) == ((verdicts & ~labels).sum(), (~verdicts & labels).sum())


def test_agreement_leaves_out_errors_and_refuses_what_it_would_have_to_guess(engine):
    runs = sweep(["{{ said }}", "{{ said }}!"], pd.DataFrame({"said": ["y", "FAIL"], "label": "y"}))
    found = runs.agreement([False, None, True, None])
    assert (
        found.false_passes == 1
        and "passed 1 of the 1 that should fail" in repr(found)
        and "leaves out 1" in repr(found)
    )
    assert runs.agreement(pd.Series([True, False, None, None], runs.to_pandas().index)).kappa == 1
    for labels, message in (
        ({0: True}, "2 rows have the index 0"),
        ({7: True}, "no row"),
        (["no"] * 4, "True or False"),
        ([True], "each of the 4"),
    ):
        with pytest.raises(mn.ChatError, match=message):
            runs.agreement(labels)


TABLE = pd.DataFrame({"id": range(4), "a": list("yynn"), "b": list("ynnn"), "c": list("yyyy"), "label": "y"})
PROMPTS = {name: f"{{{{ {name} }}}}" for name in "abc"}


def test_any_two_variants_compare_within_a_sweep_or_across_two(engine):
    runs = sweep(PROMPTS, TABLE)
    assert [
        (each.fixed, each.broken) for each in (runs.compare(variants=pair) for pair in (("b", "c"), ["c", "a"]))
    ] == [(3, 0), (0, 2)]
    assert runs.compare(variants=("b", "c")).changes == {"prompt": ("{{ b }}", "{{ c }}")}
    assert sweep("{{ c }}", TABLE[::-1]).compare(runs, variants=("a", None)).fixed == 2
    with pytest.raises(mn.ChatError, match="variants=\\(first, second\\)"):
        runs.compare()


def test_relabelled_rows_pair_on_a_chosen_column(engine):
    before, after = sweep("{{ a }}", TABLE), sweep("{{ a }}", TABLE.assign(label=list("yyny"))[:0:-1])
    with pytest.raises(mn.ChatError, match="on="):
        after.compare(before)
    found = after.compare(before, on="id")
    assert (found.fixed, found.broken, found.to_pandas().id.tolist()) == (
        1,
        0,
        [2],
    ) and "1 row that only one side" in repr(found)
    for on, message in (("a", "cannot be told apart by a"), (["nope"], "They are id, a")):
        with pytest.raises(mn.ChatError, match=message):
            after.compare(before, on=on)


def test_a_comparison_says_what_changed(engine):
    before = sweep("Say it now: {{ a }}", TABLE, system="s", max_tokens=9)
    after = sweep(
        "Say it later: {{ a }}", TABLE, model="n", system="s", temp=1, examples=TABLE, answer="y", shots=1, nearest=True
    )
    assert after.compare(before).changes == {
        "prompt": ("Say it now: {{ a }}", "Say it later: {{ a }}"),
        "examples": (None, "1 nearest"),
        "model": ("m", "n"),
        "temp": (None, 1),
        "max_tokens": (9, None),
    }
    assert "Changed prompt: 'Say it now: {{ a }}' → 'Say it later: {{ a }}'" in repr(after.compare(before))
    one, other = (sweep("{{ a }}", TABLE, examples=[{"a": "z"}], answer=answer) for answer in "yn")
    assert other.compare(one).changes == {"examples' answers": ("y", "n")}
    assert before.compare(before).changes == {}


def test_holms_adjustment_is_the_reference_librarys():
    p_values = [0.04, 0.001, 0.03, 0.5, 0.03]
    assert holm(p_values, 5) == pytest.approx(multipletests(p_values, method="holm")[1])
    assert holm(p_values, 7) == pytest.approx(multipletests([*p_values, 1, 1], method="holm")[1][:5])
