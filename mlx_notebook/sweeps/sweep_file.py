"""Finished sweeps on disk: versioned JSON, with a line for each row."""

import json
import os
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import Any

from mlx_notebook.chat.files.foreign_messages import read_foreign
from mlx_notebook.chat.files.saving import save_text
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.messages import Message, to_openai
from mlx_notebook.protocol.result import Json
from mlx_notebook.store import migrations
from mlx_notebook.sweeps.inputs.grid import VariantKey
from mlx_notebook.sweeps.rows.documents import blamed, read_document
from mlx_notebook.sweeps.rows.outline import Outline
from mlx_notebook.sweeps.rows.row_json import inputs_from_json, inputs_to_json, row_from_json, row_to_json
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows
from mlx_notebook.sweeps.rows.value_json import decode, encode, typed

FORMAT = migrations.format_name("sweep")
_SMALL_FILE_BYTES = 16_000_000


class _Sharing:
    """What rows have in common goes in `shared`, and they refer to it by number. They must be written in order."""

    def __init__(self) -> None:
        self.shared: dict[str, int] = {}  # by JSON text
        self.lost_types: set[str] = set()  # of the cells that could be kept only as text
        self._last_prompt: list[int] = []

    def value(self, value: Any) -> int:
        return self.shared.setdefault(_dumps(encode(value, self.lost_types)), len(self.shared))

    def message(self, message: Message) -> int:
        return self.value(to_openai(message))

    def ids(self, ids: Sequence[int]) -> Json:
        same = len(commonprefix([listed := list(ids), self._last_prompt]))
        self._last_prompt = listed
        return {"as_row_above": same, "then": listed[same:]}


class _Unsharing:
    def __init__(self, shared: list[Any]) -> None:
        self._shared = dict(enumerate(decode(shared)))
        self._messages: dict[int, Message] = {}
        self._last_prompt = array("I")

    def value(self, stored: int) -> Any:
        return self._shared[stored]

    def message(self, stored: int) -> Message:
        """Each is read once, since an image that many rows share is slow to decode."""
        if stored not in self._messages:
            self._messages[stored] = read_foreign(self._shared[stored], notify=lambda _: None)
        return self._messages[stored]

    def ids(self, stored: Json) -> Sequence[int]:
        self._last_prompt = self._last_prompt[: stored["as_row_above"]] + array("I", stored["then"])
        return self._last_prompt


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
    return _run_from(read_document(path, "sweep"), path)


def _run_from(document: dict[str, Any], path: object) -> SweepRows:
    with blamed(path):
        about = decode(document["sweep"])
        outline, sharing = Outline.from_json(about), _Unsharing(document["shared"])
        if not (records := typed(document, "rows", list)) or len(records) != about["rows"]:
            raise ValueError(f"it has {len(records)} of its {about['rows']} rows")
    rows, slots, input_keys = [], Counter[VariantKey](), set()
    for index, record in enumerate(records):
        with blamed(f"{path}, row {index},"):
            record = migrations.sweep_row(document["version"], decode(record))
            inputs = inputs_from_json(record, outline, slots[tuple(record["variant_key"])])
            rows.append(row_from_json(index, inputs, record, outline, sharing))
            slots[inputs.variant_key] += 1
            input_keys.add(str(record["input_key"]))
    variants = {row.inputs.variant_key: row.inputs.variant for row in rows}
    has_one_input = about.get("has_one_input", len(input_keys) == 1)
    outline = replace(outline, variants=variants, slots=max(slots.values()), has_one_input=has_one_input)
    return SweepRows.of_rows(rows, outline)


def _load_if_sweep(file: Path) -> SweepRows:
    """As `load`, but it does not read gigabytes of some other file to learn that they are no sweep."""
    with file.open("rb") as opened:
        # Without its zero bytes, UTF-16 spells the format's name as UTF-8 does.
        is_named = FORMAT.encode() in opened.read(200).replace(b"\0", b"")
    if not is_named and file.stat().st_size > _SMALL_FILE_BYTES:
        raise ChatError(f"{file} is not a saved sweep.")
    return load(file)


def _as_text(run: SweepRows) -> str:
    sharing = _Sharing()
    records = (inputs_to_json(row.inputs) | row_to_json(row, sharing) for row in run.rows)
    rows = ",\n".join(_dumps(encode(record, sharing.lost_types)) for record in records)
    about = encode(run.described(), sharing.lost_types)
    about["warnings"] += [f"Values of type {name} were saved as text." for name in sorted(sharing.lost_types)]
    shared = ",\n".join(sharing.shared)
    header = _dumps(migrations.header("sweep")).removesuffix("}")
    return f'{header},\n"sweep": {_dumps(about)},\n"rows": [\n{rows}\n],\n"shared": [\n{shared}\n]}}\n'


def _dumps(value: Any) -> str:
    """JSON on one line. Half of a surrogate pair, which UTF-8 cannot hold, is written as its escape."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
