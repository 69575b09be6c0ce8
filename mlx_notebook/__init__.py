"""Chat with local language models in Jupyter: `%load_ext mlx_notebook`, or `Session` from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from mlx_notebook import forks  # noqa: F401  It must see a fork that comes before the API's first use.
from mlx_notebook.version import __version__ as __version__

if TYPE_CHECKING:
    from mlx_notebook.api.functions import (
        ChatError,
        Prompt,
        RecordingError,
        Reply,
        Session,
        Sweep,
        complete,
        configure,
        forget,
        record,
        runs,
        serve,
        sessions,
        status,
        unload,
    )

__all__ = [
    "ChatError",
    "Prompt",
    "RecordingError",
    "Reply",
    "Session",
    "Sweep",
    "complete",
    "configure",
    "forget",
    "record",
    "runs",
    "serve",
    "sessions",
    "status",
    "unload",
]


def __getattr__(name: str) -> Any:
    # Every pytest run and every `--help` imports this package, so the API is imported only on first use.
    if name in __all__:
        return getattr(importlib.import_module("mlx_notebook.api.functions"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    from mlx_notebook.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from mlx_notebook.notebook import extension

    extension.unload(shell)
