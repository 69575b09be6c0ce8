"""Hearing the kernel's interrupt while no cell is running."""

import threading
from collections.abc import Callable
from typing import Any

# A restart also begins with an interrupt. By this time the kernel has stopped, and a reply says so instead.
RESTART_SECONDS = 0.25


def on_idle_interrupt(kernel: Any, callback: Callable[[], None]) -> Callable[[], None]:
    """Call back at each interrupt that reaches an idle ipykernel. Returns a function that undoes this.

    An idle ipykernel ignores SIGINT. While it runs a cell it keeps that disposition in `saved_sigint_handler`,
    and installs it again afterwards, so replacing the saved one changes only what happens between cells.
    """
    if not hasattr(kernel, "saved_sigint_handler") or threading.current_thread() is not threading.main_thread():
        return lambda: None
    before = kernel.saved_sigint_handler
    # A signal handler can cut into any code, so it leaves the work to the event loop.
    loop = kernel.io_loop.asyncio_loop
    kernel.saved_sigint_handler = lambda *_: loop.call_soon_threadsafe(loop.call_later, RESTART_SECONDS, callback)
    return lambda: setattr(kernel, "saved_sigint_handler", before)
