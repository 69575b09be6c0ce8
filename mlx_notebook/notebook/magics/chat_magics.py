"""%%chat and %chat, with their defaults as traits."""

from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from traitlets import Any as AnyTrait
from traitlets import Bool, Enum, observe

from mlx_notebook.chat.options.declarations import OPTIONS, SETTINGS, Option
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.console import flags
from mlx_notebook.notebook.cells.executions import Executions, stopping_on_interrupt
from mlx_notebook.notebook.magics import commands
from mlx_notebook.notebook.magics.chat_cell import ChatCell
from mlx_notebook.notebook.views.reply_output import question_bundle
from mlx_notebook.protocol.errors import ChatError


def _trait(option: Option) -> Any:
    help = f"The default for {option.flag}: {option.help}." if option.is_flag else f"{option.help}."
    help = help[0].upper() + help[1:]
    if option.choices and option.name not in SETTINGS:
        return Enum(option.choices, option.default, help=help).tag(config=True)
    # A typed trait would only log a bad value. An untyped one passes it on to the option's own check.
    kind = Bool if option.placeholder is None else AnyTrait
    return kind(option.default, allow_none=True, help=help).tag(config=True)


_ALIASES = {option.alias: name for name, option in SETTINGS.items() if option.alias}
_TRAITS = {name: _trait(option) for name, option in OPTIONS.items() if option.is_setting}
_TRAITS |= {alias: AnyTrait(help=f"Another name for {name}.").tag(config=True) for alias, name in _ALIASES.items()}


@magics_class
class ChatMagics(Magics):
    # Each setting becomes a trait of this class, which is what `%config ChatMagics` lists and sets.
    vars().update(_TRAITS)

    def __init__(self, shell: Any, runtime: Runtime, executions: Executions) -> None:
        self._runtime = runtime
        self._bad_settings: dict[str, str] = {}
        super().__init__(shell)
        self.executions = executions

    @observe(*SETTINGS, *_ALIASES)
    def _apply_setting(self, change: Any) -> None:
        # %config would only log an error and let the notebook go on with the old value, so %%chat raises it.
        self._bad_settings.pop(change.name, None)
        had_key = "api_key_env" in self._runtime.defaults
        try:
            self._runtime.configure({change.name: change.new})
        except ChatError as error:
            self._bad_settings[change.name] = f"ChatMagics.{error} Set it again with %config."
        if change.name == "base_url" and had_key and "api_key_env" not in self._runtime.defaults:
            self.api_key_env = None  # Otherwise, giving the same name for the new address would not be noticed.

    @no_var_expand
    @needs_local_scope
    @cell_magic("chat")
    def chat_cell(self, line: str, cell: str, local_ns: dict[str, Any] | None = None) -> None:
        execution = self.executions.current(self.live)
        try:
            self._check_settings()
            with stopping_on_interrupt():
                (execution.wrapping.repeat or ChatCell(line, cell, local_ns, execution, self).run)()
        except BaseException:
            execution.wrapping.raised = True
            raise

    chat_cell.__doc__ = f"""Send the cell's body to a local language model.

    %%chat [SESSION] [options]
    What is the capital of {{{{ country }}}}?

SESSION is `default` if omitted, and is made on first use. The body and each value are Jinja over
the notebook's variables; single braces and $ are plain text. Running a cell again replaces its turn.

{flags.reference()}

`%config ChatMagics` lists the defaults, and `%chat?` the commands.
"""

    @no_var_expand
    @needs_local_scope
    @line_magic("chat")
    def chat_line(self, line: str, local_ns: dict[str, Any] | None = None) -> Any:
        execution = self.executions.current(self.live)
        return commands.run(self._runtime, execution, line, self._variables(local_ns), self._explain)

    chat_line.__doc__ = commands.overview()

    def _explain(self, session: str) -> None:
        self._check_settings()
        if not (question := self.executions.error_question):
            raise ChatError("No cell has failed since mlx_notebook was loaded. Run the failing cell, then this one.")
        cell = ChatCell(f"{session} --raw", question, None, self.executions.current(self.live), self)
        # The cell does not hold the question, so its output must show what the model is sent.
        shown = question_bundle(question)
        self.shell.display_pub.publish(shown.data, shown.metadata)
        cell.run()

    def _check_settings(self) -> None:
        for problem in self._bad_settings.values():
            raise ChatError(problem)

    def _variables(self, local_ns: dict[str, Any] | None) -> dict[str, Any]:
        return {**self.shell.user_ns, **(local_ns or {})}
