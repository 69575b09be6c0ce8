"""Examples, baselines and frozen prompts in cells."""

import pytest
from support.front_end import Page

from mlx_notebook.output_comparison import comparable

DATA = """
train = [{"text": t, "label": l} for t, l in [("lost card", "bank"), ("late parcel", "post"), ("stolen card", "bank")]]
dev = [{"text": t, "label": l} for t, l in [("card bank", "bank"), ("parcel", "post"), ("my card", "bank"), ("x post", "post"), ("late", "bank")]]
labels, text = ["bank", "post"], "new card"
"""
SWEEP = '%%chat --each dev --among {{ labels }} --expect "reply.text == label" -o runs '
EXAMPLES = "--examples train --answer {{ label }} "


@pytest.fixture
def notebook(notebook):
    notebook.run(DATA)
    return notebook


def compared(notebook):
    [output] = notebook.outputs[None]
    return comparable([output | {"output_type": "display_data"}], [])[0][0]["data"]["text/plain"]


def test_one_cell_has_examples_that_do_not_join_the_history(notebook, engine):
    notebook.run(f"%%chat {EXAMPLES} --shots 1 --nearest\nQ: {{{{ text }}}}")
    assert "Q: lost card\n→ bank" in notebook.text(kind="text/html")
    notebook.run("%%chat\nWhy?")
    assert [call.contents for call in engine.calls] == [
        ["Q: lost card", "bank", "Q: new card"],
        ["Q: new card"] * 2 + ["Why?"],
    ]


@pytest.mark.parametrize("flag", ["--nearest {{ near }}", "--nearest={{ near }}"])
def test_nearest_and_the_table_vary_and_an_expression_is_evaluated_once(notebook, engine, flag):
    notebook.run("calls = []\ndef first(n): calls.append(n); return train[:n]")
    notebook.run(
        f"{SWEEP} --each near=[False,True] --each n=[1,3] --examples first(n) --answer {{{{ label }}}} --shots 1 {flag}\n{{{{ text }}}}"
    )
    frame = notebook.shell.user_ns["runs"].to_pandas(details=True)
    assert [each[0][0] for each in frame.examples[4:8]] == ["lost card", "stolen card", "lost card", "late parcel"]
    assert notebook.shell.user_ns["calls"] == [1, 3]


def test_the_view_has_baselines_examples_and_confidence_and_nbval_compares_none(notebook):
    text = notebook.run(f"{SWEEP}{EXAMPLES} --shots 1 --nearest\n{{{{ text }}}}")
    html = notebook.text(kind="text/html")
    for line in (
        "always answering 'bank' passes 60% (3 of 5).",
        "copying the nearest examples' answer passes 60% (3 of 5).",
    ):
        assert f"With no model, {line}" in text and line.replace("'", "&#x27;") in html
    assert ">confidence<" in html and ">0.731<" in html and "late parcel\n→ post" in html
    assert compared(notebook).endswith("In all: 1 fail, 4 pass.") and "row | text | label | reply | result" in compared(
        notebook
    )


@pytest.mark.parametrize("check", ["reply.text != label", "len(reply.text) == len(label)", "reply.text == 'bank'"])
def test_no_baseline_is_given_for_a_check_that_has_no_column_as_its_answer(notebook, check):
    assert "no model" not in notebook.run(
        f'%%chat --each dev --among {{{{ labels }}}} --expect "{check}"\n{{{{ text }}}}'
    )


def test_answers_that_are_spelt_otherwise_get_a_warning_and_no_baseline(notebook):
    text = notebook.run(f"{SWEEP} --examples train --answer {{{{ label | upper }}}}\n{{{{ text }}}}")
    assert "cannot give, such as 'BANK', 'POST'" in text and "copying" not in text and "always answering" in text


def test_calibrating_one_class_shows_both_rates_and_says_that_it_did_harm(notebook):
    notebook.run("dev = [{'text': 'bank ' * n, 'label': 'bank'} for n in range(1, 7)]")
    text = notebook.run(f"{SWEEP} --calibrate\n{{{{ text }}}}")
    assert "50% passed" in text and "all rows: 100% (6 of 6) without calibration" in text
    assert "Calibration made it worse: 3 of 6 rows pass with it, and 6 without" in text
    assert "alibration" not in compared(notebook) and "6 of 6) without calibration" in notebook.text(kind="text/html")


def test_each_of_several_variants_is_compared_with_the_first_with_an_adjusted_p(notebook):
    text = notebook.run(
        '%%chat --each n=range(6) --prompts {"a": "no{{ n }}", "b": "{{ n }}", "c": "x{{ n }}"} --expect reply.text.isdigit()\n '
    )
    # Six of six is p = 1/32 alone, which is under 0.05. Among two comparisons it is twice that.
    assert "prompt=b fixed 6 rows and broke 0 of 6: +100 points. That could be chance (p = 0.063)." in text
    assert "adjusted for 2 comparisons" in notebook.text(kind="text/html") and "fixed" not in compared(notebook)


def test_a_frozen_cell_keeps_the_values_of_its_run_and_using_asks_with_them(notebook, engine):
    notebook.run("tone = 'calm'")
    notebook.run(f"{SWEEP}{EXAMPLES} --shots 1 --nearest --system {{{{ tone }}}}\n{{{{ tone }}}} {{{{ text }}}}")
    notebook.run("tone = 'angry'; train.clear(); classify = runs.freeze()")
    assert notebook.run("%%chat --using classify -o one\n ").endswith("bank")
    assert engine.calls[-1].contents == ["calm", "calm lost card", "bank", "calm new card"]
    assert "80% passed" in notebook.run('%%chat --using classify --each dev --expect "reply.text == label"\n ')
    notebook.run("%%chat\nnext")
    assert engine.calls[-1].contents == ["next"]
    for cell, message in (
        ("--using classify\nHi", "Remove the text"),
        ("--each runs=[classify] --using runs\n ", "cannot use `runs`"),
        ("--using runs\n ", "takes a Prompt"),
        ("--using classify --shots 2\n ", "Remove --shots"),
    ):
        assert message in str(notebook.attempt(f"%%chat {cell}"))


def test_a_function_that_the_template_calls_is_named(notebook):
    notebook.run("def clean(text): return text")
    notebook.run(f"{SWEEP}\n{{{{ clean(text) }}}}")
    assert "`clean`, which is code" in str(notebook.attempt("runs.freeze()"))


def test_changed_examples_or_another_prompt_mark_a_reply_and_a_column_name_does_not(notebook):
    cells = {"d": DATA, "e": "pass", "A": f"%%chat --once {EXAMPLES}\n{{{{ text }}}}", "S": SWEEP + "\n{{ text }}"}
    page = Page(notebook, **cells, f="p = runs.freeze()", U="%%chat --using p\n ")
    page.run_all()
    for cell, source, stale in (
        ("e", "label = 'x'", ""),
        ("f", "p = runs.freeze() ", ""),
        ("e", "train[0]['label'] = 'x'", "A"),
        ("f", "p = 1", "AU"),
    ):
        page.change(cell, source)
        assert page.stale() == stale
