"""Turning the tuned CPU path on, where it applies."""

import functools
import os
import sys
from contextlib import AbstractContextManager, nullcontext

import mlx.core as mx

from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.runners.cpu import kernels
from mlx_notebook.engine.runners.cpu.operations import Operations

TUNING_SWITCH = "MLX_NOTEBOOK_TUNE_CPU"


class Tuning:
    """Making one changes the mlx that the process has loaded, so use `tuning()`, which does it once."""

    def __init__(self) -> None:
        self.operations: Operations | None = None
        self.notice = ""  # why the path is off although it applies, for the user
        if device().is_cpu and sys.platform == "linux" and os.environ.get(TUNING_SWITCH) != "0":
            try:
                self.operations = Operations(kernels.load())
            except OSError as error:
                self.notice = f"Replies will be slow, as the tuned CPU path is off: {error}, then restart."
            else:
                # On a CPU, mx.compile runs g++ for seconds and gains nothing.
                mx.disable_compile()

    @property
    def is_on(self) -> bool:
        return self.operations is not None

    @property
    def device_name(self) -> str:
        """The device as `%chat status` shows it."""
        return f"{device().name} (tuned)" if self.is_on else device().name

    def fast_operations(self) -> AbstractContextManager[None]:
        """Within it, networks that this thread calls use the native attention and sigmoid, if the path is on."""
        return self.operations.active() if self.operations else nullcontext()


@functools.cache
def tuning() -> Tuning:
    return Tuning()
