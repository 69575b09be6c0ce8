"""Putting a row's request together: its message, its options and its examples."""

import functools
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from mlx_notebook.chat.messages import question
from mlx_notebook.chat.templating.expressions import Variables
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.protocol.messages import Message
from mlx_notebook.sweeps.inputs.values import Cells
from mlx_notebook.sweeps.prompts.examples import Choice, Examples, Shown
from mlx_notebook.sweeps.prompts.wording import Wording


class Composed(NamedTuple):
    messages: tuple[Message]
    given: dict[str, Any]  # as a turn takes its options
    variables: Variables  # those that the options were rendered with
    examples: Shown = Shown()
    choice: Choice | None = None


class Composer:
    """A cell, a sweep and a frozen prompt each have one. `constant` are the options that need no rendering."""

    def __init__(
        self,
        body: str,
        options: OptionTemplates,
        constant: Mapping[str, Any],
        variables: Variables,
        examples: Examples | None = None,
        default_seed: Any = 0,
    ) -> None:
        self.options, self.variables = options, variables
        self._constant, self._examples, self._default_seed = constant, examples, default_seed
        self.wording = functools.cache(functools.partial(Wording, body, options))

    def compose(self, cells: dict[str, Any], prompt: str | None = None, variant: Cells | None = None) -> Composed:
        """`variant` has the variant's values, which its examples may use too."""
        own, wording = ChainMap(cells, self.variables), self.wording(prompt)  # type: ignore[arg-type]
        text, variables = wording.render(own)
        given = {**self._constant, **(self.options.render(variables) if self.options.values else {})}
        messages = question(text, given)
        if not self._examples:
            return Composed(messages, given, variables)
        seed = given.get("seed", self._default_seed)
        if "among" in given and self._examples.options.shots is not None:
            given.pop("seed", None)  # It only draws the examples, since `among` samples nothing.
        if not (choice := self._examples.choice(wording, own, variant or {}, seed)):
            return Composed(messages, given, variables)
        shown = self._examples.shown(choice, own, messages[0])
        return Composed(messages, given | {"example_messages": shown.messages}, variables, shown, choice)
