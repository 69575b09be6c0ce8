"""The sweep flags of a %%chat cell: its axes, its check and its scores."""

import ast
import builtins
import functools
import inspect
import re
from collections import ChainMap

from mlx_notebook.api.sweep import axis_of_table, earlier_axis
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.templating.expressions import compile_expression, evaluate
from mlx_notebook.chat.templating.options import words_in
from mlx_notebook.chat.templating.render import is_template, names_in, render, unknown_name
from mlx_notebook.chat.values.lookups import note_names
from mlx_notebook.chat.values.user_code import globals_read
from mlx_notebook.notebook.magics.arguments import Arguments, Variables
from mlx_notebook.notebook.magics.awaiting import compile_awaiting, evaluate_awaiting
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.axes import named_axis, prompts_axis
from mlx_notebook.sweeps.inputs.functions import with_globals_snapshot
from mlx_notebook.sweeps.inputs.grid import ONLY_THE_PROMPT, Axis, Grid
from mlx_notebook.sweeps.inputs.values import WatchedCells
from mlx_notebook.sweeps.running.column_advice import with_columns
from mlx_notebook.sweeps.running.grading import Grader, RowFunction
from mlx_notebook.sweeps.spec import SweepSpec

_NAMED = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)(.*)", re.DOTALL)


def spec_of(arguments: Arguments, body: str, variables: Variables) -> SweepSpec:
    for name, other in (("then", "from"), ("then", "before"), ("prompts", "raw")):
        if name in arguments and other in arguments:
            raise ChatError(f"--{name} and --{other} contradict each other. Remove one of them.")
    if "prompts" in arguments and not body.strip():
        body = ONLY_THE_PROMPT
    grid = Grid(_axes(arguments, variables), arguments.value("samples", variables) or 1)
    if swept := {word for text in arguments.written.get("using", []) for word in words_in(text)}.intersection(
        grid.columns
    ):
        raise ChatError(
            f"--using takes one Prompt for all rows, so it cannot use `{min(swept)}`. "
            "Sweep with each prompt, and compare() the two."
        )
    checks = [*arguments.written.get("expect", []), *arguments.written.get("score", [])]
    return SweepSpec(
        body,
        arguments.options,
        grid,
        source={"template": [body], **arguments.written},
        examples=arguments.examples,
        using=arguments.prompt(body, variables),
        min_pass=arguments.value("min_pass", variables),
        calibrate="calibrate" in arguments,
        fresh="fresh" in arguments,
        parent_templates=[*arguments.written.get("from", []), *arguments.written.get("before", [])],
        variables=variables,
        names_in_checks=_words_in(checks),
    )


def _axes(arguments: Arguments, variables: Variables) -> list[Axis]:
    axes = [earlier_axis(evaluate(text, variables, "--then")) for text in arguments.texts("then", variables)]
    try:
        texts = arguments.texts("each", variables)
    except ChatError as error:
        raise type(error)(f"{error} --each cannot see a row's variables: for wordings, use --prompts.") from None
    for text in texts:
        if named := _NAMED.fullmatch(text):
            axes.append(named_axis(named[1], evaluate(named[2], variables, "--each")))
        else:
            axes.append(axis_of_table(evaluate(text, variables, "--each")))
    # Templates may be written in the flag itself, so it is not rendered: their braces are for each row.
    return axes + [
        prompts_axis(evaluate(text, variables, "--prompts")) for text in arguments.written.get("prompts", [])
    ]


