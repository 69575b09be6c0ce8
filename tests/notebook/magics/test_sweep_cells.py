import pytest
from support.front_end import Page

import mlx_notebook as mn

SETUP = """
import functools
rows = [{"text": "a", "label": "a"}, {"text": "b", "label": "c"}]
def same(column, reply, row): return reply.text == row[column], "compared"
async def later(reply, row): return same("label", reply, row)
class Checker:
    def __call__(self, reply, row): return same("label", reply, row)
bound = functools.partial(same, "label")
"""


def run_of(notebook, source):
    notebook.run(SETUP)
    notebook.run(source)
    return notebook.shell.user_ns["runs"]._run


@pytest.mark.parametrize(
    "check",
    ["bound", "later", "later(reply, row)", "Checker()", "Checker().__call__", "reply == label, 'compared'"],
)
def test_a_check_may_be_any_callable_or_an_expression(notebook, check):
    run = run_of(notebook, f'%%chat --each rows --expect "{check}" -o runs\n{{{{ text }}}}')
    assert [(row.passed, row.reason) for row in run.rows] == [(True, "compared"), (False, "compared")]


def test_prompts_can_be_written_in_the_flag_and_scores_see_the_rows_names(notebook):
    line = """--each rows --prompts {"x": "{{ text }}", "y y": "{{ text }} {{ tail }}"} --score n=len(reply.text)"""
    notebook.run("tail = 'end'")
    run = run_of(notebook, f"""%%chat {line} --score "hit = label in prompt" -o runs\n\n""")
    assert [(row.prompt, row.scores["n"], row.scores["hit"]) for row in run.rows] == [
        ("a", 1, 1),
        ("a end", 5, 1),
        ("b", 1, 0),
        ("b end", 5, 0),
    ]
    assert run.used_columns == {"text", "label", "prompt"}


def test_a_wording_in_each_that_takes_the_notebooks_variable_for_the_rows_is_warned_of(notebook):
    notebook.run("text = 'left over'")
    run = run_of(notebook, '%%chat --each rows --each p=["Say {{ text }}"] -o runs\n{{ p }}')
    assert run.rows[0].prompt == "Say left over" and "is the notebook's variable" in notebook.text()


def test_replies_with_no_value_fail_a_headless_cell_only_if_its_check_needs_one(notebook):
    cell = "%%chat --each n=[1,2] --regex .* --max-tokens 1 {}\nin two"
    assert "2 cut short" in notebook.run_headless(cell.format(""))
    assert "2 of 2 rows failed" in str(notebook.run_headless(cell.format("--expect reply.value==n")))


def test_prompts_need_no_body(notebook):
    assert run_of(notebook, "%%chat --each rows --prompts ['{{ label }}'] -o runs").rows[1].prompt == "c"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--each rows --score len(reply.text)", "NAME=EXPR"),
        ("--each rows --score n=1 --score n=2", "Two scores"),
        ("--each rows --score n=lable", "Did you mean label"),
        ("--each rows --system {{ text }} --expect reply.text.isdigit", "Call it"),
        ("--prompts ['a'] --raw", "contradict"),
        ("--prompts ['a', 'b']", "Nothing uses"),
        ('--each rows --each p=["Say {{ text }}"]', "use --prompts"),
        ("--then rows", "then takes a Sweep"),
        ("--then rows --from other", "contradict"),
    ],
)
def test_bad_flags_are_refused(notebook, line, message):
    notebook.run(SETUP)
    error = notebook.attempt(f"%%chat {line}\nq")
    assert isinstance(error, mn.ChatError) and message in str(error)


def test_run_all_chains_sweeps_and_then_computes_only_what_is_new(notebook, engine):
    page = Page(
        notebook,
        data="words = ['a', 'b']",
        first="%%chat --each word=words -o first\n{{ word }}",
        second="%%chat --then first -o second\nWhy?",
        judge='%%chat judge --each second --expect "word in reply.text" -o runs\n{{ word }} {{ previous }}',
    )
    engine.manual = True
    page.run("data", "first", "second")
    assert len(engine.calls) == 2
    engine.manual = False
    for call in engine.calls[:2]:
        call.echo(0)
    page.run("judge")
    assert notebook.shell.user_ns["runs"].pass_rate == 1 and len(engine.calls) == 6
    page.edit("data", "words = ['c', 'b', 'a']")
    page.run_all()
    assert notebook.shell.user_ns["runs"].to_pandas().reply.tolist() == ["c Why?", "b Why?", "a Why?"]
    assert [call.contents for call in engine.calls[6:]] == [["c"], ["c", "c", "Why?"], ["c Why?"]]
    assert not page.stale()


JUDGE = "import asyncio\nasync def judge(reply): return reply.text == 'a'"


@pytest.mark.parametrize(
    "check",
    [
        "await judge(reply) and len(reply.text) < 10",
        "all(await asyncio.gather(*[judge(reply) for _ in 'ab']))",
        "asyncio.run(judge(reply)) and True",
        "lambda reply, row: judge(reply)",
    ],
)
def test_an_expression_may_await(notebook, check):
    notebook.run(JUDGE)
    run = run_of(notebook, f'%%chat --each rows --expect "{check}" -o runs\n{{{{ text }}}}')
    assert [row.passed for row in run.rows] == [True, False]


@pytest.mark.parametrize("check", ["judge(reply) and len(reply.text) < 10", "all(judge(reply) for _ in 'ab')"])
def test_a_coroutine_inside_an_expression_must_be_awaited(notebook, check):
    notebook.run(JUDGE)
    run = run_of(notebook, f"""%%chat --each rows --expect "text == 'a' or ({check})" -o runs\n{{{{ text }}}}""")
    assert run.rows[1].passed is False and "Write `await judge(reply)`" in str(run.rows[1].error)
