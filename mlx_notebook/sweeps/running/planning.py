"""From a template and a grid to a sweep that is ready to start. Every row is rendered and checked here."""

import re
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_notebook.chat.log.context import Context, Entry
from mlx_notebook.chat.log.history import History
from mlx_notebook.chat.messages import question
from mlx_notebook.chat.options.resolution import checked_value, resolve
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.templating.pictured import Pictured
from mlx_notebook.chat.templating.render import names_in, render_message
from mlx_notebook.chat.tools.thread import ToolThread
from mlx_notebook.chat.turn import Turn
from mlx_notebook.chat.values.pictures import holds_picture
from mlx_notebook.formatting import clip, plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Failed
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.grid import PROMPT, Combination, Grid
from mlx_notebook.sweeps.running.calibration import Calibration
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.row import SweepRow
from mlx_notebook.sweeps.running.run import Outline, SweepRun, follow

Variables = Mapping[str, Any]
ONLY_THE_PROMPT = "{{ prompt }}"  # the body that an empty one stands for, where there are prompts
_CODE_FLAGS = ("tools", "images", "schema")  # In a cell, these take Python over a row's variables.
_AXIS_FLAGS = ("each", "prompts", "then")  # These make the rows, so they cannot see a row's variables.


@dataclass(frozen=True)
class Recipe:
    """How a row's variables become its request. Each function raises ChatError for a row that it cannot serve."""

    text: Callable[[Variables], str]
    options: Callable[[Variables], dict[str, Any]]
    parent: Callable[[Variables], Context] | None  # None continues each row of the earlier sweep in the grid
    source: dict[str, list[str]]  # what the user wrote, by option, with the body as "template"
    variables: Variables = field(default_factory=dict)  # those beyond the row's own
    # The names in a cell's check and scores. They tell the live table which columns to show before any row is graded.
    names_in_checks: frozenset[Any] = frozenset()
    tool_thread: ToolThread = field(default_factory=ToolThread)  # All rows share it, so no two calls overlap.


def plan_sweep(
    history: History, grid: Grid, recipe: Recipe, grader: Grader, min_pass: Any, calibrate: bool
) -> SweepRun:
    """Plan every row with the variables of this moment. Nothing is sent, and one bad row stops no other."""
    if min_pass is not None:
        min_pass = checked_value("min_pass", min_pass)
        if grader.expect is None:
            raise ChatError("min_pass needs something to pass. Add expect.")
    if calibrate and grid.data_is_a_guess:
        raise ChatError(
            "calibrate averages over the data within each variant, and with several lists it cannot tell which is "
            "the data. Give the data as a table, such as a list of dicts."
        )
    combinations = list(grid)
    wordings = list(dict.fromkeys(inputs.template for inputs in combinations if inputs.template is not None))
    used = _used_columns(grid, recipe, wordings)
    rows: list[SweepRow] = []
    for inputs in combinations:
        rows += _plan_samples(history, grid, recipe, inputs, len(rows))
    for row in rows:
        row.scores = dict.fromkeys(grader.scores)
    _refuse_if_hopeless(rows)
    blind = _prompts_without_data(grid, recipe, combinations)
    is_graded = grader.expect is not None or bool(grader.scores)
    if is_graded and grid.has_table_of_several and not grid.has_previous and len(blind) == (len(wordings) or 1):
        raise _unused_table_error([column for column in grid.columns if column not in combinations[0].variant])
    outline = Outline(
        columns=grid.columns,
        samples=grid.samples,
        levels=grid.levels,
        used_columns=used,
        has_check=grader.expect is not None,
        has_previous=grid.has_previous,
        score_names=list(grader.scores),
        warnings=_expanded_too_soon(grid, recipe)
        + _unexpanded(grid, rows)
        + _missing_images(used, rows)
        + [_same_for_all(label) for label in blind if wordings or (is_graded and len(combinations) > 1)]
        + _hidden_column(grid, [*recipe.source.get("template", []), *wordings]),
        source=recipe.source | ({"prompts": wordings} if wordings else {}),
    )
    run = SweepRun(rows, outline, grader, min_pass)
    if calibrate:
        Calibration(run)  # The rows' feeds keep it alive.
    return run