def grader_of(arguments: Arguments, grid: Grid, variables: Variables) -> Grader:
    variables = dict(variables)  # This is a copy, since rows are graded after the cell has ended.
    known = {**variables, **grid.variables(dict.fromkeys(grid.columns)), "reply": None}

    def function_for(source: str, flag: str) -> RowFunction:
        def function(reply: Reply, row: WatchedCells) -> object:
            names = ChainMap({"reply": reply}, grid.variables(row), variables)
            code = compile_awaiting(expression := render(source, names, f"Fix the value of {flag}"), flag)
            row.read |= (_names_in(expression) | names_in(source)) - {"reply"}
            result = evaluate_awaiting(code, names, flag)
            # `reply.text.isdigit` is a method that was left uncalled, and not a function of (reply, row).
            is_function = callable(result) and "reply" not in code.co_names
            return result(reply, row) if is_function or inspect.isfunction(result) else result

        for name in _words_in([source]) & variables.keys():
            variables[name] = with_globals_snapshot(variables[name])
        try:
            # Checks run after the cell has ended, so what they will read is noted now.
            note_names(
                source, (names_in(source) if is_template(source) else _free_names(source, flag)) - {"reply"}, flag
            )
            if not is_template(source):
                _check_names(source, known, flag)
                _check_comparisons(source, known, has_reply_column="reply" in grid.columns)
        except ChatError as error:
            raise with_columns(error, grid.columns, [source]) from None
        return function

    scores: dict[str, RowFunction] = {}
    for text in arguments.written.get("score", []):
        if not (named := _NAMED.fullmatch(text)):
            raise ChatError(f"--score takes NAME=EXPR, not {text!r}. Put a name for the column in front.")
        if named[1] in scores:
            raise ChatError(f"Two scores are named {named[1]!r}. Rename one.")
        scores[named[1]] = function_for(named[2], "--score")
    checks = [function_for(text, "--expect") for text in arguments.written.get("expect", [])]
    literals = (text for source in arguments.written.get("expect", []) for text in _literals_in(source))
    return Grader(checks[0] if checks else None, scores, literals)


def _literals_in(source: str) -> list[str]:
    return [found[2] for found in re.finditer(r"""(["'])(.*?)\1""", source)]


def _words_in(sources: list[str]) -> frozenset[str]:
    return frozenset(word for source in sources for word in (*re.findall(r"\w+", source), *_literals_in(source)))


@functools.lru_cache(maxsize=256)
def _names_in(expression: str) -> frozenset[str]:
    nodes = ast.walk(ast.parse(expression.strip(), mode="eval"))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name))


def _free_names(source: str, flag: str) -> frozenset[str]:
    return globals_read(compile_expression(source, flag, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))


def _check_names(source: str, variables: Variables, flag: str) -> None:
    """Catch a misspelt name now, rather than once in each row."""
    compile_awaiting(source, flag)
    known = {*_bound_names(source), *variables, *vars(builtins)}
    for node in ast.walk(ast.parse(source.strip(), mode="eval")):
        if isinstance(node, ast.Name) and node.id not in known:
            raise unknown_name(node.id, variables)


def _check_comparisons(source: str, variables: Variables, has_reply_column: bool) -> None:
    """Refuse to compare the reply with a bare name that was meant as a column, but is something else."""
    for comparison in ast.walk(ast.parse(source.strip(), mode="eval")):
        sides = [comparison.left, *comparison.comparators] if isinstance(comparison, ast.Compare) else []
        for bare in (side for side in sides if isinstance(side, ast.Name)):
            others = (node for side in sides if side is not bare for node in ast.walk(side))
            names = {node.id for node in others if isinstance(node, ast.Name)}
            # A builtin such as `str` is a fair thing to compare with what `type` gives.
            if "reply" not in names or "type" in names:
                continue
            if bare.id == "reply" and has_reply_column:
                raise ChatError('This compares the reply with itself. For the column of that name, write row["reply"].')
            if bare.id not in variables and hasattr(builtins, bare.id) and bare.id not in _bound_names(source):
                raise unknown_name(bare.id, variables)


def _bound_names(source: str) -> set[str]:
    """The names that an expression makes for itself, in a comprehension or a lambda."""
    nodes = list(ast.walk(ast.parse(source.strip(), mode="eval")))
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}
