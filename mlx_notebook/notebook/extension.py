"""Putting the magics into a shell, and taking them out again."""

import logging
import re
from typing import Any

from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.console import terminal
from mlx_notebook.notebook.magics.chat_magics import ChatMagics
from mlx_notebook.notebook.magics.completion import complete_chat
from mlx_notebook.notebook.views.pump import pump


def keep_body_as_typed(lines: list[str]) -> list[str]:
    """Call the magic before IPython strips `>>> ` prompts from the cell, or refuses an empty body."""
    start = next((index for index, line in enumerate(lines) if line.strip()), len(lines))
    first, _, body = "".join(lines[start:]).partition("\n")
    if not (magic := re.fullmatch(r"\s*%%chat(?:\s(.*))?", first, re.DOTALL)):
        return lines
    line, body = magic[1] or "", body or "\n"
    return [f"get_ipython().run_cell_magic('chat', {line!r}, {body!r})\n"]


# So that the terminal does not apply it to decide whether a cell is complete.
keep_body_as_typed.has_side_effects = True  # type: ignore[attr-defined]


def load(shell: Any) -> None:
    magics = ChatMagics(shell, default_runtime)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.executions.before_cell)
    shell.events.register("post_run_cell", magics.executions.after_cell)
    shell.input_transformers_cleanup.insert(0, keep_body_as_typed)
    shell.Completer.custom_matchers.append(complete_chat)
    # A warning would land in a cell's output, where nbval compares it. The view shows notices instead.
    kernel_log: logging.Logger | None = getattr(getattr(shell, "kernel", None), "log", None)
    default_runtime.notify = kernel_log.warning if kernel_log else terminal.aside


def unload(shell: Any) -> None:
    default_runtime.shut_down()
    pump.close()
    magics = shell.magics_manager.registry.pop("ChatMagics")
    for kind in ("line", "cell"):
        shell.magics_manager.magics[kind].pop("chat", None)
    shell.configurables.remove(magics)
    shell.events.unregister("pre_run_cell", magics.executions.before_cell)
    shell.events.unregister("post_run_cell", magics.executions.after_cell)
    shell.input_transformers_cleanup.remove(keep_body_as_typed)
    shell.Completer.custom_matchers.remove(complete_chat)