def _plan_samples(history: History, grid: Grid, recipe: Recipe, inputs: Combination, first: int) -> list[SweepRow]:
    """The rows of one combination, numbered from `first`."""
    try:
        variables = _variables(grid, recipe, inputs)
        context = recipe.parent(variables) if recipe.parent else inputs.conversation or Context({})
        text, given = recipe.text(variables), recipe.options(variables) | {"tool_thread": recipe.tool_thread}
        messages = question(text, given)
        turns = [context.plan_turn(history.runtime, messages, given, history.name, background=True)]
        if grid.samples > 1 and turns[0].options.among:
            raise ChatError("among gives the same answer every time. Remove samples, and read the reply's probs.")
        for seed in range(turns[0].options.seed + 1, turns[0].options.seed + grid.samples):
            turns.append(context.plan_turn(history.runtime, messages, given | {"seed": seed}, history.name, True))
    except ChatError as error:
        return [_unplanned(history, grid, inputs, first + offset, error) for offset in range(grid.samples)]
    if grid.samples > 1 and turns[0].options.temp == 0:
        raise ChatError("At temp 0 every sample is the same. Raise temp, or remove samples.")
    return [_planned(inputs, index, context, turn) for index, turn in enumerate(turns, first)]


def _variables(grid: Grid, recipe: Recipe, inputs: Combination) -> Variables:
    # In a prompt, an empty cell is empty text and never "nan".
    cells = grid.variables({key: "" if value is None else value for key, value in inputs.row.items()})
    variables = ChainMap(cells, recipe.variables)  # type: ignore[arg-type]
    if inputs.template is None:
        return variables
    prompt = render_message(inputs.template, variables, "Fix that template in the prompts")
    # Checks see it too, unless an input has the name.
    inputs.row.setdefault(PROMPT, prompt.shown() if isinstance(prompt, Pictured) else prompt)
    return variables.new_child({PROMPT: prompt})


def _planned(inputs: Combination, index: int, context: Context, turn: Turn) -> SweepRow:
    conversation = replace(context, entries=(*context.entries, Entry.of_turn(turn)))
    return SweepRow(index, inputs, turn.reply, turn.feed, turn, turn.messages[0].shown, conversation)


def _unplanned(history: History, grid: Grid, inputs: Combination, index: int, error: ChatError) -> SweepRow:
    feed = Feed()
    if inputs.follows:
        follow(feed, inputs.follows)  # If the earlier row was lost, that is the cause to report.
    feed.push(Failed(type(error)(str(error))))
    if grid.has_prompts:
        inputs.row.setdefault(PROMPT, None)
    return SweepRow(index, inputs, Reply(feed, history.name, 0, "", resolve({})), feed, None)


def _refuse_if_hopeless(rows: list[SweepRow]) -> None:
    """Raise if a wording, or the whole sweep, has no row to send. The mistake is then the cell's, and not a row's."""
    working = {row.inputs.template for row in rows if row.turn}
    for row in rows:
        if row.inputs.template not in working and (error := row.feed.error):
            wording = f"In the prompt {row.inputs.labels[PROMPT]!r:.60}: " if row.inputs.template is not None else ""
            raise type(error)(f"{wording}{error}")
    if not working:
        raise ChatError("Every row of the earlier sweep was stopped. Run it again first.")


def _used_columns(grid: Grid, recipe: Recipe, wordings: list[str]) -> set[Any]:
    def mentioned(templates: list[str]) -> set[Any]:
        return set().union(*(mentions.in_template(template, grid.columns) for template in templates))

    names = mentioned([text for name, texts in recipe.source.items() if name not in _AXIS_FLAGS for text in texts])
    if grid.has_prompts and PROMPT not in names:
        raise ChatError(
            "Nothing uses {{ prompt }}, so every one of the prompts would send the same. "
            "Put it in the message or in an option, or leave the message empty."
        )
    inner = mentioned(wordings) | recipe.names_in_checks
    if PROMPT in inner and PROMPT in grid.renamed:
        names.add(grid.renamed[PROMPT])
    return (names | inner) & set(grid.columns)


