"""The rows of a sweep: every combination of its axes. Each is made when it is asked for."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.options.resolution import checked_value
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.snapshots import MAX_ROWS
from mlx_notebook.sweeps.inputs.values import Cells, content_key

MAX_VARIANTS = 20_000
PROMPT, PREVIOUS = "prompt", "previous"  # the variables that --prompts and an earlier sweep give to a row
ONLY_THE_PROMPT = "{{ prompt }}"  # the template that an empty one stands for, where there are prompts
VariantKey = tuple[int, ...]


class Content:
    """The key of one axis's cells. It is worked out only when needed, since that may decode an image."""

    def __init__(self, cells: Cells | str) -> None:
        self._cells = cells

    @property
    def key(self) -> str:
        if not isinstance(self._cells, str):
            self._cells = content_key(self._cells)
        return self._cells


@dataclass(frozen=True)
class Combination:
    """One value of an axis, or one value from each axis of a grid."""

    row: Cells  # what templates and checks see
    labels: Cells  # what the results show
    variant: Cells = field(default_factory=dict)  # the labels by which pass rates are compared
    variant_key: VariantKey = ()  # their places in their axes
    contents: tuple[Content, ...] = ()  # of the axes that are data
    slot: int = 0  # its place among those of its variant, which is the same for an input in every variant
    frame_index: tuple[Any, ...] = ()  # its labels in the table's index
    template: str | None = None  # its wording from --prompts
    conversation: Conversation | None = None  # for a row of an earlier sweep, all that was said up to its reply
    unreadable: str = ""  # why its table could not give its cells, which are then empty
    follows: Feed | None = None  # for a row of an earlier sweep, its outcome

    @property
    def input_key(self) -> tuple[str, ...]:
        """Equal for equal inputs, across variants, samples and sweeps."""
        return tuple(sorted(each.key for each in self.contents))


@dataclass(frozen=True)
class IndexLevel:
    name: Any
    dtype: Any  # as pandas takes it


@dataclass(frozen=True, eq=False)
class Axis:
    """Something that a sweep varies. A `list` becomes data or variants, depending on what is beside it."""

    kind: Literal["list", "table", "prompts", "sweep"]
    size: int
    columns: list[Any]
    point: Callable[[int], Combination]
    levels: tuple[IndexLevel, ...] = ()  # of the pandas index that it came with
    has_own_index: bool = False  # whether that does more than count rows from 0
    not_plain: frozenset[Any] = frozenset()  # the columns that hold code or objects
    variants: dict[VariantKey, Cells] = field(default_factory=lambda: {(): {}})
    is_data: bool = True
    # An earlier sweep's points are best taken in the order in which it sent them. `group` of those share an input.
    nth: Callable[[int], int] = lambda position: position
    group: int = 1
    slots: int | None = None  # how many points each of its variants has, unless that follows from its size
    samples: int = 1  # how many of those share one input, if it has only one
    variant_numbers: Any = None  # for each point of an earlier sweep, the place of its variant
    note_used: Callable[[set[Any]], None] = lambda columns: None  # tells an earlier sweep which columns were used


