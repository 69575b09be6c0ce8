"""Holding once what many rows of a run have in common: a long text, a long prompt's ids, an image."""

import hashlib
import json
from array import array
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from mlx_notebook.protocol.images import Image
from mlx_notebook.protocol.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from mlx_notebook.protocol.result import Json
from mlx_notebook.store.runs.database import dumps, pack

SHARED_FROM = 1_000  # characters
IDS_IN_A_BLOCK = 256
REMEMBERED = 10_000
_PARTS: dict[str, type[Any]] = {"reasoning": Reasoning, "call": ToolCall, "result": ToolResult}


class Sharer:
    """Each method gives the JSON that stands for its value in a row."""

    def __init__(self, store: Callable[[str, bytes], None]) -> None:
        self._store = store
        self._stored: set[str] = set()  # The table ignores a repeat, so this only saves work.

    def value(self, value: Any) -> Any:
        if (type(value) is str and len(value) < SHARED_FROM) or len(text := dumps(value)) < SHARED_FROM:
            return [value]
        return self._share(text.encode())

    def ids(self, ids: Sequence[int]) -> list[Any]:
        ids = list(ids)
        whole = len(ids) - len(ids) % IDS_IN_A_BLOCK
        blocks = (array("I", ids[at : at + IDS_IN_A_BLOCK]).tobytes() for at in range(0, whole, IDS_IN_A_BLOCK))
        return [*map(self._share, blocks), ids[whole:]]

    def image(self, image: Image) -> list[Any]:
        return [self._share(image.png, image.digest), image.width, image.height]

    def message(self, message: Message) -> list[Any]:
        return [message.role, *map(self._part, message.parts)]

    def _part(self, part: Part) -> Any:
        if isinstance(part, Text):
            return self.value(part.text)
        if isinstance(part, Image):
            return {"image": self.image(part)}
        return {name: asdict(part) for name, kind in _PARTS.items() if isinstance(part, kind)}

    def _share(self, content: bytes, of_image: str | None = None) -> str:
        if (digest := of_image or hashlib.sha256(content).hexdigest()[:32]) not in self._stored:
            self._store(digest, pack(content, compress=not of_image))
            if len(self._stored) >= REMEMBERED:
                self._stored.clear()
            self._stored.add(digest)
        return digest


class Unsharer:
    """The reverse of `Sharer`."""

    def __init__(self, fetch: Callable[[str], bytes]) -> None:
        self._fetch = fetch

    def value(self, stored: Any) -> Any:
        return json.loads(self._fetch(stored)) if isinstance(stored, str) else stored[0]

    def ids(self, stored: list[Any]) -> Sequence[int]:
        return array("I", b"".join(map(self._fetch, stored[:-1]))) + array("I", stored[-1])

    def image(self, stored: list[Any]) -> Image:
        digest, width, height = stored
        return Image(digest, width, height, self._fetch(digest))

    def message(self, stored: list[Any]) -> Message:
        return Message(stored[0], tuple(map(self._part, stored[1:])))

    def _part(self, stored: Json | Any) -> Part:
        if not isinstance(stored, dict):
            return Text(self.value(stored))
        [(name, fields)] = stored.items()
        if name == "reasoning":
            return Reasoning(fields["text"], tuple(fields["spacing"]))
        return self.image(fields) if name == "image" else _PARTS[name](**fields)
