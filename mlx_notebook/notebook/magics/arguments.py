"""A %%chat line's values, rendered and converted with the notebook's variables."""

from typing import Any

from mlx_notebook.api.from_python import refuse_with_using
from mlx_notebook.api.prompt import frozen_of
from mlx_notebook.chat.options.checks import check_value, identifier
from mlx_notebook.chat.options.declarations import OPTIONS, TURN_OPTIONS, Group, Option, in_groups
from mlx_notebook.chat.templating.expressions import Variables, evaluate
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.chat.templating.render import render
from mlx_notebook.notebook.line_grammar import Parsed, unescape
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.prompts import examples
from mlx_notebook.sweeps.prompts.frozen import FrozenPrompt

SWEEP_OPTIONS = in_groups(Group.SWEEP)
NOT_FOR_ROLES = (
    *in_groups(Group.GENERATION, Group.CONSTRAINT, Group.EXAMPLES, Group.SWEEP),
    "once",
    "fresh",
    "out",
    "require_tool",
    "max_steps",
)
NOT_FOR_PROMPTS = (*examples.KEYWORDS, "prompts", "calibrate", "then", "from", "before", "raw")


class Arguments:
    def __init__(self, parsed: Parsed) -> None:
        self._parsed = parsed
        self.written = parsed.values  # by option, before any rendering
        self.is_sweep = any(name in self for name in SWEEP_OPTIONS)
        if len(parsed.words) > 1:
            raise ChatError(
                f"{parsed.words[1]!r} is unexpected: the line takes one session name. "
                "Quote values that have spaces, and write the message below the line."
            )
        for name in NOT_FOR_ROLES if "role" in self else ():
            if name in self:
                raise ChatError(f"--role generates nothing, so {OPTIONS[name].flag} has no use. Remove one of them.")
        if "before" in self and not (self.is_sweep or "once" in self or "from" in self):
            raise ChatError("--before branches from an earlier turn. Add --once, or --from in a new session.")
        flags = {name: self._as_keyword(option) for name, option in TURN_OPTIONS.items() if name in self}
        self.options = OptionTemplates(flags, are_flags=True, is_raw="raw" in self)
        if "using" in self:
            refuse_with_using([OPTIONS[name].flag for name in NOT_FOR_PROMPTS if name in self])
        if "raw" in self and "examples" in self:
            raise ChatError("--examples renders the body for each example, and --raw forbids that. Remove one.")
        example_options = {name: self._as_keyword(OPTIONS[name]) for name in examples.KEYWORDS if name in self}
        self.examples = examples.ExampleOptions.of(example_options, are_flags=True)

    def __contains__(self, key: str) -> bool:
        return key in self.written

    def session(self, variables: Variables) -> str:
        words = self._parsed.words
        return session_name(render(words[0], variables)) if words else "default"

    def texts(self, name: str, variables: Variables) -> list[str]:
        """Each value of an option that is about the cell, and not its turn, rendered."""
        advice = f"Fix the value of {OPTIONS[name].flag}"
        return [render(source, variables, advice) for source in self.written.get(name, [])]

    def value(self, name: str, variables: Variables) -> Any:
        """The checked value of an option that takes one, or None if it was not given."""
        texts = self.texts(name, variables)
        return check_value(OPTIONS[name].flag, texts[0], OPTIONS[name].check) if texts else None

    def prompt(self, body: str, variables: Variables) -> FrozenPrompt | None:
        """What --using names."""
        if "using" not in self:
            return None
        refuse_with_using(["the text below the %%chat line"] * bool(body.strip()))
        return frozen_of(evaluate(self.texts("using", variables)[0], variables, "--using"))

    def _as_keyword(self, option: Option) -> Any:
        values = [unescape(value) if option.escapes else value for value in self.written[option.name]]
        return True if not values else values if option.repeats or option.item else values[0]


def session_name(text: str) -> str:
    return str(check_value("A session's name", text, identifier))
