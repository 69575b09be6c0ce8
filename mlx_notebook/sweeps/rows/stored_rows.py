"""The rows of a sweep that have ended. They live in its database, and those of a small sweep also stay in memory."""

import functools
import json
import math
import re
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.options.declarations import OF_THE_SERVER
from mlx_notebook.chat.replies.reply import Reply, feed_of, resolved_of, with_parser
from mlx_notebook.chat.values.pictures import is_picture, read_picture
from mlx_notebook.interrupts import StateLock
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.result import Json
from mlx_notebook.store.runs.database import unpack
from mlx_notebook.store.runs.own_database import OwnDatabase
from mlx_notebook.store.runs.run_store import RunStore
from mlx_notebook.store.runs.sharing import Unsharer
from mlx_notebook.sweeps.inputs.grid import PROMPT, Combination, Grid
from mlx_notebook.sweeps.inputs.values import as_text
from mlx_notebook.sweeps.rows.ledger import Entry
from mlx_notebook.sweeps.rows.outline import Outline
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.row_json import inputs_from_json, inputs_to_json, row_from_json, row_to_json
from mlx_notebook.sweeps.rows.value_json import decode, encode

# A small sweep's rows stay in memory, up to this `SweepRow.weight`. A large one's would only slow Python's collector.
IN_MEMORY_WEIGHT = 3_000
SORTED_CHARACTERS = 48
RESULT_SORT_KEYS = ("seed", "reply", "why", "confidence", "examples")
TOKEN_WEIGHT = 0.1
_NUMBER, _DIGITS = re.compile(r"\s*-?\d+(\.\d+)?\s*"), re.compile(r"\d+")
# A row's record cannot hold these settings as they are, since they are code, secret, or tied to a folder.
_OF_THIS_PROCESS = ("tools", "base_url", "api_key_env", "model", "adapter_path")


class _Live(NamedTuple):
    """What a row has that JSON cannot hold. Rows with the same tools, server and schema share one of these."""

    settings: dict[str, Any]
    names: frozenset[str]  # of the conversation's own settings, as opposed to defaults
    parser: Any
    server: tuple[str | None, ...]  # its address and its key's variable, which may be defaults


class StoredRows:
    """Reads the rows of a run that was loaded. Any thread may call it."""

    def __init__(self, outline: Outline, database: OwnDatabase) -> None:
        self._outline, self._database = outline, database
        self._unsharer = Unsharer(functools.partial(database.shared, 0))
        self._in_memory: dict[int, SweepRow] = {}
        self._pinned: dict[int, SweepRow] = {}  # those that the database does not have
        self._replies: WeakValueDictionary[int, Reply] = WeakValueDictionary()

    def pin(self, row: SweepRow) -> None:
        self._pinned[row.index] = row

    def row(self, index: int) -> SweepRow:
        if row := self._in_memory.get(index) or self._pinned.get(index):
            return row
        try:
            row = self._row_from(index, self._record(index))
        except Exception as error:
            raise ChatError(f"Row {index} of this run is damaged ({one_line(error)}). Run the sweep again.") from None
        # Whoever still holds its reply gets the same object again.
        row.reply = self._replies.setdefault(index, row.reply)
        row.feed = feed_of(row.reply)
        return row

    def inputs(self, index: int) -> Combination:
        row = self._pinned.get(index)
        return row.inputs if row else self._inputs_from(index, self._record(index))

    def entries(self) -> Iterator[Entry]:
        """Those of all rows, in order."""
        select = "SELECT entry FROM rows WHERE run = 0 AND position >= ? ORDER BY position LIMIT 10000"
        for start in range(0, self._database.row_count, 10_000):
            yield from (Entry(*json.loads(entry)) for (entry,) in self._query(select, start))

    def sorted_by(self, key: int, descending: bool, results: Sequence[int], count: int) -> list[int]:
        """The first rows that have one of these results, in the order of one of their `sort_keys`."""
        result = f"json_extract(entry, '$[{Entry._fields.index('result')}]')"
        select = f"SELECT position FROM rows WHERE {result} IN ({','.join(map(str, results))})"
        order = f"json_extract(sort_keys, '$[{key}]') {'DESC' if descending else 'ASC'}, position"
        return [position for (position,) in self._query(f"{select} ORDER BY {order} LIMIT ?", count)]

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        return self._database.query(sql, *parameters)

    def _record(self, index: int) -> Json:
        [(record,)] = self._query("SELECT record FROM rows WHERE run = 0 AND position = ?", index)
        return dict(json.loads(unpack(record)))

    def _inputs_from(self, index: int, record: Json) -> Combination:
        inputs = decode(self._unsharer.value(record["inputs"]))
        columns = list(inputs["inputs"])
        for place, image in record.get("pictures", ()):
            inputs["inputs"][columns[place]] = self._unsharer.image(image).to_pillow()
        if len(inputs["index"]) < len(self._outline.levels):  # An unfinished run is indexed by its rows' numbers.
            inputs["index"] = [record["position"]]
        return inputs_from_json(inputs, self._outline, record["slot"])

    def _row_from(self, index: int, record: Json) -> SweepRow:
        inputs = self._inputs_from(index, record)
        return row_from_json(index, inputs, record | {"value": decode(record["value"])}, self._outline, self._unsharer)


