"""A prompt as data: all that one variant of a sweep asked with, apart from its rows."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_notebook.chat.log.conversation import Conversation, Entry
from mlx_notebook.chat.options.checks import LOCAL
from mlx_notebook.chat.options.declarations import Group, in_groups
from mlx_notebook.chat.options.resolution import with_settings
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.chat.values.confinement import Included, confined
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import Options
from mlx_notebook.sweeps.inputs.grid import ONLY_THE_PROMPT
from mlx_notebook.sweeps.inputs.values import Cells, as_cell
from mlx_notebook.sweeps.prompts.composer import Composed, Composer
from mlx_notebook.sweeps.prompts.examples import ExampleOptions, Examples
from mlx_notebook.sweeps.prompts.wording import as_variables

_CONSTRAINTS = in_groups(Group.CONSTRAINT)
_OF_THE_MODEL = {"model", "adapter_path"}
# Each row may have its own value of these. The others choose a model or a server, or take code.
MAY_VARY = {*in_groups(Group.GENERATION, Group.CONSTRAINT), "system", "images"} - {"schema"}
# These take the place of the defaults of whichever process runs it.
_NEUTRAL: dict[str, Any] = {
    **{name: value for name, value in vars(Options()).items() if name in in_groups(Group.GENERATION)},
    "system": "",
    "think": None,
    "template_arg": {},
    "revision": None,
    "adapter_path": None,
}


@dataclass(frozen=True, eq=False)
class FrozenPrompt:
    template: str
    fields: list[Any]  # the columns that a row must have
    options: dict[str, Any]  # checked, and with the model
    wording: str | None = None  # what the template has as {{ prompt }}
    is_raw: bool = False
    option_templates: dict[str, Any] = field(default_factory=dict)  # the options that each row has its own value of
    values: dict[str, Any] = field(default_factory=dict)  # the notebook's and the variant's
    included: Included = field(default_factory=dict)
    messages: tuple[Message, ...] = ()  # the conversation that it continues
    examples: ExampleOptions | None = None
    offsets: dict[str, float] = field(default_factory=dict)  # its calibration
    was_remote: bool = False

    @property
    def shown_template(self) -> str:
        if self.wording is None or self.template == ONLY_THE_PROMPT:
            return self.wording or self.template
        return f"{self.template}\n\nwhere prompt is:\n{self.wording}"

    @functools.cached_property
    def conversation(self) -> Conversation:
        place = {"was_remote": True} if self.was_remote else {"base_url": LOCAL}
        base = _NEUTRAL | place | {"model": self.options["model"]}
        return Conversation.of(base, [Entry(self.messages)] * bool(self.messages))

    def with_options(self, given: Mapping[str, Any]) -> "FrozenPrompt":
        self._check_same_model(given)
        templates = {name: each for name, each in self.option_templates.items() if name not in _replaced_by(given)}
        was_remote = self.was_remote and given.get("model", self.options["model"]) == self.options["model"]
        return replace(self, options=_merged(self.options, given), option_templates=templates, was_remote=was_remote)

    def check_fields(self, names: Collection[Any], allows_others: bool) -> None:
        missing = [name for name in self.fields if name not in names]
        unknown = [name for name in names if name not in self.fields and not allows_others]
        problems = [f"{name!r} is missing" for name in missing] + [f"{name!r} is unknown" for name in unknown]
        if problems:
            fields = f"'s fields are {', '.join(map(repr, self.fields))}" if self.fields else " has no fields"
            raise ChatError(f"{' and '.join(problems)}. This prompt{fields}. Give exactly those, by name.")

    def compose(self, row: Cells, given: Mapping[str, Any] | None = None) -> Composed:
        """The request for a row that has its fields. The options in `given` take the place of its own."""
        cells = {name: as_cell(row[name]) for name in self.fields}
        with confined(self.included, cells):
            composed = self._composer.compose(as_variables(cells), self.wording)
        self._check_same_model(given or {})
        options = _merged(composed.given, given or {})
        if self.offsets and "among" in options:
            if new := [text for text in options["among"] if text not in self.offsets]:
                raise ChatError(f"This prompt was calibrated without {new[0]!r}. Sweep with it, and freeze that.")
            options["offsets"] = self.offsets
        return composed._replace(given=options)

    def _check_same_model(self, given: Mapping[str, Any]) -> None:
        if self.offsets and any(given[name] != self.options.get(name) for name in given.keys() & _OF_THE_MODEL):
            raise ChatError(
                f"This prompt was calibrated on {self.options['model']}, and that would not suit another model. "
                "Sweep with the other model, and freeze that."
            )

    @functools.cached_property
    def _composer(self) -> Composer:
        examples = Examples(self.examples, self.values, self.fields) if self.examples else None
        templates = OptionTemplates(self.option_templates, is_raw=self.is_raw)
        return Composer(self.template, templates, self.options, self.values, examples)


def _replaced_by(given: Mapping[str, Any]) -> set[str]:
    return {*given, *(_CONSTRAINTS if given.keys() & _CONSTRAINTS.keys() else ())}


def _merged(options: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    dropped = _replaced_by(given) - given.keys()
    return with_settings({name: value for name, value in options.items() if name not in dropped}, given)
