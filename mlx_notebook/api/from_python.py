"""Starting a sweep from Python's arguments, as `Session.sweep` and `Sweep.then` take them."""

from collections.abc import Mapping
from typing import Any

from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.options.resolution import checked, checked_value
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.store.memory import Memory
from mlx_notebook.sweeps.inputs.axes import prompts_axis
from mlx_notebook.sweeps.inputs.grid import ONLY_THE_PROMPT, Axis, Grid
from mlx_notebook.sweeps.prompts import examples
from mlx_notebook.sweeps.prompts.frozen import FrozenPrompt
from mlx_notebook.sweeps.results.labels import as_text
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.planning import Parent, plan_sweep
from mlx_notebook.sweeps.running.run import SweepRun
from mlx_notebook.sweeps.spec import SweepSpec
from mlx_notebook.worker import Worker


def start_sweep(
    history: History,
    memory: Memory,
    parent: Parent | None,
    template: Any,
    axes: list[Axis],
    each: Any,
    parent_template: Any = None,
    *,
    prompts: Any = None,
    samples: int = 1,
    expect: Any = None,
    score: Any = None,
    min_pass: float | None = None,
    calibrate: bool | None = None,
    fresh: bool | None = None,
    using: FrozenPrompt | None = None,
    **options: Any,
) -> SweepRun:
    """Plan and start a sweep. It waits only if there is a `min_pass`, or many rows' templates call the user's code."""
    example_options = {name: options.pop(name, None) for name in examples.KEYWORDS}
    if using:
        own = {"template": template or None, "prompts": prompts, "calibrate": calibrate or None, **example_options}
        refuse_with_using([name for name, value in own.items() if value is not None])
    checked(dict.fromkeys(options))  # A misspelt name raises here, once, instead of failing every row.
    if not isinstance(template, str):
        if prompts is not None:
            raise ChatError("The template must be text when prompts are given too. Give the wordings only once.")
        template, prompts = "", template
    if prompts is not None:
        template, axes = template or ONLY_THE_PROMPT, [*axes, prompts_axis(prompts)]
    calibrate = calibrate is not None and checked_value("calibrate", calibrate)
    grader = Grader(expect, score)
    written = {"template": template, **options, "expect": expect, "score": list(grader.scores) or None}
    written |= example_options | {"calibrate": calibrate or None}
    if not isinstance(written["examples"], str | None):
        written["examples"] = "a table"
    source = {key: _as_texts(value) for key, value in written.items() if value is not None}
    spec = SweepSpec(
        template,
        OptionTemplates(options),
        Grid(axes, samples),
        source,
        examples.ExampleOptions.of(example_options),
        using,
        min_pass,
        calibrate,
        fresh=fresh is not None and checked_value("fresh", fresh),
        parent_templates=[parent_template] if isinstance(parent_template, str) else [],
        grid_shape=_shape_if_columns(each),
    )
    run = plan_sweep(spec, grader, history, parent, memory, Worker("tools", idle_seconds=0))
    history.start(run)
    if run.must_be_waited_for:
        run.wait()
    run.check_min_pass()
    return run


def refuse_with_using(given: list[str]) -> None:
    if given:
        raise ChatError(f"A Prompt has its own words, examples, history and calibration. Remove {' and '.join(given)}.")


def _shape_if_columns(each: Any) -> str:
    """A dict of equally long lists may have been meant as a table, as `dataset[:2]` gives one, but makes a grid."""
    columns = list(each.values()) if isinstance(each, Mapping) else []
    lengths = {len(column) if isinstance(column, list) else 0 for column in columns}
    if len(columns) < 2 or len(lengths) > 1 or min(lengths) < 2:
        return ""
    return "a grid of " + " × ".join(f"{len(values):,} {name}" for name, values in each.items())


def _as_texts(value: Any) -> list[str]:
    """An option as a saved sweep describes it. Functions and classes are given by name."""
    items = value if isinstance(value, list | tuple) else [value]
    return [getattr(item, "__qualname__", type(item).__name__) if callable(item) else as_text(item) for item in items]