class RowsOfThisRun(StoredRows):
    """Also writes them. What it reads back has the user's own objects, as a row that stayed in memory does."""

    def __init__(self, outline: Outline, store: RunStore, grid: Grid) -> None:
        super().__init__(outline, store.own)
        self._store, self._grid = store, grid
        self._weights: deque[tuple[int, float]] = deque()  # of the rows in memory, the oldest first
        self._weight, self._room = 0.0, IN_MEMORY_WEIGHT if grid.size <= IN_MEMORY_WEIGHT else 0
        self._lock = StateLock()
        self._live: list[_Live] = []
        self._live_numbers: dict[Hashable, int] = {}

    def add(self, row: SweepRow, entry: Entry) -> None:
        try:
            record = self._record_of(row)
            self._store.add_row(row.index, entry, self._sort_keys(row), record)
        except Exception:  # It has a value that cannot be written, such as an object that holds itself.
            self.pin(row)
            return
        with self._lock:
            self._in_memory[row.index], self._replies[row.index] = row, row.reply
            self._weights.append((row.index, weight := row.weight + TOKEN_WEIGHT * len(row.feed.tokens)))
            self._weight += weight
            while self._weight > self._room and self._weights:
                oldest, weight = self._weights.popleft()
                self._weight -= weight
                del self._in_memory[oldest]

    def inputs(self, index: int) -> Combination:
        return self._grid.inputs(index)

    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        self._store.flush()
        return super()._query(sql, *parameters)

    def _record_of(self, row: SweepRow) -> Json:
        sharer, cells = self._store.sharer, row.inputs.row
        record, inputs = row_to_json(row, sharer), inputs_to_json(row.inputs)
        for place, (column, cell) in enumerate(cells.items()):
            with suppress(ChatError):  # A picture that cannot be read is kept as text.
                if type(cell) is not str and is_picture(cell):
                    record.setdefault("pictures", []).append([place, sharer.image(read_picture(cell))])
                    inputs["inputs"] = inputs["inputs"] | {column: None}
        del record["prompt"]  # Its last question says the same.
        own = {"inputs": sharer.value(encode(inputs, set())), "value": encode(row.value, set())}
        return record | own | {"slot": row.inputs.slot, "position": row.index, "live": self._live_number(row)}

    def _live_number(self, row: SweepRow) -> int:
        settings, parser = row.conversation.settings({}), resolved_of(row.reply).parser
        server = tuple(map(row.asked_with.get, OF_THE_SERVER))
        own = {name: settings[name] for name in _OF_THIS_PROCESS if name in settings}
        live = _Live(own, frozenset(settings), parser, server)
        tools = [(tool.spec, id(tool.function)) for tool in settings.get("tools", ())]
        key = *(live.settings.get(name) for name in _OF_THIS_PROCESS[1:]), *tools, live.names, id(parser), server
        with self._lock:
            if key not in self._live_numbers:
                self._live_numbers[key] = len(self._live)
                self._live.append(live)
        return self._live_numbers[key]

    def _sort_keys(self, row: SweepRow) -> list[Any]:
        """One for each of its index labels, inputs and `RESULT_SORT_KEYS`, and then for each score."""
        why = str(row.error or row.reason or "")
        inputs = (*row.inputs.frame_index, *row.inputs.labels.values())
        results = row.reply.seed, row.reply.partial_text, why, row.confidence, "".join(row.examples[1::2][:3])
        return list(map(_sort_key, (*inputs, *results, *row.scores.values())))

    def _inputs_from(self, index: int, record: Json) -> Combination:
        inputs = self._grid.inputs(index)
        if self._grid.has_prompts and PROMPT not in inputs.row:
            inputs.row[PROMPT] = decode(self._unsharer.value(record["inputs"]))["inputs"].get(PROMPT)
        return inputs

    def _row_from(self, index: int, record: Json) -> SweepRow:
        row, live = super()._row_from(index, record), self._live[record["live"]]
        settings = row.conversation.settings({})
        own = {name: value for name, value in settings.items() if name in live.names} | live.settings
        row.conversation = Conversation.of(own, row.conversation.entries)
        row.asked_with = {name: value for name, value in settings.items() if name != "unloaded_tools"}
        row.asked_with |= zip(OF_THE_SERVER, live.server, strict=True)
        if live.parser:
            row.reply = with_parser(row.reply, live.parser)
            row.value = None if record["value"] is None else row.reply.value
        return row


def _sort_key(value: Any) -> Any:
    """Numbers sort by value, also as text or within it, as they do on the page."""
    if value is None or (type(value) is str and not value):
        return ""
    if type(value) in (int, float, bool) and abs(value) < 2**63 and math.isfinite(value):
        return value
    text = (value if type(value) is str else as_text(value))[:SORTED_CHARACTERS].casefold()
    if _NUMBER.fullmatch(text):
        return float(text)
    return _DIGITS.sub(lambda digits: f"{min(len(digits[0]), 9)}{digits[0]}", text)
