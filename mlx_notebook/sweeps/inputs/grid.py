"""The rows of a sweep: every combination of its axes."""

import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.options.resolution import checked_value
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.values import Cells

MAX_ROWS = 20_000
PROMPT, PREVIOUS = "prompt", "previous"  # the variables that --prompts and an earlier sweep give to a row


@dataclass(frozen=True)
class Combination:
    """One value of an axis, or one value from each axis of a grid."""

    row: Cells  # what templates and checks see
    labels: Cells  # what the results show
    variant: Cells = field(default_factory=dict)  # the labels by which pass rates are compared
    variant_key: tuple[int, ...] = ()  # their places in their axes
    index: tuple[Any, ...] = ()  # its labels in the table's index; empty if that only counts rows from 0
    # Equal for the rows of one input, across variants, samples and sweeps. Repeats of an input are numbered apart.
    input_key: tuple[str, ...] = ()
    frame_index: tuple[Any, ...] = ()  # as `index`, but also where that only counts rows
    template: str | None = None  # its wording from --prompts
    conversation: Conversation | None = None  # for a row of an earlier sweep, all that was said up to its reply
    follows: Feed | None = None  # for a row of an earlier sweep, its outcome

    @property
    def content(self) -> tuple[str, ...]:
        """As `input_key`, but equal for repeats of an input too, which are no more independent than its samples."""
        return tuple(key.partition(".")[0] for key in self.input_key)


@dataclass(frozen=True)
class IndexLevel:
    name: Any
    dtype: Any  # as pandas takes it


@dataclass(frozen=True, eq=False)
class Axis:
    """Something that a sweep varies. A `list` becomes data or variants, depending on what is beside it."""

    kind: Literal["list", "table", "prompts", "sweep"]
    points: list[Combination]
    levels: tuple[IndexLevel, ...] = ()  # of the pandas index that it came with

    @property
    def columns(self) -> list[Any]:
        return list(self.points[0].labels)


class Grid:
    def __init__(self, axes: list[Axis], samples: Any) -> None:
        self.samples: int = checked_value("samples", samples)
        self.size = math.prod(len(axis.points) for axis in axes) * self.samples
        if self.size > MAX_ROWS:
            raise ChatError(f"The sweep has {self.size:,} rows, and the limit is {MAX_ROWS:,}. Split it.")
        self.has_prompts = any(axis.kind == "prompts" for axis in axes)
        templates = (point.template for axis in axes if axis.kind == "prompts" for point in axis.points)
        self.wordings = [template for template in dict.fromkeys(templates) if template is not None]
        self.has_table_of_several = any(axis.kind == "table" and len(axis.points) > 1 for axis in axes)
        self.has_previous = any(axis.kind == "sweep" for axis in axes)
        self._row_is_named = any(axis.kind == "list" and axis.columns == ["row"] for axis in axes)
        self.renamed: dict[Any, Any] = {}  # columns renamed to avoid a clash, by their old names
        for kind, name in (("prompts", PROMPT), ("sweep", PREVIOUS)):
            if any(axis.kind == kind for axis in axes):
                axes = self._make_room(axes, kind, name)
        self.columns = [column for axis in axes for column in axis.columns]
        for column in self.columns:
            if self.columns.count(column) > 1:
                raise ChatError(f"Two inputs are named {column!r}. Rename one.")
        self.hides_row_column = "row" in self.columns and not self._row_is_named
        kinds = [axis.kind for axis in axes]
        self.data_is_a_guess = kinds.count("list") > 1 and not {"table", "sweep"} & set(kinds)
        variants = self._variant_lists(axes)
        # The index is the data's. A Series among the variants gives its own only where no table or Series does.
        has_data = any(axis.levels or axis.kind in ("table", "sweep") for axis in axes if axis not in variants)
        self._axes = [_as_variants(axis, keep_index=not has_data) if axis in variants else axis for axis in axes]
        self.levels = tuple(level for axis in self._axes for level in axis.levels)

    def variables(self, row: Cells) -> dict[str, Any]:
        """A row's cells by name. `row` is the whole row, even beside a column of that name, unless --each named it."""
        columns = {key: value for key, value in row.items() if isinstance(key, str)}
        return columns if self._row_is_named else columns | {"row": row}

    def __iter__(self) -> Iterator[Combination]:
        for points in itertools.product(*(axis.points for axis in self._axes)):
            frame_index = tuple(label for point in points for label in point.frame_index)
            # An earlier sweep's `previous` goes last, so that it hides an input of that name.
            by_precedence = sorted(points, key=lambda point: point.conversation is not None)
            yield Combination(
                row={key: value for point in by_precedence for key, value in point.row.items()},
                labels={key: label for point in points for key, label in point.labels.items()},
                variant={key: label for point in points for key, label in point.variant.items()},
                variant_key=tuple(place for point in points for place in point.variant_key),
                index=frame_index if any(point.index for point in points) else (),
                input_key=tuple(sorted(key for point in points for key in point.input_key)),
                frame_index=frame_index,
                template=next((point.template for point in points if point.template is not None), None),
                conversation=next((point.conversation for point in points if point.conversation), None),
                follows=next((point.follows for point in points if point.follows), None),
            )

    def _variant_lists(self, axes: list[Axis]) -> list[Axis]:
        """Tables are the data, and lists are variants. With no table, the longest list is the data."""
        lists = [axis for axis in axes if axis.kind == "list"]
        has_table = any(axis.kind in ("table", "sweep") for axis in axes)
        # With samples, a list can be compared with no data beside it, unless it is the prompts that are compared.
        if lists and not has_table and (self.samples == 1 or self.has_prompts):
            lists.remove(max(lists, key=lambda axis: len(axis.points)))
        return lists

    def _make_room(self, axes: list[Axis], kind: str, name: str) -> list[Axis]:
        """Rename any input that is called `name`, since the axis of this kind needs the column."""
        new_name = input_name(name, {column for axis in axes for column in axis.columns})
        in_the_way = [axis for axis in axes if axis.kind != kind and name in axis.columns]
        if in_the_way:
            self.renamed[name] = new_name
        return [_renamed(axis, name, new_name) if axis in in_the_way else axis for axis in axes]


def input_name(name: Any, taken: Container[Any]) -> str:
    """What to call an input whose own name is needed for a result."""
    name = f"{name}_input"
    return input_name(name, taken) if name in taken else name


def _as_variants(axis: Axis, keep_index: bool) -> Axis:
    no_index: dict[str, Any] = {} if keep_index else {"index": (), "frame_index": ()}
    points = [
        replace(point, variant=point.labels, variant_key=(place,), input_key=(), **no_index)
        for place, point in enumerate(axis.points)
    ]
    return Axis(axis.kind, points, axis.levels if keep_index else ())


def _renamed(axis: Axis, old: str, new: str) -> Axis:
    def rename(cells: Cells) -> Cells:
        return {new if column == old else column: value for column, value in cells.items()}

    points = [
        replace(
            point, row=point.row | {new: point.row[old]}, labels=rename(point.labels), variant=rename(point.variant)
        )
        for point in axis.points
    ]
    return replace(axis, points=points)
