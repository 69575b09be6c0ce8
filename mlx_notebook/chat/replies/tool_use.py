"""One call of a tool, as users hold it."""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class ToolUse:
    name: str
    arguments: dict[str, Any]  # as the model wrote them, before they were validated and converted
    result: str | None = None  # the text that went back to the model; None until the function returns
    error: str | None = None  # why the call failed, if it did
    _traceback: ClassVar[str] = ""  # It is no field, since it is only for the view.


def with_traceback(use: ToolUse, traceback: str) -> ToolUse:
    object.__setattr__(use, "_traceback", traceback)
    return use


def traceback_of(use: ToolUse) -> str:
    """That of what the function raised, which no model sees."""
    return use._traceback
