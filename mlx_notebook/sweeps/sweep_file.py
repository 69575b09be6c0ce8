"""Finished sweeps on disk: versioned JSON, with a line for each row."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlx_notebook.chat.files.saving import save_text
from mlx_notebook.chat.options.declarations import OF_THE_SERVER
from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.filesystem.files import read_text
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.store import migrations
from mlx_notebook.sweeps.inputs.grid import IndexLevel
from mlx_notebook.sweeps.rows.row_json import RowReader, RowWriter, dumps, typed
from mlx_notebook.sweeps.rows.sweep_rows import Outline, SweepRows
from mlx_notebook.sweeps.rows.value_json import decode, encode

FORMAT = migrations.format_name("sweep")
_SMALL_FILE_BYTES = 16_000_000


def save(run: SweepRows, path: str | os.PathLike[str]) -> None:
    """Write a sweep once it is done. It replaces only a file that is empty or that `load` accepts."""
    run.wait()
    text = _as_text(run)
    try:
        _run_from(json.loads(text), "It")
    except ChatError as error:
        raise ChatError(
            f"The sweep cannot be saved, because it would not load again ({one_line(error.__context__ or error)}). "
            "Name its columns with text, or keep its to_pandas()."
        ) from None
    save_text(path, text, "saved sweep", _load_if_sweep)


def load(path: str | os.PathLike[str]) -> SweepRows:
    """Read a saved sweep. Raises ChatError, with the place, if the file is anything else or is damaged."""
    try:
        document = json.loads(read_text(Path(path).expanduser()))
    except OSError as error:
        raise ChatError(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    except json.JSONDecodeError as error:
        raise ChatError(f"{path}, line {error.lineno}: not valid JSON. Give a file that Sweep.save wrote.") from None
    except (RecursionError, ValueError):
        document = None
    if not (isinstance(document, dict) and document.get("format") == FORMAT):
        raise ChatError(f"{path} is not a saved sweep. Give a file that Sweep.save wrote.")
    return _run_from(document, path)


def _run_from(document: dict[str, Any], path: object) -> SweepRows:
    try:
        migrations.check_version("sweep", document.get("version"))
    except ChatError as error:
        raise ChatError(f"{path}: {error}") from None
    with _blamed(path):
        about = decode(document["sweep"])
        outline = _outline_from(about)
        reader = RowReader(outline, about["variant_columns"], about["has_own_index"], document["shared"])
        if not (records := typed(document, "rows", list)) or len(records) != about["rows"]:
            raise ValueError(f"it has {len(records)} of its {about['rows']} rows")
    rows = []
    for index, record in enumerate(records):
        with _blamed(f"{path}, row {index},"):
            rows.append(reader.read(index, migrations.sweep_row(document["version"], decode(record))))
    return SweepRows.already_graded(rows, outline)


def _load_if_sweep(file: Path) -> SweepRows:
    """As `load`, but it does not read gigabytes of some other file to learn that they are no sweep."""
    with file.open("rb") as opened:
        # Without its zero bytes, UTF-16 spells the format's name as UTF-8 does.
        is_named = FORMAT.encode() in opened.read(200).replace(b"\0", b"")
    if not is_named and file.stat().st_size > _SMALL_FILE_BYTES:
        raise ChatError(f"{file} is not a saved sweep.")
    return load(file)


def _as_text(run: SweepRows) -> str:
    writer = RowWriter()
    rows = ",\n".join(dumps(writer.write(row)) for row in run.rows)
    about = {
        "rows": len(run.rows),
        "source": {name: texts for name, texts in run.outline.source.items() if name not in OF_THE_SERVER},
        "columns": run.columns,
        "variant_columns": list(run.rows[0].inputs.variant),
        "used_columns": [column for column in run.columns if column in run.used_columns],
        "index": [_level_json(level) for level in run.levels],
        "has_own_index": bool(run.index_names),
        "samples": run.samples,
        "has_check": run.has_check,
        "has_previous": run.has_previous,
        "score_names": run.score_names,
    }
    about = encode(about, writer.lost_types)
    lost = [f"Values of type {name} were saved as text." for name in sorted(writer.lost_types)]
    about["warnings"] = run.warnings + lost
    shared = ",\n".join(writer.shared)
    header = dumps(migrations.header("sweep")).removesuffix("}")
    return f'{header},\n"sweep": {dumps(about)},\n"rows": [\n{rows}\n],\n"shared": [\n{shared}\n]}}\n'


def _level_json(level: IndexLevel) -> dict[str, Any]:
    record = {"name": level.name, "dtype": _dtype_name(level.dtype)}
    if hasattr(level.dtype, "categories"):
        record |= {"categories": level.dtype.categories.tolist(), "ordered": level.dtype.ordered}
    return record


def _level_from(record: dict[str, Any]) -> IndexLevel:
    if "categories" not in record:
        return IndexLevel(record["name"], _dtype_name(record["dtype"]))
    pandas = import_pandas("A saved sweep with a categorical index")
    return IndexLevel(record["name"], pandas.CategoricalDtype(record["categories"], record["ordered"]))


def _dtype_name(dtype: Any) -> str | None:
    """The name of a dtype that pandas could not tell from the labels alone. It infers the others."""
    return str(dtype) if re.fullmatch(r"(u?int|float)\d+|object|category|string|boolean", str(dtype), re.I) else None


def _outline_from(about: dict[str, Any]) -> Outline:
    return Outline(
        columns=typed(about, "columns", list),
        samples=typed(about, "samples", int),
        levels=tuple(map(_level_from, about["index"])),
        used_columns=set(typed(about, "used_columns", list)),
        has_check=typed(about, "has_check", bool),
        has_previous=typed(about, "has_previous", bool),
        score_names=typed(about, "score_names", list),
        warnings=typed(about, "warnings", list),
        source=typed(about, "source", dict),
    )


@contextmanager
def _blamed(place: object) -> Iterator[None]:
    """Report any failure to read as damage at that place."""
    try:
        yield
    except ChatError as error:
        raise ChatError(f"{place} cannot be read. {error}") from None
    except Exception as error:
        problem = f"{error} is missing or unknown" if isinstance(error, KeyError) else one_line(error)
        raise ChatError(f"{place} is damaged ({problem}). Restore the file.") from None
