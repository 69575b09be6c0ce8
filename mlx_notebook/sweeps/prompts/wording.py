"""A message's templates, and rendering them for one row."""

from collections import ChainMap
from dataclasses import dataclass
from typing import Any

from mlx_notebook.chat.templating.expressions import Variables
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.chat.templating.render import render_message
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.grid import PROMPT
from mlx_notebook.sweeps.inputs.values import Cells


def as_variables(row: Cells) -> dict[str, Any]:
    """A row as its templates see it. An empty cell is empty text, and never "nan"."""
    cells = {column: "" if cell is None else cell for column, cell in row.items()}
    return {column: cell for column, cell in cells.items() if isinstance(column, str)} | {"row": cells}


@dataclass(frozen=True)
class Wording:
    body: str
    options: OptionTemplates  # those that are rendered for each row
    prompt: str | None = None  # one of --prompts, which the body and the options have as {{ prompt }}

    @property
    def texts(self) -> list[str]:
        """The templates of its message."""
        return [*[self.body] * (not self.options.is_raw), *filter(None, [self.prompt])]

    def render(self, variables: Variables) -> tuple[str, Variables]:
        """The message, and the variables that the options see."""
        if self.prompt is not None:
            prompt = render_message(self.prompt, variables, "Fix that template in the prompts")
            variables = ChainMap({PROMPT: prompt}, variables)  # type: ignore[arg-type]
        return self.options.message(self.body, variables), variables

    def mentions(self, columns: list[Any], options: OptionTemplates) -> set[Any]:
        """The variables and columns that the message and these options name."""
        templates = [*[self.body] * (not self.options.is_raw), *options.texts]
        names = options.names.union(*(mentions.in_template(template, columns) for template in templates))
        return names if self.prompt is None else (names - {PROMPT}) | mentions.in_template(self.prompt, columns)
