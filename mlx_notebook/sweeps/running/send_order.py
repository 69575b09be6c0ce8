"""The order in which a sweep's rows are made and sent."""

from collections.abc import Callable
from os.path import commonprefix

from mlx_notebook.sweeps.inputs.grid import Grid
from mlx_notebook.sweeps.rows.row import SweepRow

WEIGHT_MADE_TOGETHER = 1_000  # as `SweepRow.weight` counts
# Taking variants in turn needs all their prefixes in the cache at once. Beyond this size, each variant goes alone.
INTERLEAVED_CHARACTERS = 40_000


class SendOrder:
    """Goes through a grid input by input, some rows at a time. Only one thread calls it at a time."""

    def __init__(self, grid: Grid, make: Callable[[int], SweepRow]) -> None:
        self._grid, self._make = grid, make
        self._position = 0

    @property
    def is_at_end(self) -> bool:
        return self._position == self._grid.size

    def next_rows(
        self, weight: float = WEIGHT_MADE_TOGETHER, is_wanted: Callable[[int], bool] | None = None
    ) -> list[SweepRow]:
        """Rows of about this weight. Those that begin alike come together, while their prefix is in the cache."""
        by_input: dict[int, list[SweepRow]] = {}
        while weight > 0 and not self.is_at_end:
            index, group = self._grid.nth(self._position), self._position // self._grid.group
            self._position += 1
            if is_wanted is None or is_wanted(index):
                by_input.setdefault(group, []).append(row := self._make(index))
                weight -= row.weight
            else:
                weight -= 0.1
        groups = sorted(by_input.values(), key=lambda rows: _prefix_order(rows[0]))
        rows = [row for group in groups for row in group]
        return sorted(rows, key=_prefix_order) if _has_long_prefixes(groups) else rows


def _prefix_order(row: SweepRow) -> tuple[str, ...]:
    if not (turn := row.turn):
        return ()
    parent = f"{turn.past.session} {turn.past.answer_count}"
    opening = next((entry.messages[0].text for entry in row.conversation.entries if entry.messages), "")
    examples = "".join(row.examples)
    return turn.model.name, turn.model.adapter_path or "", turn.system or "", parent, opening, examples, row.prompt


def _has_long_prefixes(groups: list[list[SweepRow]]) -> bool:
    """Whether the variants have, between them, much text that is each one's own and that its inputs share."""
    if len(groups) < 2:
        return False
    one, other = (["".join(_prefix_order(row)) for row in group] for group in sorted(groups, key=len)[-2:])
    prefixes = {commonprefix(pair) for pair in zip(one, other, strict=False)}
    return sum(map(len, prefixes)) - len(prefixes) * len(commonprefix(list(prefixes))) > INTERLEAVED_CHARACTERS
