"""A sweep, as users hold it."""

import os
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, cast, overload

from mlx_notebook.api.from_python import refuse_with_using, start_sweep
from mlx_notebook.api.prompt import Prompt
from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.replies.streaming import until
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.store.memory import Memory
from mlx_notebook.store.runs import kept
from mlx_notebook.sweeps import sweep_file
from mlx_notebook.sweeps.inputs.axes import named_axis, table_axis
from mlx_notebook.sweeps.inputs.grid import Axis
from mlx_notebook.sweeps.prompts.frozen import FrozenPrompt
from mlx_notebook.sweeps.results import frames
from mlx_notebook.sweeps.results.agreement import Agreement
from mlx_notebook.sweeps.results.comparison import Comparison
from mlx_notebook.sweeps.results.confusion import confusion_frame
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.summary import summary_frame
from mlx_notebook.sweeps.results.thresholds import thresholds_frame
from mlx_notebook.sweeps.rows import kept_run
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows
from mlx_notebook.sweeps.running.following import sweep_axis
from mlx_notebook.sweeps.running.freezing import freeze
from mlx_notebook.sweeps.running.run import SweepRun


class SweepWarning(UserWarning):
    """A reason to doubt a sweep's figures."""


class Sweep(Sequence[Reply]):
    """The replies of a sweep, in row order."""

    def __init__(self, run: SweepRows, history: History | None = None, has_view: bool = False) -> None:
        self._run = run
        self._has_view = has_view  # A cell's view shows the warnings itself.
        self._warned: set[str] = set()
        self._history = history or History(default_runtime, Conversation())  # whose work a sweep from `then` is
        self._then_memory = Memory()
        # With a minimum the sweep has been waited for, and its results may never be read.
        was_waited_for = isinstance(run, SweepRun) and run.min_pass is not None
        self._warn(run.doubts.warnings if isinstance(run, SweepRun) and not was_waited_for else run.warnings)

    @overload
    def __getitem__(self, index: int) -> Reply: ...
    @overload
    def __getitem__(self, index: slice) -> list[Reply]: ...
    def __getitem__(self, index: int | slice) -> Reply | list[Reply]:
        rows = self._run.rows
        return [row.reply for row in rows[index]] if isinstance(index, slice) else rows[index].reply

    def __iter__(self) -> Iterator[Reply]:
        return (row.reply for row in self._run.rows)

    def __len__(self) -> int:
        return self._run.size

    def __await__(self) -> Generator[Any, None, "Sweep"]:
        yield from until(self._run.all_graded, lambda: False).__await__()
        return self

    @property
    def done(self) -> bool:
        return self._run.done

    @property
    def pass_rate(self) -> float | None:
        """The share that passed, of the rows that ran. None with no check. It waits."""
        run = self._finished()
        rate, ran = run.pass_rate, run.ledger.ran_count
        if rate is not None and ran < len(self):
            why = "The sweep was stopped" if run.ledger.counts["stopped"] else "Some rows could not be run"
            text = f"{why}, so its pass rate covers {ran:,} of its {len(self):,} rows."
            warnings.warn(text, SweepWarning, stacklevel=2)
        return rate

    def cancel(self) -> None:
        """Stop the rows that have not finished, and keep those that have."""
        self._run.cancel()

    def then(self, template: Any = "", each: Any = None, **options: Any) -> "Sweep":
        """Continue each row's conversation, as `Session.sweep` would. Its last reply is `previous`."""
        refuse_with_using(["then"] * ("using" in options))
        if "from_" in options:
            raise ChatError("then continues each row's own conversation, so from_ has no use. Remove it.")
        axes = [sweep_axis(self._run), *axes_from(each)]
        return Sweep(
            start_sweep(self._history, self._then_memory, None, template, axes, each, **options), self._history
        )

    def to_pandas(self, details: bool = False, expand: bool = False) -> Any:
        """A row for each reply, under the input table's index: its inputs, its results and its scores. It waits.

        `details` adds the check's reason, the prompt, the model, usage and timing. `expand` adds a column for
        each field of a schema, or for each text of `among` with its share of the probability.
        """
        return frames.to_frame(self._finished(), details, expand)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows, and what produced them, as JSON. It waits, and replaces only a saved sweep."""
        sweep_file.save(self._run, path)

    @staticmethod
    def load(path: str | os.PathLike[str] | int) -> "Sweep":
        """Open a saved sweep, or this folder's kept run of that number. It needs no model, and runs nothing."""
        if isinstance(path, bool) or not isinstance(path, Integral):
            return Sweep(sweep_file.load(cast(str, path)))
        if (run := kept_run.load(kept.folder_here(), int(path))) is None:
            raise ChatError(f"There is no kept run {path} in this folder. `%chat runs` or mn.runs() lists them.")
        if not run.size:
            raise ChatError(f"Run {path} ended before any of its rows had. Run its cell again.")
        return Sweep(run)

    def summary(self) -> Any:
        """A DataFrame with a row for each variant: its rows, pass rate and mean scores, with intervals. It waits."""
        return summary_frame(self._finished())

    def compare(self, before: "Sweep | None" = None, *, variants: Any = None, on: Any = None) -> Comparison:
        """Compare row by row with an earlier sweep on the same inputs, or else the second variant with the first.

        `variants` names the two to compare, as `summary` labels them. `on` names the columns that identify a row.
        """
        if not isinstance(before, Sweep | None):
            raise ChatError(f"compare takes an earlier Sweep, not {type(before).__name__}. Bind one with -o.")
        comparison = Comparison(self._run, None if before is None else before._run, variants, on)
        for sweep in filter(None, (before, self)):
            sweep._finished()
        return comparison

    def confusion(self, column: Any) -> Any:
        """A DataFrame of counts, with that input's values down and replies across, for each variant. It waits."""
        return confusion_frame(self._finished(), column)

    def thresholds(self) -> Any:
        """With `among` and a check: the `coverage` and `pass_rate` of the rows at least as sure as each `threshold`."""
        return thresholds_frame(self._finished())

    def agreement(self, labels: Any) -> Agreement:
        """Hold this sweep's verdicts against your own, which are booleans by index for any of its rows. It waits."""
        return Agreement(self._finished(), labels)

    def freeze(self, variant: Any = None) -> Prompt:
        """One variant's template, history, examples, model, options and calibration, as a `Prompt`. It waits."""
        if not isinstance(self._run, SweepRun):
            raise ChatError("A sweep that was loaded has its rows, but not what made them. Run its cell again.")
        key = Variants(self._run.outline.variants).find(variant)
        self._finished()
        return Prompt(freeze(self._run, key))

    def __repr__(self) -> str:
        run = self._run
        size = plural(len(self), "row") + (
            f" ({run.doubts.grid_shape})" if isinstance(run, SweepRun) and run.doubts.grid_shape else ""
        )
        if not run.all_graded.finished:
            return f"<Sweep {size}, {run.ledger.ended} done>"
        rate, ran = run.pass_rate, run.ledger.ran_count
        state = "done" if rate is None else f"{rate:.0%} passed"
        if ran < len(self):
            why = "not run" if run.ledger.counts["not run"] else "stopped"
            rest = f"{ran:,} done" if rate is None else f"{state} of the other {ran:,}"
            state = f"{len(self) - ran:,} {why}, {rest}"
        return f"<Sweep {size}, {state}>"

    def _finished(self) -> SweepRows:
        """The run, once it is done and its warnings have been issued."""
        self._run.wait()
        problem = [self._run.store.problem] if isinstance(self._run, SweepRun) and self._run.store.problem else []
        self._warn(self._run.warnings + problem)
        return self._run

    def _warn(self, texts: list[str]) -> None:
        """Issue each warning once."""
        for text in () if self._has_view else texts:
            if text not in self._warned:
                self._warned.add(text)
                # The level skips this method, its caller and the public method, to point at the user's line.
                warnings.warn(text, SweepWarning, stacklevel=4)


