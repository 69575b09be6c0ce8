"""Format 2: an entry as one line of its own, and the blocks that it shares with other entries.

A block is a line that is named by the hash of its content, so kernels and branches agree on names without meeting.
It holds a `setup`, a `message`, some `text` or some `ids`. It may come `after` another block, and its name then
stands for the whole chain up to it. An entry's lines depend on that entry alone, so adding one changes no other.
"""

import base64
import hashlib
import json
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlx_notebook.protocol.result import Json
from mlx_notebook.store.recording.entry import to_line
from mlx_notebook.store.recording.packing import pack, unpack

BLOCK_CHARACTERS = 256
BLOCK_IDS = 32
# This is content-defined chunking: a new chain starts where a hash of the content says, about this far apart.
# Otherwise a document that follows a row's own words would be stored again for every row.
# They are prime because the low bits of a CRC are alike on texts that repeat a pattern.
CHAIN_CHARACTERS = 509
CHAIN_IDS = 509
PHRASE_CHARACTERS = 61  # A line that is longer than a block is split into phrases of about this length.
WINDOW_CHARACTERS = 32  # This many characters before a word's end decide whether a phrase ends there.
WINDOW_IDS = 16  # This many ids before a place decide whether a chain ends there.
OWN_IDS = 16  # At least this many ids stay in the entry, because rows usually differ near the end of the prompt.
EMPTY: Json = {"thinking": "", "spacing": []}  # These values are left out of the line.
_WORD = re.compile(r"\w{1,32}\W*")  # Its length is bounded for the scripts that put no spaces between words.


class MissingBlock(Exception):
    """An entry names a block that its file lacks."""


def name_of(block: Json) -> str:
    content = json.dumps({key: value for key, value in block.items() if key != "block"}, sort_keys=True)
    return base64.urlsafe_b64encode(hashlib.sha256(content.encode()).digest()).decode()[:11]


def _lines_and_phrases(text: str) -> Iterator[str]:
    """The text in parts that end where its content decides, so that shared text splits alike wherever it stands."""
    for line in text.splitlines(keepends=True):
        start = 0
        if len(line) > BLOCK_CHARACTERS:
            for word in _WORD.finditer(line):
                window = line[max(word.end() - WINDOW_CHARACTERS, 0) : word.end()]
                if zlib.crc32(ascii(window).encode()) % PHRASE_CHARACTERS < len(word[0]):
                    yield line[start : word.end()]
                    start = word.end()
        if start < len(line):
            yield line[start:]


class Encoder:
    """Writes one entry as `line`, and the blocks that it needs as `blocks`, by name and in the order of use."""

    def __init__(self, entry: Json) -> None:
        self.blocks: dict[str, Json] = {}
        rest = {key: value for key, value in entry.items() if key not in EMPTY or value != EMPTY[key]}
        request = dict(rest.pop("request"))
        messages = request.pop("messages")
        line: Json = {"setup": self._add("setup", {**request, "weights": rest.pop("weights")})}
        *earlier, last = ({**message, "content": self._text(message["content"])} for message in messages)
        line["messages"] = [*self._chain("message", earlier), last]
        chains, tail = self._ids(rest.pop("prompt_ids"))
        packed = pack(tail, rest.pop("tokens"))
        self.line = to_line({**line, **rest, "prompt_ids": chains, "packed": packed})

    def _text(self, text: str) -> str | list[str]:
        """The text itself if it is short, and otherwise the names of its chains followed by the rest of it."""
        names: list[str] = []
        pieces, rest = [], ""
        for part in _lines_and_phrases(text):
            rest += part
            ends_chain = zlib.crc32(ascii(part).encode()) % CHAIN_CHARACTERS < len(part)
            if len(rest) >= BLOCK_CHARACTERS or (ends_chain and len(text) >= BLOCK_CHARACTERS):
                pieces.append(rest)
                rest = ""
                if ends_chain:
                    names += self._chain("text", pieces)
                    pieces = []
        names += self._chain("text", pieces)
        return [*names, rest] if names else text

    def _ids(self, ids: list[int]) -> tuple[list[str], list[int]]:
        """The names of a prompt's chains, and the ids that follow them."""
        names: list[str] = []
        pieces, start = [], 0
        data = struct.pack(f"<{len(ids)}I", *ids)
        for end in range(WINDOW_IDS, len(ids) - OWN_IDS):
            ends_chain = zlib.crc32(data[4 * (end - WINDOW_IDS) : 4 * end]) % CHAIN_IDS == 0
            if ends_chain or end - start == BLOCK_IDS:
                pieces.append(ids[start:end])
                start = end
                if ends_chain:
                    names += self._chain("ids", pieces)
                    pieces = []
        return names + self._chain("ids", pieces), ids[start:]

    def _chain(self, kind: str, values: Sequence[Any]) -> list[str]:
        """Store the values as blocks, each after the one before. Returns the last one's name, if there is one."""
        name = None
        for value in values:
            name = self._add(kind, value, name)
        return [name] if name else []

    def _add(self, kind: str, value: Any, after: str | None = None) -> str:
        block = {"after": after, kind: value} if after else {kind: value}
        name = name_of(block)
        self.blocks[name] = {"block": name, **block}
        return name


class Decoder:
    """Reads one entry's line. `used` gathers the names of the blocks that it needed, in the order of use."""

    def __init__(self, line: Json, blocks: Mapping[str, Json]) -> None:
        self.used: dict[str, None] = {}
        self._line, self._blocks = line, blocks

    def request(self) -> Json:
        *chains, last = self._line["messages"]
        setup = {key: value for key, value in self._setup().items() if key != "weights"}
        messages = [*self._values("message", chains), last]
        return {**setup, "messages": [{**each, "content": self._text(each["content"])} for each in messages]}

    def entry(self) -> Json:
        rest = {key: value for key, value in self._line.items() if key not in ("setup", "messages", "packed")}
        tail, tokens = unpack(self._line["packed"])
        entry = {"request": self.request(), **EMPTY, **rest, "weights": self._setup()["weights"], "tokens": tokens}
        return entry | {"prompt_ids": [id for ids in self._values("ids", rest["prompt_ids"]) for id in ids] + tail}

    def _setup(self) -> Json:
        return self._values("setup", [self._line["setup"]])[0]

    def _text(self, content: str | list[str]) -> str:
        return content if isinstance(content, str) else "".join([*self._values("text", content[:-1]), content[-1]])

    def _values(self, kind: str, chains: list[str]) -> list[Any]:
        names = []
        name: str | None
        for name in reversed(chains):
            while name is not None:
                if name not in self._blocks:
                    raise MissingBlock(name)
                names.append(name)
                name = self._blocks[name].get("after")
        self.used |= dict.fromkeys(reversed(names))
        return [self._blocks[name][kind] for name in reversed(names)]
