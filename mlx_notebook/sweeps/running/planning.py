"""From a sweep's spec to a run that is ready to start. Its first rows are made here, so a mistake shows at once."""

import math

from mlx_notebook.backends.recording.environment import is_checking
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.options.resolution import checked_value
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.store.memory import Memory
from mlx_notebook.store.runs import kept
from mlx_notebook.store.runs.run_store import Keeping, RunStore
from mlx_notebook.sweeps.inputs.grid import PROMPT, Grid
from mlx_notebook.sweeps.prompts.frozen import FrozenPrompt
from mlx_notebook.sweeps.rows.ledger import hash_of
from mlx_notebook.sweeps.rows.outline import Outline
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.running.calibration import Calibration
from mlx_notebook.sweeps.running.column_advice import with_columns
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.mistakes import TemplateDoubts, sent_columns, used_columns
from mlx_notebook.sweeps.running.row_maker import Parent, RowMaker
from mlx_notebook.sweeps.running.run import SweepRun
from mlx_notebook.sweeps.running.send_order import WEIGHT_MADE_TOGETHER, SendOrder
from mlx_notebook.sweeps.spec import SweepSpec
from mlx_notebook.worker import Worker

MOST_MADE_AT_ONCE = 20_000  # by weight


def plan_sweep(
    spec: SweepSpec, grader: Grader, history: History, parent: Parent | None, memory: Memory | None, tool_thread: Worker
) -> SweepRun:
    """Nothing is sent, and one bad row stops no other. All rows share `tool_thread`, so no two calls overlap.

    With no `memory`, nothing is reused or kept.
    """
    grid = spec.grid
    min_pass = None if spec.min_pass is None else checked_value("min_pass", spec.min_pass)
    if min_pass is not None and grader.expect is None:
        raise ChatError("min_pass needs something to pass. Add expect.")
    if spec.calibrate:
        _check_calibration(grid)
    if using := spec.using:
        using.check_fields(grid.columns, allows_others=True)
        parent = lambda _: using.conversation  # noqa: E731
    used, store = used_columns(spec), _store_for(history.runtime, memory, spec.fresh)
    maker = RowMaker(spec, history, parent, store, tool_thread, has_check=grader.expect is not None)
    order = SendOrder(grid, maker.row)
    # Code reads whatever later cells have left, so it runs now if it can. Otherwise the sweep must be waited for.
    all_now = maker.calls_code and grid.size <= MOST_MADE_AT_ONCE
    rows = order.next_rows(math.inf if spec.calibrate else MOST_MADE_AT_ONCE if all_now else WEIGHT_MADE_TOGETHER)
    while (hopeless := _row_of_a_hopeless_wording(rows)) and not order.is_at_end and len(rows) < MOST_MADE_AT_ONCE:
        rows += order.next_rows()
    if hopeless:
        raise with_columns(_refusal(hopeless), grid.columns, [spec.template, hopeless.inputs.template or ""])
    if grid.samples > 1 and any(row.turn and row.turn.options.temp == 0 for row in rows):
        raise ChatError("At temp 0 every sample is the same. Raise temp, or remove samples.")
    is_graded = grader.expect is not None or bool(grader.scores)
    outline = Outline(
        columns=grid.columns,
        variants=grid.variants,
        slots=grid.slots,
        has_one_input=grid.has_one_input,
        samples=grid.samples,
        levels=grid.levels,
        has_own_index=grid.has_own_index,
        used_columns=used,
        has_check=grader.expect is not None,
        has_previous=grid.has_previous,
        score_names=list(grader.scores),
        source=spec.source | ({"prompts": grid.prompts} if grid.wordings else {}) | _source_of(spec.using),
    )
    doubts = TemplateDoubts(spec, used, is_graded, continues_rows=parent is None)
    run = SweepRun(outline, grid, maker, order, rows, grader, doubts, store, min_pass)
    run.sent_columns = sent_columns(spec)
    if spec.calibrate:
        Calibration(run)  # The rows' feeds keep it alive.
    if memory:
        memory.add_sweep(store.own, spec.fresh)
    return run


def _source_of(prompt: FrozenPrompt | None) -> dict[str, list[str]]:
    """What a sweep of a frozen prompt records in place of the template and the flag that it was written with."""
    if not prompt:
        return {}
    calibration = {"calibrate": [], "offsets": [f"{hash_of(sorted(prompt.offsets.items())):016x}"[:8]]}
    return {"template": [prompt.shown_template]} | (calibration if prompt.offsets else {})


def _store_for(runtime: Runtime, memory: Memory | None, is_fresh: bool) -> RunStore:
    limit = runtime.defaults.get("runs_bytes", kept.DEFAULT_BYTES)
    # What CI checks must not depend on what an earlier run left.
    keeping = Keeping(kept.folder_here(), limit) if memory and limit and not is_checking() else None
    router = runtime.router
    return RunStore(memory.sweeps if memory else (), lambda model: router.engine().identify(model), keeping, is_fresh)


def _check_calibration(grid: Grid) -> None:
    if grid.data_is_a_guess:
        raise ChatError(
            "calibrate averages over the data within each variant, and with several lists it cannot tell which is "
            "the data. Give the data as a table, such as a list of dicts."
        )
    if grid.size > MOST_MADE_AT_ONCE:
        raise ChatError(
            f"calibrate holds every row until the last is scored, so it takes at most {MOST_MADE_AT_ONCE:,} rows, "
            f"and this sweep has {grid.size:,}. Split it."
        )


def _row_of_a_hopeless_wording(rows: list[SweepRow]) -> SweepRow | None:
    """If a wording, or the whole sweep, has no row to send, the mistake is the cell's, and not a row's."""
    working = {row.inputs.template for row in rows if row.turn}
    failed = [row for row in rows if row.inputs.template not in working and (row.feed.error or not working)]
    return min(failed, key=lambda row: (not row.feed.error, row.index), default=None)


def _refusal(row: SweepRow) -> ChatError:
    if not (error := row.feed.error):
        return ChatError("Every row of the earlier sweep was stopped. Run it again first.")
    wording = f"In the prompt {row.inputs.labels[PROMPT]!r:.60}: " if row.inputs.template is not None else ""
    return type(error)(f"{wording}{error}")
