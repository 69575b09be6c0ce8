"""A sweep, as users hold it."""

from collections.abc import Sequence
from typing import Any, overload

from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.sweeps.grid import RESULT_COLUMNS
from mlx_notebook.chat.sweeps.run import SweepRow, SweepRun
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError


class Sweep(Sequence[Reply]):
    """The replies of a sweep, in row order."""

    def __init__(self, run: SweepRun) -> None:
        self._run = run

    @overload
    def __getitem__(self, index: int) -> Reply: ...
    @overload
    def __getitem__(self, index: slice) -> list[Reply]: ...
    def __getitem__(self, index: int | slice) -> Reply | list[Reply]:
        rows = self._run.rows
        return [row.reply for row in rows[index]] if isinstance(index, slice) else rows[index].reply

    def __len__(self) -> int:
        return len(self._run.rows)

    @property
    def done(self) -> bool:
        return self._run.done

    @property
    def pass_rate(self) -> float | None:
        """Of the rows that were not cancelled. None with nothing expected. Waits."""
        self._run.wait()
        verdicts = [row.passed for row in self._run.rows if row.passed is not None]
        return sum(verdicts) / len(verdicts) if verdicts else None

    def cancel(self) -> None:
        """Stop the rows that have not finished, and keep those that have."""
        self._run.cancel()

    def to_pandas(self) -> Any:
        """A row for each reply: its inputs, then reply, value, passed, error, seed and finish_reason. Waits."""
        try:
            import pandas
        except ImportError:
            raise ChatError("to_pandas needs pandas. Run `pip install pandas`.") from None
        self._run.wait()
        records = [[*row.inputs.labels.values(), *_results(row)] for row in self._run.rows]
        return pandas.DataFrame(records, columns=[*self._run.columns, *RESULT_COLUMNS])

    def __repr__(self) -> str:
        state = "done" if self.done else f"{len(self._run.scored)} done"
        if self.done and self.pass_rate is not None:
            state = f"{self.pass_rate:.0%} passed"
        return f"<Sweep {plural(len(self), 'row')}, {state}>"


def _results(row: SweepRow) -> list[Any]:
    reply = row.reply
    try:
        value = reply.value
    except ChatError:
        value = None
    error = str(row.error) if row.error else None
    return [reply.partial_text, value, row.passed, error, reply.seed, reply.finish_reason]
