"""Replaying both versions of a notebook, and putting what differs into one report."""

import json
import tempfile
from pathlib import Path

from mlx_notebook.backends.recording import environment
from mlx_notebook.cli.diff import capture
from mlx_notebook.cli.diff.cells import Cell, match_cells, moved
from mlx_notebook.cli.diff.markdown import cell_changes, code, edits
from mlx_notebook.cli.diff.trees import Repository
from mlx_notebook.cli.running import CellFailed, read_notebook, run_notebook
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.sweeps import sweep_file


def diff(revision: str, name: str) -> str:
    read_notebook(path := Path(name).resolve(), name)
    repository = Repository(path)
    commit, within = repository.commit(revision), path.relative_to(repository.root)
    with tempfile.TemporaryDirectory() as scratch:
        # Each copy has the repository's own name, which a notebook's paths may go through.
        then, now = (Path(scratch, side, repository.root.name) for side in ("then", "now"))
        try:
            then.mkdir(parents=True)
            repository.copy_at(commit, then)
            repository.copy_as_it_is(now)
        except OSError as error:
            raise ChatError(f"Cannot copy {error.filename}: {error.strerror}. diff runs in a copy.") from None
        new = _replayed(now / within, name, f"Run `mlx-notebook refresh {name}`, and then diff again.")
        is_new = not (then / within).exists()
        old = [] if is_new else _replayed(then / within, f"{name} at {revision}", "Compare with another revision.")
    title = f"### {code(within, 200)} against {code(revision)}"
    blocks = ["This notebook is new."] * is_new + _changes(old, new, is_new)
    return "\n\n".join([title, *(blocks or ["No prompt, reply or score has changed."])])


def _replayed(path: Path, name: str, remedy: str) -> list[Cell]:
    _, notebook = read_notebook(path, name)
    with tempfile.TemporaryDirectory() as folder:

        def aside(index: int | None) -> str:
            call = "begin()" if index is None else f"write({str(Path(folder, str(index)))!r})"
            return f"__import__('importlib').import_module({capture.__name__!r}).{call}"

        try:
            run_notebook(notebook, path.parent, {environment.MODE: "replay"}, aside)
        except CellFailed as failure:
            raise ChatError(f"Cell {failure.number} of {name} does not replay. {remedy}\n{failure.cause}") from None
        except Exception as error:
            raise ChatError(f"{name} could not be run: {one_line(error)}") from None
        cells: list[Cell] = []
        for index, cell in enumerate(notebook.cells):
            if cell.cell_type == "code":
                sweeps = list(map(sweep_file.load, sorted(Path(folder).glob(f"{index}-*.sweep"))))
                replies = json.loads(file.read_text()) if (file := Path(folder, f"{index}.replies")).exists() else []
                cells.append(Cell(len(cells) + 1, cell.get("id"), cell.source, sweeps, replies))
    return cells


def _changes(old: list[Cell], new: list[Cell], is_new: bool) -> list[str]:
    matched = match_cells(old, new)
    out_of_order, blocks, edited = moved(matched), [], []
    for cell in new:
        was = matched.get(cell)
        changes = cell_changes(was, cell)
        is_edited = was is not None and was.source != cell.source
        if was and is_edited and not changes and (cell.sweeps or cell.replies):
            changes = [f"Its text changed, and its results did not:\n{edits(was.source, cell.source)}"]
        event = " was added" if not was else f" was moved from {was.number}" if cell in out_of_order else ""
        if changes or (event and cell.source.strip() and not is_new):
            blocks += [f"**Cell {cell.number}{event * (not is_new)}:** {_opening(cell)}", *changes]
        elif is_edited:
            edited.append(str(cell.number))
    gone = [cell for cell in old if cell not in matched.values() and cell.source.strip()]
    blocks += [f"**Cell {cell.number} was removed:** {_opening(cell)}" for cell in gone]
    return blocks + [f"Other cells that were edited: {', '.join(edited)}."] * bool(edited)


def _opening(cell: Cell) -> str:
    """The names that it binds tell sweeps apart, whose lines often begin alike."""
    names = [name for run in cell.sweeps for name in run.outline.source.get("out", [])]
    return " ".join([*map(code, names), code(cell.source, 70)])