def _expanded_too_soon(grid: Grid, recipe: Recipe) -> list[str]:
    """Warnings of wordings typed into --each, whose braces took a notebook's variable in place of the row's."""
    names = set().union(*map(names_in, recipe.source.get("each", [])))
    return [
        f"{{{{ {name} }}}} in --each is the notebook's variable, and not each row's. "
        "Give wordings to compare with --prompts."
        for name in grid.columns
        if name in names
    ]


def _unexpanded(grid: Grid, rows: list[SweepRow]) -> list[str]:
    """Warnings of variables that reach the model as their names, since a value is never expanded a second time."""
    counts: Counter[str] = Counter()
    not_identifiers = [name for name in grid.columns if isinstance(name, str) and name and not name.isidentifier()]
    for row in rows:
        if row.turn:
            sent = f"{row.turn.system}\n{row.prompt}"
            counts.update(mentions.left_in_braces(sent, grid.variables(row.inputs.row)))
            counts.update(name for name in not_identifiers if f"{{{name}}}" in sent)
    return [
        f"In {plural(count, 'row')}, the model is sent the name {name} in braces, and not its value. "
        f"Write {{{{ {_spelt(name)} }}}} in the template itself, and give wordings to compare with --prompts."
        for name, count in sorted(counts.items())
    ]


def _missing_images(used_columns: set[Any], rows: list[SweepRow]) -> list[str]:
    """Warnings of rows that are sent with nothing where others have an image, since an empty cell is empty text."""
    warnings = []
    for column in sorted(used_columns, key=str) if any(row.images for row in rows) else ():
        cells = [row.inputs.row.get(column) for row in rows if row.turn]
        if (count := sum(cell is None for cell in cells)) and any(map(holds_picture, cells)):
            warnings.append(f"In {plural(count, 'row')}, {column} is empty, so the model is asked without that image.")
    return warnings


def _spelt(column: str) -> str:
    return column if column.isidentifier() else f'row["{column}"]'


def _hidden_column(grid: Grid, templates: list[str]) -> list[str]:
    """A warning where `{{ row }}` was surely meant as the column of that name, and sends the whole row instead."""
    if grid.hides_row_column and any(re.search(r"\{\{-?\s*row\s*-?\}\}", template) for template in templates):
        return ['{{ row }} is the whole row, with every column. For the column of that name, write {{ row["row"] }}.']
    return []


def _prompts_without_data(grid: Grid, recipe: Recipe, combinations: list[Combination]) -> list[Any]:
    """The label of each wording that sends none of the data. With no wordings, the body has the label None."""
    data = {column for column in grid.columns if column not in combinations[0].variant}
    # A row that continues a conversation has its data there.
    if not (data and recipe.parent):
        return []
    not_sent = (*_AXIS_FLAGS, "expect", "score", *["template"] * ("raw" in recipe.source))
    shared: set[Any] = set()
    for name, texts in recipe.source.items():
        for text in texts if name not in not_sent else ():
            shared |= set(re.findall(r"\w+", text)) if name in _CODE_FLAGS else names_in(text)

    def uses_data(wording: str | None) -> bool:
        names: set[Any] = names_in(wording or "")
        names |= {grid.renamed.get(PROMPT)} if PROMPT in names else set()
        return not (data | {"row"}).isdisjoint(names | shared)

    labels = {inputs.template: inputs.labels[PROMPT] if grid.has_prompts else None for inputs in combinations}
    return [label for wording, label in labels.items() if not uses_data(wording)]


def _same_for_all(label: Any) -> str:
    prompt = "The prompt" if label is None else f"The prompt {label!r:.60}"
    return (
        f"{prompt} uses none of the row's variables, so it asks the same of every row. "
        "An f-string turns {{ name }} into { name }, so build a wording with + instead."
    )


def _unused_table_error(columns: list[Any]) -> ChatError:
    example = next((_spelt(column) for column in columns if isinstance(column, str)), f"row[{columns[0]!r}]")
    return ChatError(
        "Neither the prompt nor an option uses the table, so every row would be asked the same and the score would "
        f"mean nothing. Its columns are {clip(', '.join(map(repr, columns)), 300)}. Put one in the message, in double "
        f"braces, as in {{{{ {example} }}}}. An f-string leaves only single braces, so build a prompt with + instead."
    )
