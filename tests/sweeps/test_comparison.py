import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from statsmodels.stats.contingency_tables import mcnemar
from support.markup import parse, tags, text_of

import mlx_notebook as mn
from mlx_notebook.output_comparison import comparable

# The scripted engine echoes, so each prompt's replies are one column. 24 and 25 pass, with 12 fixed and 11 broken.
TABLE = pd.DataFrame(
    {"n": range(60), "old": ["yes"] * 24 + ["no"] * 36, "new": ["no"] * 11 + ["yes"] * 25 + ["no"] * 24},
    index=pd.Index([f"t{n}" for n in range(60)], name="ticket"),
)
PROMPTS = {"old": "{{ old }}", "new": "{{ new }}"}


def says_yes(reply, row):
    return reply.text == "yes"


def sweep(template, table=TABLE, expect=says_yes, **options):
    return mn.Session("m").sweep(template, table, expect=expect, **options)


def figures(comparison):
    return comparison.fixed, comparison.broken, comparison.difference, comparison.interval, comparison.p_value


def test_two_variants_are_compared_row_by_row(engine):
    comparison = sweep(PROMPTS).compare()
    assert (comparison.fixed, comparison.broken, comparison.difference) == (12, 11, 1 / 60)
    assert comparison.p_value == pytest.approx(mcnemar([[13, 11], [12, 24]]).pvalue)
    assert comparison.interval == pytest.approx((-0.142, 0.174), abs=1e-3)
    changed = comparison.to_pandas()
    assert changed.index.equals(TABLE.index[TABLE.old != TABLE.new]) and changed.index.name == "ticket"
    assert changed.loc["t30", ["n", "change", "reply_before", "reply_after"]].tolist() == [30, "fixed", "no", "yes"]
    assert changed.change.value_counts().to_dict() == {"fixed": 12, "broken": 11}
    assert [name for name in dir(comparison) if name[0] != "_"] == [
        *("broken", "changes", "difference", "fixed", "interval", "p_value", "to_pandas")
    ]


def test_an_earlier_sweep_is_paired_by_input_and_not_by_position(engine):
    shuffled = TABLE.sample(frac=1, random_state=0)[["new", "old", "n"]]
    comparison = sweep("{{ new }}", shuffled).compare(sweep("{{ old }}"))
    assert figures(comparison) == figures(sweep(PROMPTS).compare())
    assert comparison.to_pandas().index.equals(shuffled.index[shuffled.old != shuffled.new])


def test_a_column_of_results_that_was_added_or_replaced_between_sweeps_does_not_part_them(engine, tmp_path):
    table, expected = TABLE.copy(), figures(sweep(PROMPTS).compare())
    first = sweep("{{ old }}", table)
    table["reply"] = first.to_pandas().reply
    second = sweep("{{ new }}", table.sample(frac=1, random_state=0).reset_index(drop=True))
    first.save(tmp_path / "first.json")
    for before in (first, mn.Sweep.load(tmp_path / "first.json")):
        assert figures(second.compare(before)) == expected
    assert "Rows were paired without the column reply." in repr(second.compare(first))
    table["reply"] = table.new
    third = sweep("{{ old }}", table)
    assert (third.compare(second).fixed, third.compare(second).broken, first.compare(second).fixed) == (11, 12, 11)


def test_a_new_prompt_may_use_a_new_column_and_samples_still_pair_by_seed(engine):
    before = sweep("{{ old }}", TABLE[["n", "old"]], samples=2, temp=1)
    changed = sweep("{{ new }}", TABLE[::-1], samples=2, temp=1).compare(before).to_pandas()
    assert changed.change.value_counts().to_dict() == {"fixed": 24, "broken": 22}
    assert changed.seed_before.tolist() == changed.seed_after.tolist()


