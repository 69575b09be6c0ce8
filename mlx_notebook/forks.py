"""Noticing that this process was forked from one whose own code had run MLX, where a request could hang."""

import os
import sys

# Importing mlx-lm allocates only a random key. A peak above this many bytes means that something was computed.
IMPORT_BYTES = 16
_inherited_mlx = False


def parent_ran_mlx() -> bool:
    """Ask before this process starts an engine, since the engine's own work would count too."""
    return _inherited_mlx and sys.modules["mlx.core"].get_peak_memory() > IMPORT_BYTES


def _after_fork() -> None:
    global _inherited_mlx
    _inherited_mlx = sys.modules.get("mlx.core") is not None


os.register_at_fork(after_in_child=_after_fork)
