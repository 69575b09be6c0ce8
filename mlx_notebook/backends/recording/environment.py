"""The variables through which pytest and `mlx-notebook refresh` steer a kernel."""

import json
import os
from contextlib import suppress
from typing import Any

MODES = ("auto", "replay", "verify")

MODE = "MLX_NOTEBOOK_MODE"  # This mode overrides the notebook's.
DEFAULT_MODE = "MLX_NOTEBOOK_DEFAULT_MODE"  # This mode is for a notebook that names none.
JOURNAL = "MLX_NOTEBOOK_JOURNAL"  # This file gets a JSON line for each recorded reply and each sweep's warning.
REFRESH = "MLX_NOTEBOOK_REFRESH"  # If it is "reuse" or "regenerate", new entries go to the journal alone.
EARLIER_FORMATS = "MLX_NOTEBOOK_EARLIER_FORMATS"  # If set, outputs also carry the text that earlier versions saved.

# The pytest plugin sets this for its own process. An environment variable would also reach a test's subprocesses.
process_default_mode = "auto"


def write_to_journal(record: dict[str, Any]) -> None:
    """Tell the pytest plugin or `refresh`, if one of them started this kernel."""
    if journal := os.environ.get(JOURNAL):
        with suppress(FileNotFoundError), open(journal, "ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")
