"""Putting the magics into a shell, and taking them out again."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.console import terminal
from mlx_notebook.notebook import control
from mlx_notebook.notebook.cells.executions import Executions
from mlx_notebook.notebook.cells.notebook import Notebook
from mlx_notebook.notebook.idle_interrupt import on_idle_interrupt
from mlx_notebook.notebook.magics.as_typed import keep_body_as_typed
from mlx_notebook.notebook.magics.chat_magics import ChatMagics
from mlx_notebook.notebook.magics.completion import make_matcher
from mlx_notebook.notebook.page_sync import correct_page
from mlx_notebook.notebook.views.pump import pump

# Like the sessions, what is known of the cells outlasts %reload_ext.
notebook = Notebook(default_runtime)
# A forked worker has its own copy of each session, and what it does to one is no concern of the page.
os.register_at_fork(after_in_child=lambda: notebook.release())
_undo_on_unload: list[Callable[[], object]] = []


def load(shell: Any) -> None:
    kernel = getattr(shell, "kernel", None)
    executions = Executions(shell, notebook, functools.partial(correct_page, shell, notebook))
    shell.register_magics(ChatMagics(shell, default_runtime, executions))
    executions.attach()
    _undo_on_unload.extend([executions.detach, on_idle_interrupt(kernel, executions.stop_streaming)])
    _undo_on_unload.append(control.listen(kernel))
    shell.input_transformers_cleanup.insert(0, keep_body_as_typed)
    shell.Completer.custom_matchers.append(matcher := make_matcher(default_runtime, shell.Completer))
    _undo_on_unload.append(lambda: shell.Completer.custom_matchers.remove(matcher))
    # A warning would land in a cell's output, where nbval compares it. The view shows notices instead.
    kernel_log: logging.Logger | None = getattr(kernel, "log", None)
    default_runtime.notify = kernel_log.warning if kernel_log else terminal.aside


def unload(shell: Any) -> None:
    from mlx_notebook.server.server import close_all

    close_all()  # This goes first, since a client's next request would start the engine again.
    default_runtime.shut_down()
    pump.close()
    magics = shell.magics_manager.registry.pop("ChatMagics")
    for kind in ("line", "cell"):
        shell.magics_manager.magics[kind].pop("chat", None)
    shell.configurables.remove(magics)
    while _undo_on_unload:
        _undo_on_unload.pop()()
    shell.input_transformers_cleanup.remove(keep_body_as_typed)
