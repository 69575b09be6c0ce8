"""Importing mlx-lm, mlx-vlm and Hugging Face's libraries without letting them change the user's process."""

import importlib
import logging
import os
import resource
import threading
from unittest.mock import patch

# mlx-lm and mlx-vlm set these as they are imported.
_VARIABLES = ("TRANSFORMERS_NO_ADVISORY_WARNINGS", "TRANSFORMERS_VERBOSITY")
_importing = threading.Lock()


def import_libraries(*modules: str) -> None:
    """Call it before anything else imports these modules."""
    set_limit, this_thread = resource.setrlimit, threading.current_thread()

    def only_raise_limit(kind: int, limits: tuple[int, int]) -> None:
        """mlx-lm would lower the hard limit on open files, which no later call could raise again."""
        if threading.current_thread() is this_thread:
            soft, hard = resource.getrlimit(kind)
            wanted = limits[0] if hard == resource.RLIM_INFINITY else min(limits[0], hard)
            limits = soft if soft == resource.RLIM_INFINITY else max(soft, wanted), hard
        set_limit(kind, limits)

    with _importing, patch.object(resource, "setrlimit", only_raise_limit):
        before = {name: os.environ.get(name) for name in _VARIABLES}
        try:
            for module in modules:
                importlib.import_module(module)
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})
    for library in ("transformers", "huggingface_hub"):
        for handler in logging.getLogger(library).handlers:
            handler.addFilter(_is_for_the_user)


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """A warning from one of our threads would land in some cell's output, where nbval would compare it."""
    return record.levelno >= logging.ERROR or not (record.threadName or "").startswith("mlx_notebook")
