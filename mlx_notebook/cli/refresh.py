"""`mlx-notebook refresh`: run a notebook headless, then rewrite its outputs and recordings."""

import json
import os
import tempfile
from collections import Counter
from datetime import date
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from mlx_notebook.backends.recording import environment
from mlx_notebook.filesystem.files import read_text, write_atomically
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.store.recording.file import RecordingFile

# An open notebook and its kernel both hold the old replies. Reloading the file would bring only the first up to date.
IF_OPEN = "If it is open in JupyterLab, Run All there and then save, choosing Overwrite."


def refresh(name: str, regenerate: bool) -> str:
    """Refresh the notebook and return a summary. Nothing is written unless every cell succeeds."""
    path = Path(name)
    try:
        before = read_text(path)
        notebook = nbformat.reads(before, as_version=4)
    except OSError as error:
        raise ChatError(f"Cannot read {name}: {error.strerror}. Check the name.") from None
    except Exception as error:
        raise ChatError(f"{name} is not a notebook: {one_line(error)}") from None
    records = _run(notebook, path, regenerate)
    if read_text(path) != before:
        raise ChatError(f"{name} was edited while it ran, so nothing was written. Run refresh again.")
    try:
        recordings = _rewrite_recordings([record for record in records if record["event"] != "warning"])
        write_atomically(path, nbformat.writes(notebook) + "\n")
    except OSError as error:
        raise ChatError(f"Cannot write {error.filename}: {error.strerror}. Check its permissions.") from None
    events = Counter(record["event"] for record in records)
    counts = f"{events['generated']} generated, {events['replayed']} reused"
    summary = f"Refreshed {name}: {counts}.{recordings}" if recordings else f"Refreshed {name}. It has no recording."
    warnings = [f"Warning: {record['text']}" for record in records if record["event"] == "warning"]
    return "\n".join([*warnings, summary, IF_OPEN])


def _run(notebook: Any, path: Path, regenerate: bool) -> list[dict[str, Any]]:
    """Execute the notebook in place, and return the journal that its kernel's recorders wrote."""
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "journal.jsonl")
        journal.touch()
        steering = {
            environment.MODE: "auto",
            environment.JOURNAL: str(journal),
            environment.REFRESH: "regenerate" if regenerate else "reuse",
            environment.DISK_CACHE: environment.disk_cache_when_checking(),
        }
        client = NotebookClient(
            notebook,
            timeout=None,
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
            resources={"metadata": {"path": str(path.resolve().parent)}},
        )
        manager = client.create_kernel_manager()
        manager.transport, manager.ip = "ipc", str(Path(folder, "kernel"))  # Unlike TCP, this opens no port.
        try:
            client.execute(env={**os.environ, **steering})
        except CellExecutionError as error:
            raise ChatError(
                f"Cell {client.code_cells_executed} of {path} failed, so nothing was written.\n"
                f"{error.ename}: {error.evalue}"
            ) from None
        except Exception as error:
            raise ChatError(f"{path} could not be run, so nothing was written: {one_line(error)}") from None
        return [json.loads(line) for line in journal.read_text().splitlines()]


def _rewrite_recordings(records: list[dict[str, Any]]) -> str:
    summary = ""
    for name, day in {record["file"]: record["date"] for record in records}.items():
        used = [record["entry"] for record in records if record["file"] == name and record["entry"]]
        first_day = date.fromisoformat(day)
        kept, dropped = RecordingFile(Path(name), first_day).keep_only(used, first_day)
        summary += f" {Path(name).name} now holds {plural(kept, 'request')} ({dropped} dropped as unused)."
    return summary
