"""From a sweep's spec to a run that is ready to start. Every row is rendered and checked here."""

import functools
from collections import ChainMap
from collections.abc import Callable

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.messages import question
from mlx_notebook.chat.options.resolution import checked_value, resolve
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.templating.expressions import Variables
from mlx_notebook.chat.templating.pictured import Pictured
from mlx_notebook.chat.templating.render import render_message
from mlx_notebook.chat.turn import Turn
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Failed
from mlx_notebook.store.store import Store
from mlx_notebook.sweeps.inputs.grid import PROMPT, Combination, Grid
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.running.calibration import Calibration
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.mistakes import sent_columns, template_warnings, used_columns
from mlx_notebook.sweeps.running.run import Outline, SweepRun, follow
from mlx_notebook.sweeps.spec import SweepSpec
from mlx_notebook.worker import Worker

Parent = Callable[[Variables], Conversation]  # finds the conversation that a row continues


def plan_sweep(
    spec: SweepSpec, grader: Grader, history: History, parent: Parent | None, memory: Store | None, tool_thread: Worker
) -> SweepRun:
    """Render every row now, since a template may call functions that read what a later cell changes.

    With no `parent`, each row continues its row of an earlier sweep. All rows share `tool_thread`, so no two calls
    overlap. Nothing is sent, and one bad row stops no other.
    """
    grid = spec.grid
    min_pass = None if spec.min_pass is None else checked_value("min_pass", spec.min_pass)
    if min_pass is not None and grader.expect is None:
        raise ChatError("min_pass needs something to pass. Add expect.")
    if spec.calibrate and grid.data_is_a_guess:
        raise ChatError(
            "calibrate averages over the data within each variant, and with several lists it cannot tell which is "
            "the data. Give the data as a table, such as a list of dicts."
        )

    def plan_samples(inputs: Combination, first: int) -> list[SweepRow]:
        try:
            variables = _variables(spec, inputs)
            basis = parent(variables) if parent else inputs.conversation or Conversation()
            text = spec.options.message(spec.template, variables)
            given = spec.options.render(variables) | {"tool_thread": tool_thread}
            plan = functools.partial(basis.plan_turn, history.runtime, question(text, given))
            turns = [plan(given, history.name, memory, background=True)]
            if grid.samples > 1 and turns[0].options.among:
                raise ChatError("among gives the same answer every time. Remove samples, and read the reply's probs.")
            for seed in range(turns[0].options.seed + 1, turns[0].options.seed + grid.samples):
                turns.append(plan(given | {"seed": seed}, history.name, memory, background=True))
        except ChatError as error:
            return [_unplanned(history, grid, inputs, first + offset, error) for offset in range(grid.samples)]
        if grid.samples > 1 and turns[0].options.temp == 0:
            raise ChatError("At temp 0 every sample is the same. Raise temp, or remove samples.")
        return [_planned(inputs, index, basis, turn) for index, turn in enumerate(turns, first)]

    used = used_columns(spec)
    rows: list[SweepRow] = []
    for inputs in grid:
        rows += plan_samples(inputs, len(rows))
    for row in rows:
        row.scores = dict.fromkeys(grader.scores)
    _refuse_if_hopeless(rows)
    is_graded = grader.expect is not None or bool(grader.scores)
    outline = Outline(
        columns=grid.columns,
        samples=grid.samples,
        levels=grid.levels,
        used_columns=used,
        sent_columns=sent_columns(spec),
        has_check=grader.expect is not None,
        has_previous=grid.has_previous,
        score_names=list(grader.scores),
        warnings=template_warnings(spec, rows, used, is_graded, continues_rows=parent is None),
        source=spec.source | ({"prompts": grid.wordings} if grid.wordings else {}),
    )
    run = SweepRun(history.runtime, rows, outline, grader, min_pass)
    if spec.calibrate:
        Calibration(run)  # The rows' feeds keep it alive.
    return run


def _variables(spec: SweepSpec, inputs: Combination) -> Variables:
    # In a prompt, an empty cell is empty text and never "nan".
    cells = spec.grid.variables({key: "" if value is None else value for key, value in inputs.row.items()})
    variables = ChainMap(cells, spec.variables)  # type: ignore[arg-type]
    if inputs.template is None:
        return variables
    prompt = render_message(inputs.template, variables, "Fix that template in the prompts")
    # Checks see it too, unless an input has the name.
    inputs.row.setdefault(PROMPT, prompt.shown() if isinstance(prompt, Pictured) else prompt)
    return variables.new_child({PROMPT: prompt})


def _planned(inputs: Combination, index: int, basis: Conversation, turn: Turn) -> SweepRow:
    conversation = basis.plus(Entry.of_turn(turn))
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
