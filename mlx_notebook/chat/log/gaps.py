"""What a conversation lacks, compared with the cells that the notebook shows above it."""

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from mlx_notebook.chat.turn import Turn


class Origin(Protocol):
    """A notebook's cell, as far as a log needs to know it."""

    id: str
    document: str | None
    deleted: bool

    @property
    def name(self) -> str: ...


class Reason(Enum):
    """Why a cell's turn is not what the cell shows. Each value completes a sentence about the cell."""

    NOT_RUN = "has not run in this kernel"
    RUN_AGAIN = "must run again"
    RAISED = "raised an error"
    STOPPED = "was stopped"
    FAILED = "failed"
    REFUSED = "was refused"
    STALE = "is stale"
    SKIPPED = "was skipped"
    WENT_TO_END = "went to the end of the session"
    # With these three the model sees a turn that a Run All would not give it. With the others, a turn is missing.
    EDITED = "has changed or raised since its turn was made"
    OUTDATED = "is stale because of"
    OUTSIDE = "is not in this notebook"


@dataclass(frozen=True, eq=False)
class Gap:
    """A cell above whose turn is missing or out of date."""

    cell: Origin
    reason: Reason
    is_turn: bool = False  # `%chat undo` counts it
    sets_system: bool = False
    gives_tools: bool = False
    turn: Turn | None = None  # if this failed, the cells below are refused
    by_python: bool = False
    is_undone: bool = False
    changed: str = ""  # what an outdated turn had read

    @property
    def name(self) -> str:
        """What to call it, so that the user can find it."""
        if not self.by_python:
            return self.cell.name
        return f"Python's {'call' if self.reason is Reason.WENT_TO_END else 'turn'} in {self.cell.name}"

    @property
    def loses_work(self) -> bool:
        """Whether the conversation lacks something that a Run All would give it. Python may handle its own failures."""
        return self.is_missing and not (self.by_python or self.is_undone)

    @property
    def is_missing(self) -> bool:
        return not self.makes_stale and self.reason is not Reason.OUTSIDE

    @property
    def makes_stale(self) -> bool:
        """Whether the turns that follow it are stale."""
        return self.reason in (Reason.EDITED, Reason.OUTDATED)
