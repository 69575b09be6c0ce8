"""What a recording holds, and its text: a header line, then blocks and entries, one to a line."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from mlx_notebook.protocol.errors import RecordingError
from mlx_notebook.protocol.key import key_of
from mlx_notebook.protocol.result import Json
from mlx_notebook.store import migrations
from mlx_notebook.store.recording import entry
from mlx_notebook.store.recording.blocks import Decoder, Encoder, MissingBlock, name_of
from mlx_notebook.store.recording.entry import to_line

FORMAT = migrations.format_name("recording")
REFRESH = "`mlx-notebook refresh NOTEBOOK`"
REGENERATE = "`mlx-notebook refresh NOTEBOOK --regenerate`"
CONFLICT_MARKERS = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
REPAIR = f"Restore the file, or delete that line and run {REFRESH}."
DAMAGED = f"the entry is cut short or damaged. {REPAIR}"


@dataclass(frozen=True, slots=True)
class Stored:
    """An entry as its file has it. The line is kept as written, since compressors differ between machines."""

    key: str
    line: str
    block_names: tuple[str, ...] | None  # This is None for a line of format 1, which holds the whole entry.


@dataclass
class Contents:
    """One thread may add to it while others read."""

    day: date
    entries: dict[str, Stored] = field(default_factory=dict)
    blocks: dict[str, Json] = field(default_factory=dict)
    # A clean merge can leave entries without their blocks: one branch dropped a prompt that the other went on using.
    # Those lines are kept, by number, and answer nothing.
    orphans: dict[int, str] = field(default_factory=dict)
    servers: set[str] = field(default_factory=set)  # the hashes of those that answered, as of when the file was read

    def get(self, key: str) -> Json | None:
        if (stored := self.entries.get(key)) is None:
            return None
        line = json.loads(stored.line)
        return line if stored.block_names is None else Decoder(line, self.blocks).entry()

    def requests(self) -> Iterator[Json]:
        for stored in list(self.entries.values()):
            line = json.loads(stored.line)
            yield line["request"] if stored.block_names is None else Decoder(line, self.blocks).request()

    def encode(self, new: Json) -> tuple[Stored, dict[str, Json]]:
        """An entry's line, and those of its blocks that are not here yet. Nothing is added."""
        if not entry.is_whole(new):
            raise RecordingError("The reply has no tokens or is malformed, so it cannot be recorded. Run it again.")
        encoder = Encoder(new)
        blocks = {name: block for name, block in encoder.blocks.items() if name not in self.blocks}
        decoder = Decoder(json.loads(encoder.line), encoder.blocks)
        # Reading it back puts its blocks in the order that a later reader of the file finds.
        return Stored(key_of(decoder.entry()["request"]), encoder.line, tuple(decoder.used)), blocks

    def add(self, stored: Stored, blocks: dict[str, Json]) -> None:
        self.blocks.update(blocks)
        self.entries[stored.key] = stored

    def text(self) -> str:
        """The whole file, in the current format.

        Entries are in the order of their keys, so the additions of two branches seldom touch. A block comes just
        before the first entry that uses it, so a new entry is one hunk of a diff. Unused blocks are left out.
        """
        lines = [to_line({**migrations.header("recording"), "date": self.day.isoformat()})]
        blocks = dict(self.blocks)
        written: set[str] = set()
        for _, stored in sorted(self.entries.items()):
            if stored.block_names is None:
                stored, new_blocks = self.encode(json.loads(stored.line))
                blocks |= new_blocks
            names = [name for name in stored.block_names or () if name not in written]
            written.update(names)
            lines += [*(to_line(blocks[name]) for name in names), stored.line]
        if self.orphans:
            lines += [to_line(block) for name, block in blocks.items() if name not in written]
            lines += self.orphans.values()
        return "\n".join([*lines, ""])


def parse(text: str, file_name: str, earlier: Contents) -> Contents:
    """Read a recording. Raises RecordingError, with the line's number, if it is damaged.

    `earlier` is what the file held before. It gives an empty file its date, and its entries are not checked again.
    """
    known = {stored.line: stored for stored in list(earlier.entries.values())}
    contents, has_header = Contents(earlier.day), False
    entry_lines: list[tuple[int, str, Any]] = []
    try:
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            if not line:
                continue
            value = {} if line in known else _load(line)
            if value.get("format") == FORMAT:
                contents.day, has_header = _header_date(value, contents.day if has_header else None), True
            elif not has_header:
                raise RecordingError("this is not a recording's header. Restore the file, or choose another name.")
            elif "block" in value:
                if value["block"] != name_of(value):
                    raise RecordingError(f"the block has been edited. {REPAIR}")
                contents.blocks[value["block"]] = value
                match value:
                    case {"setup": {"server": str(server)}}:
                        contents.servers.add(server)
            else:
                entry_lines.append((number, line, value))
        # A merge can put a block below an entry that uses it, so entries are read last.
        for number, line, value in entry_lines:
            stored = known.get(line) or _check(line, value, contents.blocks)
            if stored is None or not all(map(contents.blocks.__contains__, stored.block_names or ())):
                contents.orphans[number] = line
            # Of two lines for one request, format 1 uses the first. Format 2 appends, so it uses the last.
            elif stored.block_names is not None or stored.key not in contents.entries:
                contents.entries[stored.key] = stored
    except RecordingError as error:
        raise RecordingError(f"{file_name}, line {number}: {error}") from None
    return contents


def _load(line: str) -> Json:
    """The line's JSON object, or an empty one if it is anything else."""
    if line.startswith(CONFLICT_MARKERS):
        raise RecordingError("an unresolved merge conflict. Delete the marker lines and keep both sides' entries.")
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line), dict):
            return value
    return {}


def _header_date(header: Json, date_above: date | None) -> date:
    migrations.check_version("recording", header.get("version"), RecordingError)
    with suppress(KeyError, TypeError, ValueError):
        if (stated := date.fromisoformat(header["date"])) == (date_above or stated):
            return stated
    raise RecordingError(f"a recording needs exactly one valid date. Restore the file, or run {REGENERATE}.")


def _check(line: str, value: Json, blocks: dict[str, Json]) -> Stored | None:
    """Check an entry's line of either format. Returns None if one of its blocks is missing."""
    decoder = None if migrations.is_whole_entry(value) else Decoder(value, blocks)
    try:
        whole = decoder.entry() if decoder else value
    except MissingBlock:
        return None
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error):
        raise RecordingError(DAMAGED) from None
    if not entry.is_whole(whole):
        raise RecordingError(DAMAGED)
    return Stored(key_of(whole["request"]), line, tuple(decoder.used) if decoder else None)
