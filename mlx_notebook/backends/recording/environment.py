"""The variables through which pytest and `mlx-notebook refresh` steer a kernel."""

import fcntl
import json
import os
from contextlib import suppress
from typing import Any

from mlx_notebook.protocol.errors import RecordingError

MODES = ("auto", "replay", "verify")

MODE = "MLX_NOTEBOOK_MODE"  # This mode overrides the notebook's.
DEFAULT_MODE = "MLX_NOTEBOOK_DEFAULT_MODE"  # This mode is for a notebook that names none.
JOURNAL = "MLX_NOTEBOOK_JOURNAL"  # This file gets a JSON line for each recorded reply and each sweep's warning.
REFRESH = "MLX_NOTEBOOK_REFRESH"  # If it is "reuse" or "regenerate", new entries go to the journal alone.
DISK_CACHE = "MLX_NOTEBOOK_DISK_CACHE"  # The engine keeps KV in this folder, or nowhere if it is "0".

# The pytest plugin sets this for its own process. An environment variable would also reach a test's subprocesses.
process_default_mode = "auto"


def disk_cache_when_checking() -> str:
    """Off, unless the user has named a folder: a notebook's outputs must not depend on what an earlier run left."""
    return os.environ.get(DISK_CACHE) or "0"


def is_checking() -> bool:
    """Whether nbval or `refresh` started this kernel."""
    return JOURNAL in os.environ


def write_to_journal(record: dict[str, Any]) -> None:
    """Tell the pytest plugin or `refresh`, if one of them started this kernel. Raises RecordingError if that fails."""
    if not (journal := os.environ.get(JOURNAL)):
        return
    try:
        _append_whole(journal, json.dumps(record).encode() + b"\n")
    except FileNotFoundError:
        pass  # Whoever asked for the journal has gone.
    except OSError as error:
        raise RecordingError(f"Cannot write {journal}: {error.strerror}. Make room on that disk.") from None


def warn_in_journal(text: str) -> None:
    """Have pytest list a warning. It never raises, since a full disk must not end a reply or a sweep."""
    with suppress(RecordingError):
        write_to_journal({"event": "warning", "text": text})


def _append_whole(path: str, line: bytes) -> None:
    """Append a line, or nothing, since part of one would spoil the next."""
    with open(path, "ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        end = file.seek(0, os.SEEK_END)
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(end)
            raise
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A child that was forked meanwhile would otherwise keep the lock.