def test_rows_that_the_shared_columns_cannot_tell_apart_pair_by_their_own_index_or_not_at_all(engine):
    def by_last_column(table):
        """The check names no column, so only their values can show that the rows differ."""
        return sweep("{{ label }}", table, expect=lambda reply, row: list(row.values())[-1] == "yes")

    table = TABLE.assign(label="x")
    old, new = table[["label", "old"]], table[["label", "new"]].sample(frac=1, random_state=0)
    comparison = by_last_column(new).compare(by_last_column(old))
    assert (comparison.fixed, comparison.broken) == (12, 11)
    with pytest.raises(mn.ChatError, match="cannot be told apart"):
        by_last_column(new.reset_index(drop=True)).compare(by_last_column(old.reset_index(drop=True)))


@pytest.mark.filterwarnings("ignore:The prompt .* uses none")
def test_sweeps_with_the_same_variants_are_paired_within_each(engine):
    before = sweep({"a": "{{ old }}", "b": "{{ new }}"})
    comparison = sweep({"b": "{{ new }}", "a": "yes"}).compare(before)
    assert (comparison.fixed, comparison.broken, set(comparison.to_pandas().prompt)) == (36, 0, {"a"})
    assert "rests on 60 inputs" in repr(comparison)


def test_more_samples_of_the_same_inputs_make_a_difference_no_surer(engine):
    few = TABLE.iloc[20:28]
    once, often = (sweep(PROMPTS, few, samples=samples, temp=1).compare() for samples in (1, 10))
    assert (once.fixed, often.fixed) == (4, 40)
    assert (often.p_value, *often.interval) == pytest.approx((0.125, *once.interval))
    assert "That could be chance (p = 0.12). Rows of one input count together" in repr(often)


def test_samples_of_a_single_input_are_independent(engine):
    comparison = sweep(["no", "yes"], None, samples=8, temp=1).compare()
    assert comparison.p_value == pytest.approx(2 / 2**8) and "It is better" in repr(comparison)


def test_stopped_rows_are_left_out_of_pairs_and_that_is_said(engine):
    engine.manual = True
    runs = sweep(["a{{ n }}", "b{{ n }}"], [{"n": n} for n in range(4)])
    for call in engine.calls:
        if reply := {"a0": "no", "b0": "yes", "a1": "yes", "b2": "yes", "a3": "no", "b3": "no"}.get(call.contents[-1]):
            call.finish(reply)
    runs.cancel()
    comparison = runs.compare()
    assert (comparison.fixed, comparison.broken, comparison.difference) == (1, 0, 0.5)
    assert "This leaves out 2 pairs with a row that was stopped or not run." in repr(comparison)
    nothing = sweep(PROMPTS)
    nothing.cancel()
    with pytest.raises(mn.ChatError, match="No input finished on both sides"):
        nothing.compare()


@pytest.mark.filterwarnings("ignore:The prompt .* uses none")
def test_an_error_is_a_failure_and_is_named(engine):
    comparison = sweep(["yes", "{{ word }}"], [{"word": "yes"}, {"word": "FAIL"}]).compare()
    assert comparison.broken == 1 and "An error accounts for 1 of the changes." in repr(comparison)
    assert comparison.to_pandas().error_after.tolist() == ["It broke. Try again."]


