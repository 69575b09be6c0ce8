"""%%chat and %chat, with their defaults as traits."""

from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from traitlets import Any as AnyTrait
from traitlets import Bool, Enum, observe

from mlx_notebook.chat.runtime import SETTING_CHECKS, runtime
from mlx_notebook.console import flags
from mlx_notebook.notebook.cells.executions import Executions
from mlx_notebook.notebook.magics import commands
from mlx_notebook.notebook.magics.chat_cell import FORMATS, ChatCell
from mlx_notebook.protocol.errors import ChatError


def _setting(kind: Any, help: str, default: Any = None) -> Any:
    return kind(default, allow_none=True, help=help).tag(config=True)


def _flag_default(flag: str, default: Any = None) -> Any:
    # Untyped, so that a bad value reaches our own check and is not just logged.
    return _setting(AnyTrait, f"The default for {flag}: {flags.BY_NAME[flag].help}.", default)


@magics_class
class ChatMagics(Magics):
    model = _flag_default("--model")
    revision = _flag_default("--revision")
    adapter_path = _flag_default("--adapter-path")
    system = _flag_default("--system")
    temp = _flag_default("--temp", 0.0)
    temperature = _setting(AnyTrait, "Another name for temp.")
    top_p = _flag_default("--top-p")
    top_k = _flag_default("--top-k")
    min_p = _flag_default("--min-p")
    repetition_penalty = _flag_default("--repetition-penalty")
    max_tokens = _flag_default("--max-tokens")
    stop = _flag_default("--stop")
    seed = _flag_default("--seed", 0)
    think = _setting(Bool, "True for --think, False for --no-think, None for the template's own default.")
    template_arg = _setting(AnyTrait, "A dict of variables for the chat template.")
    cache_bytes = _setting(AnyTrait, "The budget for all KV caches. None is a quarter of the device's memory.")
    max_batch = _setting(AnyTrait, "How many requests run at once. None is 32.")
    drafts = _setting(Bool, "False stops guessing tokens from the prompt and from a cell's last reply.")
    trust_remote_code = _setting(Bool, "True lets a model's repository run its own code.")
    verify_tolerance = _setting(AnyTrait, "The largest margin that verify mode accepts. None is 1.")
    live = _setting(Bool, "True streams and False blocks, whatever the front end seems to be.")
    format = Enum(FORMATS, "markdown", help="The default for --format.").tag(config=True)
    wait = Bool(False, help="True makes every cell block, as --wait does.").tag(config=True)

    def __init__(self, shell: Any) -> None:
        self._bad_settings: dict[str, str] = {}
        super().__init__(shell)
        self.executions = Executions(shell)

    @observe(*SETTING_CHECKS, "temperature")
    def _apply_setting(self, change: Any) -> None:
        # %config only logs an error, and the notebook would go on with the old value. So %%chat raises it.
        self._bad_settings.pop(change.name, None)
        try:
            runtime.configure({change.name: change.new})
        except ChatError as error:
            self._bad_settings[change.name] = f"ChatMagics.{error} Set it again with %config."

    @no_var_expand
    @needs_local_scope
    @cell_magic("chat")
    def chat_cell(self, line: str, cell: str, local_ns: dict[str, Any] | None = None) -> None:
        for problem in self._bad_settings.values():
            raise ChatError(problem)
        ChatCell(line, cell, self._variables(local_ns), self.executions.current(self.live), self).run()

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
    def chat_line(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        commands.run(line, self._variables(local_ns), self.shell)

    chat_line.__doc__ = f"""Manage sessions and models: %chat COMMAND

{commands.reference()}

S is a session's name, `default` if omitted. `%%chat?` explains how to chat.
"""

    def _variables(self, local_ns: dict[str, Any] | None) -> dict[str, Any]:
        return {**self.shell.user_ns, **(local_ns or {})}