class Grid:
    def __init__(self, axes: list[Axis], samples: Any) -> None:
        self.samples: int = checked_value("samples", samples)
        self.size = math.prod(axis.size for axis in axes) * self.samples
        if self.size > MAX_ROWS:
            raise ChatError(f"The sweep has {self.size:,} rows, and the limit is {MAX_ROWS:,}. Split it.")
        self.has_prompts = any(axis.kind == "prompts" for axis in axes)
        points = [axis.point(at) for axis in axes if axis.kind == "prompts" for at in range(axis.size)]
        self.prompts = [point.template or "" for point in points]
        self.wordings = {point.template or "": point.labels[PROMPT] for point in points}  # each with its label
        self.has_table_of_several = any(axis.kind == "table" and axis.size > 1 for axis in axes)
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
        lists = self._variant_lists(axes)
        _check_variant_count(math.prod(axis.size if axis in lists else len(axis.variants) for axis in axes))
        # The index is the data's. A Series among the variants gives its own only where no table or Series does.
        has_data = any(axis.levels or axis.kind in ("table", "sweep") for axis in axes if axis not in lists)
        self._axes = axes = [variant_axis(axis, not has_data) if axis in lists else axis for axis in axes]
        self._points = [functools.lru_cache(maxsize=2)(axis.point) for axis in axes]  # Variants share an input's.
        self.levels = tuple(level for axis in axes for level in axis.levels)
        self.has_own_index = any(axis.has_own_index for axis in axes)
        self.not_plain = frozenset[Any]().union(*(axis.not_plain for axis in axes))
        self.variants = {
            sum((key for key, _ in chosen), ()): {name: each for _, labels in chosen for name, each in labels.items()}
            for chosen in itertools.product(*(axis.variants.items() for axis in axes))
        }
        self._slots = [axis.slots or axis.size // len(axis.variants) for axis in axes]
        self.slots = math.prod(self._slots) * self.samples
        self.has_one_input = self.slots == self.samples * math.prod(axis.samples for axis in axes)
        # Rows are sent input by input, so that a sweep which is stopped early has every variant of those that ran.
        self._data_first = sorted(range(len(axes)), key=lambda at: not axes[at].is_data)
        self.group = self.samples * math.prod(axis.group if axis.is_data else axis.size for axis in axes)

    def variables(self, row: Cells) -> dict[str, Any]:
        """A row's cells by name. `row` is the whole row, even beside a column of that name, unless --each named it."""
        columns = {key: value for key, value in row.items() if isinstance(key, str)}
        return columns if self._row_is_named else columns | {"row": row}

    def nth(self, position: int) -> int:
        """The row that is sent at this position."""
        position, sample = divmod(position, self.samples)
        places = _digits(position, [self._axes[at].size for at in self._data_first])
        by_axis = sorted(zip(self._data_first, places, strict=True))
        return _number([self._axes[at].nth(place) for at, place in by_axis], self._sizes) * self.samples + sample

    def inputs(self, index: int) -> Combination:
        """Those of the row at this index."""
        number, sample = divmod(index, self.samples)
        points = [point(place) for point, place in zip(self._points, _digits(number, self._sizes), strict=True)]
        # An earlier sweep's `previous` goes last, so that it hides an input of that name.
        by_precedence = sorted(points, key=lambda point: point.conversation is not None)
        return Combination(
            row={key: value for point in by_precedence for key, value in point.row.items()},
            labels={key: label for point in points for key, label in point.labels.items()},
            variant={key: label for point in points for key, label in point.variant.items()},
            variant_key=tuple(place for point in points for place in point.variant_key),
            contents=tuple(content for point in points for content in point.contents),
            slot=_number([point.slot for point in points], self._slots) * self.samples + sample,
            frame_index=tuple(label for point in points for label in point.frame_index),
            template=next((point.template for point in points if point.template is not None), None),
            conversation=next((point.conversation for point in points if point.conversation), None),
            unreadable="".join(point.unreadable for point in points),
            follows=next((point.follows for point in points if point.follows), None),
        )

    def variant_numbers(self) -> Any:
        """For each row, the place of its variant among `variants`."""
        numbers = np.zeros(1, np.uint16)
        for axis in self._axes:
            own = np.arange(axis.size) % len(axis.variants) if axis.variant_numbers is None else axis.variant_numbers
            numbers = np.add.outer(numbers * len(axis.variants), own.astype(np.uint16)).ravel()
        return numbers.repeat(self.samples)

    def note_used(self, columns: set[Any]) -> None:
        for axis in self._axes:
            axis.note_used(columns)

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [axis.size for axis in self._axes]

    def _variant_lists(self, axes: list[Axis]) -> list[Axis]:
        """Tables are the data, and lists are variants. With no table, the longest list is the data."""
        lists = [axis for axis in axes if axis.kind == "list"]
        has_table = any(axis.kind in ("table", "sweep") for axis in axes)
        # With samples, a list can be compared with no data beside it, unless it is the prompts that are compared.
        if lists and not has_table and (self.samples == 1 or self.has_prompts):
            lists.remove(max(lists, key=lambda axis: axis.size))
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


def variant_axis(axis: Axis, keep_index: bool) -> Axis:
    """The axis, with each of its points as a variant."""
    _check_variant_count(axis.size)
    no_index: dict[str, Any] = {} if keep_index else {"frame_index": ()}
    points = [
        replace(point, variant=point.labels, variant_key=(place,), contents=(), slot=0, **no_index)
        for place, point in enumerate(map(axis.point, range(axis.size)))
    ]
    variants = {point.variant_key: point.variant for point in points}
    index = {} if keep_index else {"levels": (), "has_own_index": False}
    return replace(axis, point=points.__getitem__, variants=variants, is_data=False, **index)  # type: ignore[arg-type]


def _check_variant_count(count: int) -> None:
    if count > MAX_VARIANTS:
        raise ChatError(
            f"The sweep compares {count:,} variants, and the limit is {MAX_VARIANTS:,}. "
            "Give the data as a table, such as a list of dicts, and not as NAME=values."
        )


def _renamed(axis: Axis, old: str, new: str) -> Axis:
    def rename(cells: Cells) -> Cells:
        return {new if column == old else column: value for column, value in cells.items()}

    def point(at: int) -> Combination:
        was = axis.point(at)
        return replace(was, row=was.row | {new: was.row[old]}, labels=rename(was.labels), variant=rename(was.variant))

    return replace(
        axis,
        columns=[new if column == old else column for column in axis.columns],
        point=point,
        not_plain=axis.not_plain | ({new} if old in axis.not_plain else set()),
        variants={key: rename(labels) for key, labels in axis.variants.items()},
    )


def _digits(number: int, sizes: Sequence[int]) -> list[int]:
    """A combination's place in each axis. The last axis changes fastest."""
    digits = []
    for size in reversed(sizes):
        number, digit = divmod(number, size)
        digits.append(digit)
    return digits[::-1]


def _number(digits: Sequence[int], sizes: Sequence[int]) -> int:
    number = 0
    for digit, size in zip(digits, sizes, strict=True):
        number = number * size + digit
    return number