@pytest.mark.parametrize(
    ("compare", "message"),
    [
        (lambda: sweep("{{ n }}").compare(), "one variant"),
        (lambda: sweep(["{{ n }}", "b", "c"]).compare(), "3 variants, of prompt, and a comparison takes two"),
        (lambda: sweep(PROMPTS, expect=None).compare(), "This sweep has no check"),
        (lambda: sweep("{{ n }}").compare(sweep("{{ n }}", expect=None)), "The earlier sweep has no check"),
        (
            lambda: sweep("{{ n }}").compare(sweep("{{ n }}", TABLE[2:])),
            "0 rows only in the earlier one and 2 only in this.*n='0'",
        ),
        (lambda: sweep("{{ n }}").compare(sweep("{{ n }}", TABLE.assign(old="x"))), "different inputs: 60 rows"),
        (lambda: sweep("{{ n }}", TABLE.assign(n=TABLE.n + 1, more=1)).compare(sweep("{{ n }}")), "different inputs"),
        (
            lambda: sweep("{{ n }}", TABLE[["n"]]).compare(sweep("{{ old }}", TABLE[["old"]])),
            "no input column in common",
        ),
        (
            lambda: sweep("{{ new }}", TABLE[["n", "new"]]).compare(sweep("{{ old }}", TABLE[["n", "old"]])),
            "only the earlier one has old, and only this one has new",
        ),
        (
            lambda: sweep("{{ reply }}", TABLE.assign(reply="a")).compare(sweep("{{ n }}", TABLE.assign(reply="b"))),
            "different inputs: 60 rows",
        ),
        (lambda: sweep("{{ n }}").compare(sweep(PROMPTS)), "different variants"),
        (
            lambda: sweep("{{ n }}").compare(sweep("{{ n }}", samples=2, temp=1)),
            "2 samples of each input and this one has 1",
        ),
        (lambda: sweep("{{ n }}").compare(TABLE), "takes an earlier Sweep, not DataFrame"),
    ],
)
@pytest.mark.filterwarnings("ignore:The prompt .* uses none")
def test_what_cannot_be_paired_is_refused(engine, compare, message):
    with pytest.raises(mn.ChatError, match=message):
        compare()


@pytest.mark.filterwarnings("ignore:The prompt .* uses none")
def test_it_shows_as_a_table_in_which_text_stays_text(engine):
    table = [{"<i>change</i>": "<script>$1$", "change": n, "text": "<b>\x1b[2J" * 30} for n in range(70)]
    score = {"length": lambda reply, row: len(reply.text) + row["change"] * (reply.text == "yes")}
    comparison = sweep({"<u>": "{{ text }}", "b": "yes"}, table, score=score).compare()
    page = parse(comparison._repr_html_())
    assert not tags(page) & {"script", "b", "i", "u"} and "<b>\x1b[2J" * 30 in text_of(page)
    measures, rows = ([[text_of(cell) for cell in row] for row in table.iter("tr")] for table in page.iter("table"))
    assert measures == [
        ["measure", "prompt=<u>", "prompt=b", "difference"],
        ["passed", "0% (0 of 70)", "100% (70 of 70)", "+100 points (95% interval +92 to +100)"],
        ["mean length", "210", "37.5", "-172.5 (95% interval -177.4 to -167.6)"],
    ]
    assert rows[0] == ["row", "change", "<i>change</i>", "change_input", "text", "before", "after"] and len(rows) == 51
    assert "Not shown: 20 more changed rows" in repr(comparison) and "\x1b" not in repr(comparison)
    assert comparison.to_pandas().change_input.tolist() == list(range(70))


@pytest.mark.filterwarnings("ignore:The check gave")
def test_a_warning_about_the_check_comes_first(engine):
    assert repr(sweep(PROMPTS, expect=lambda reply, row: None).compare()).startswith("Warning: The check gave None")


def test_nbval_compares_its_text_and_not_its_markup(engine):
    comparison = sweep(PROMPTS).compare()
    data, metadata = DisplayFormatter().format(comparison)
    output = {"output_type": "execute_result", "data": data, "metadata": metadata}
    (running,), _ = comparable([output], [])
    assert "<table" in data["text/html"] and running["data"] == {
        "text/plain": repr(comparison).partition("\nChanged prompt: ")[0]
    }


def test_copies_of_an_input_count_as_one_input(engine):
    rows = [{"x": "a"}] * 10 + [{"x": "b"}]
    before, after = (
        mn.Session("m").sweep(text, rows, expect=lambda reply, row: reply == "a") for text in ("no {{ x }}", "{{ x }}")
    )
    both = mn.Session("m").sweep(["no {{ x }}", "{{ x }}"], rows, expect=lambda reply, row: reply == "a")
    for comparison in (after.compare(before), both.compare()):
        assert (comparison.fixed, comparison.p_value) == (10, 1) and "rests on 2 inputs" in repr(comparison)
    assert after.summary().pass_rate_low.item() < 0.3
