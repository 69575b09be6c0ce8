"""One call of a tool, as users hold it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolUse:
    name: str
    arguments: dict[str, Any]  # as the model wrote them, before they were validated and converted
    result: str | None = None  # the text that went back to the model; None until the function returns
    error: str | None = None  # why the call failed, if it did
    traceback: str = field(default="", repr=False, compare=False)  # of what the function raised; no model sees it