def rows_of(sweep: Sweep) -> SweepRows:
    """The rows behind a sweep. It is a function so that it stays out of Sweep's public members."""
    return sweep._run


def sweep_of_prompt(
    prompt: FrozenPrompt, history: History, memory: Memory, each: Any, options: dict[str, Any]
) -> Sweep:
    refuse_with_using([name for name in ("then", "from_") if options.get(name) is not None])
    template = options.pop("template", "")
    return Sweep(start_sweep(history, memory, None, template, axes_from(each), each, using=prompt, **options), history)


def axes_from(each: Any) -> list[Axis]:
    """The axes that Python's `each` gives: a dict of names to values, or one table."""
    if isinstance(each, Mapping):
        return [named_axis(name, values) for name, values in each.items()]
    return [] if each is None else [axis_of_table(each)]


def axis_of_table(table: Any) -> Axis:
    """The axis for anything that is swept over without a name, an earlier sweep included."""
    return sweep_axis(table._run) if isinstance(table, Sweep) else table_axis(table)


def earlier_axis(sweep: Any) -> Axis:
    """The axis for the sweep that `then` continues."""
    if not isinstance(sweep, Sweep):
        raise ChatError(
            f"then takes a Sweep, not {type(sweep).__name__}. Bind an earlier sweep with -o, and name that."
        )
    return axis_of_table(sweep)
