"""A sweep as data: a template, options and a table. A cell and Python's arguments each give one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.sweeps.inputs.grid import Grid
from mlx_notebook.sweeps.prompts.examples import ExampleOptions
from mlx_notebook.sweeps.prompts.frozen import FrozenPrompt


@dataclass(frozen=True)
class SweepSpec:
    template: str
    options: OptionTemplates
    grid: Grid
    source: dict[str, list[str]]  # all that the user wrote, as text, by option; the body is under "template"
    examples: ExampleOptions | None
    using: FrozenPrompt | None  # takes the place of the template and of the session
    min_pass: Any = None
    calibrate: bool = False
    fresh: bool = False
    parent_templates: Sequence[str] = ()  # those that choose the conversation which a row continues
    grid_shape: str = ""  # in words, if its lists look like the columns of a table
    variables: Mapping[str, Any] = field(default_factory=dict)  # those beyond a row's own
    # The names in a cell's check and scores. They tell the live table which columns to show before any row is graded.
    names_in_checks: frozenset[Any] = frozenset()

    @property
    def fields(self) -> set[Any]:
        """The columns that its frozen prompt takes."""
        return set(self.using.fields if self.using else ())
