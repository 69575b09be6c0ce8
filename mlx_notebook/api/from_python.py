"""Starting a sweep from Python's arguments, as `Session.sweep` and `Sweep.then` take them."""

from collections.abc import Callable
from typing import Any

from mlx_notebook.chat.log.context import Context
from mlx_notebook.chat.log.history import History
from mlx_notebook.chat.options.declarations import OPTIONS
from mlx_notebook.chat.options.resolution import checked, checked_value, main_name
from mlx_notebook.chat.templating.render import render_message, render_object, render_option
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.axes import prompts_axis
from mlx_notebook.sweeps.inputs.grid import Axis, Grid
from mlx_notebook.sweeps.results.labels import as_text
from mlx_notebook.sweeps.running.grading import Grader
from mlx_notebook.sweeps.running.memory import RowMemory
from mlx_notebook.sweeps.running.planning import ONLY_THE_PROMPT, Recipe, Variables, plan_sweep
from mlx_notebook.sweeps.running.run import SweepRun


def start_sweep(
    history: History,
    memory: RowMemory,
    parent: Callable[[Variables], Context] | None,
    template: Any,
    axes: list[Axis],
    *,
    prompts: Any = None,
    samples: int = 1,
    expect: Any = None,
    score: Any = None,
    min_pass: float | None = None,
    calibrate: bool | None = None,
    **options: Any,
) -> SweepRun:
    """Plan and start a sweep. It waits only if there is a `min_pass`. `parent` is as in `Recipe`."""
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
    written["calibrate"] = calibrate or None
    recipe = Recipe(
        text=lambda variables: render_message(template, variables),
        options=lambda variables: checked({key: _rendered(key, value, variables) for key, value in options.items()}),
        parent=parent,
        source={key: _as_texts(value) for key, value in written.items() if value is not None},
    )
    run = plan_sweep(history, Grid(axes, samples), recipe, grader, min_pass, calibrate)
    run.memory = memory
    run.start(history)
    run.check_min_pass()
    return run


def _as_texts(value: Any) -> list[str]:
    """An option as a saved sweep describes it. Functions and classes are given by name."""
    items = value if isinstance(value, list | tuple) else [value]
    return [getattr(item, "__qualname__", type(item).__name__) if callable(item) else as_text(item) for item in items]


def _rendered(key: str, value: Any, variables: Variables) -> Any:
    repeats = OPTIONS[main_name(key)].repeats
    if OPTIONS[main_name(key)].item and value is not None:
        given = value if isinstance(value, list | tuple) else [value]
        return [render_object(item, variables) if isinstance(item, str) else item for item in given]
    if repeats and isinstance(value, str | list | tuple):
        items = [value] if isinstance(value, str) else value
        return [
            text
            for item in items
            for text in (render_option(item, variables, repeats) if isinstance(item, str) else [item])
        ]
    if isinstance(value, str):
        return next(iter(render_option(value, variables, repeats)), "" if key == "system" else None)
    return value
