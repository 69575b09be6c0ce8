"""`mlx-notebook refresh`: run a notebook headless, then rewrite its outputs and recordings."""

import re
from collections import Counter
from datetime import date
from pathlib import Path
from typing import Any

import nbformat

from mlx_notebook.backends.recording import environment
from mlx_notebook.cli.running import CellFailed, read_notebook, run_notebook
from mlx_notebook.filesystem.files import read_text, write_atomically
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.store.recording.file import RecordingFile

# An open notebook and its kernel both hold the old replies. Reloading the file would bring only the first up to date.
IF_OPEN = "If it is open in JupyterLab, Run All there and then save, choosing Overwrite."
_RATE = re.compile(r"^(.+): (\S+%) passed \(([\d,]+ of [\d,]+)", re.MULTILINE)  # as views/pass_rates.py writes it


def refresh(name: str, regenerate: bool) -> str:
    """Refresh the notebook and return a summary. Nothing is written unless every cell succeeds."""
    path = Path(name)
    before, notebook = read_notebook(path, name)
    old_rates = list(map(_rates_in, notebook.cells))
    steering = {environment.MODE: "auto", environment.REFRESH: "regenerate" if regenerate else "reuse"}
    try:
        records = run_notebook(notebook, path.resolve().parent, steering)
    except CellFailed as failure:
        raise ChatError(f"Cell {failure.number} of {path} failed, so nothing was written.\n{failure.cause}") from None
    except Exception as error:
        raise ChatError(f"{path} could not be run, so nothing was written: {one_line(error)}") from None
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
    return "\n".join([*warnings, summary, IF_OPEN, *_how_rates_moved(notebook, old_rates)])


def _rates_in(cell: Any) -> dict[tuple[int, str], str]:
    """The pass rates in its outputs, by the sweep's place among them and the variant's name."""
    texts = (output.get("data", {}).get("text/plain", "") for output in cell.get("outputs", []))
    sweeps = (text.partition("\nrow | ")[0] for text in texts if " · sweep of " in text.partition("\n")[0])
    return {
        (at, name): f"{rate} ({count})" for at, text in enumerate(sweeps) for name, rate, count in _RATE.findall(text)
    }


def _how_rates_moved(notebook: Any, old_rates: list[dict[tuple[int, str], str]]) -> list[str]:
    lines = []
    cells = [(cell, old) for cell, old in zip(notebook.cells, old_rates, strict=True) if cell.cell_type == "code"]
    for number, (cell, old) in enumerate(cells, 1):
        for key, now in _rates_in(cell).items():
            moved = (
                f"{now}, as before" if old.get(key) == now else f"{old[key]} → {now}" if key in old else f"{now}, new"
            )
            lines.append(f"Cell {number}, {key[1]}: {moved}")
    return lines


def _rewrite_recordings(records: list[dict[str, Any]]) -> str:
    summary = ""
    for name, day in {record["file"]: record["date"] for record in records}.items():
        used = [record["entry"] for record in records if record["file"] == name and record["entry"]]
        first_day = date.fromisoformat(day)
        kept, dropped = RecordingFile(Path(name), first_day).keep_only(used, first_day)
        summary += f" {Path(name).name} now holds {plural(kept, 'request')} ({dropped} dropped as unused)."
    return summary
