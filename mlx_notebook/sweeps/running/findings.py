"""What a sweep notices as its rows end, in little memory and whatever order they end in."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from mlx_notebook.chat.step import other_model_note
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError, RecordingError
from mlx_notebook.sweeps.rows.row import SweepRow

T = TypeVar("T")


@dataclass
class Tally(Generic[T]):
    """How many rows have something, and what the first of them in row order has."""

    count: int = 0
    index: int = 0
    first: T | None = None

    def add(self, index: int, item: T, count: int = 1) -> None:
        if not self.count or index < self.index:
            self.index, self.first = index, item
        self.count += count


class Errors:
    def __init__(self) -> None:
        self.all, self.of_a_recording, self.faults = Tally[ChatError](), Tally[ChatError](), Tally[ChatError]()
        self._other_models: dict[str, str] = {}

    def add(self, row: SweepRow, count: int = 1) -> None:
        """`count` rows have ended as this one has."""
        if error := row.error:
            self.all.add(row.index, error, count)
            if isinstance(error, RecordingError):
                self.of_a_recording.add(row.index, error, count)
            if row.met_fault:
                self.faults.add(row.index, error, count)
        if row.other_model:
            self._other_models[row.reply.model] = row.other_model

    def fault_warning(self, size: int) -> str:
        count = f"{self.faults.count:,} of {plural(size, 'row')}"
        return f"{count} could not be run, and are left out of the figures. {self.faults.first}"

    def warnings(self, size: int) -> list[str]:
        others = [f"For {name}: {other_model_note(other)}" for name, other in sorted(self._other_models.items())]
        return others + [self.fault_warning(size)] * bool(self.faults.count)
