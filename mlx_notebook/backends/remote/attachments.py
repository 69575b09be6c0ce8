"""What a server gives with a call, and needs back with the call's result: a signature, or its reasoning.

A call keeps that as JSON, with the name of the model that it belongs to, and only that model is given it again.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.backends.remote.dialects import Json
from mlx_notebook.protocol.messages import ToolCall

_OF_THE_MESSAGE = ("reasoning_details", "thinking_blocks", "extra_content")
_PIECES = ("text", "summary", "thinking")  # A block of reasoning streams one of these a piece at a time.


@dataclass
class Attachment:
    call: Json = field(default_factory=dict)  # further fields of the call
    message: Json = field(default_factory=dict)  # further fields of its message, which the first call keeps
    reasoning_field: str = ""  # where its message had the reasoning

    def to_text(self, model: str) -> str:
        kept = {name: value for name, value in vars(self).items() if value}
        return json.dumps({"model": model, **kept}) if kept else ""

    @classmethod
    def of(cls, call: ToolCall, model: str) -> "Attachment":
        """It is empty for another model's call, or one that a file has spoilt."""
        try:
            kept = json.loads(call.attached)
            if kept["model"] == model:
                return cls(
                    dict(kept.get("call", {})), dict(kept.get("message", {})), str(kept.get("reasoning_field", ""))
                )
        except (ValueError, TypeError, KeyError):
            pass
        return cls()

    def gather(self, delta: Json) -> None:
        """Take in the message's fields from one piece of a stream."""
        for name, value in delta.items():
            if value and (name in _OF_THE_MESSAGE or "signature" in name):
                self.message[name] = _joined(self.message.get(name, []), value) if isinstance(value, list) else value


def _joined(blocks: list[Json], more: list[Json]) -> list[Json]:
    for block in more:
        if blocks and _continues(blocks[-1], block):
            texts = {key: (blocks[-1].get(key) or "") + block[key] for key in _PIECES if block.get(key)}
            blocks[-1] |= {key: value for key, value in block.items() if value} | texts
        else:
            blocks.append(dict(block))
    return blocks


def _continues(last: Json, block: Any) -> bool:
    is_same = all(last.get(key) == block.get(key) for key in ("type", "index"))
    return is_same and "data" not in block and not last.get("signature")
