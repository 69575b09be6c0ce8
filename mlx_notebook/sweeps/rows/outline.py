"""What describes a sweep as a whole, and its JSON in a saved sweep or a kept run."""

import re
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.chat.options.declarations import OF_THE_SERVER
from mlx_notebook.chat.turn import Turn
from mlx_notebook.chat.values.third_party_types import import_pandas
from mlx_notebook.protocol.result import Json
from mlx_notebook.sweeps.inputs.grid import IndexLevel, VariantKey
from mlx_notebook.sweeps.inputs.values import Cells
from mlx_notebook.sweeps.rows.value_json import typed


@dataclass(frozen=True)
class Outline:
    """What is known of a sweep before any row runs."""

    columns: list[Any]
    variants: dict[VariantKey, Cells]  # the labels of each, in row order
    slots: int  # the number of rows in each variant
    has_one_input: bool = False
    samples: int = 1
    levels: tuple[IndexLevel, ...] = ()  # of the inputs' pandas index
    has_own_index: bool = False  # whether that does more than count rows from 0
    used_columns: set[Any] = field(default_factory=set)  # those that the prompt and the options name
    has_check: bool = False
    has_previous: bool = False  # whether its rows come from an earlier sweep's
    score_names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    source: dict[str, Any] = field(default_factory=dict)  # the template and options, as they were written

    @property
    def variant_columns(self) -> list[Any]:
        return list(next(iter(self.variants.values())))

    def to_json(self) -> Json:
        """Without its variants, which its rows also give. Users' values in it have yet to be encoded."""
        return {
            "source": {name: texts for name, texts in self.source.items() if name not in OF_THE_SERVER},
            "columns": self.columns,
            "variant_columns": self.variant_columns,
            "used_columns": [column for column in self.columns if column in self.used_columns],
            "index": [_level_json(level) for level in self.levels],
            "has_own_index": self.has_own_index,
            "has_one_input": self.has_one_input,
            "samples": self.samples,
            "has_check": self.has_check,
            "has_previous": self.has_previous,
            "score_names": self.score_names,
            "warnings": self.warnings,
        }

    @staticmethod
    def from_json(about: Json) -> "Outline":
        """Its variants have only their columns. For a damaged value it raises an exception of any kind."""
        return Outline(
            columns=typed(about, "columns", list),
            variants={(): dict.fromkeys(about["variant_columns"])},
            slots=0,
            has_one_input=bool(about.get("has_one_input")),
            samples=typed(about, "samples", int),
            levels=tuple(map(_level_from, about["index"])),
            has_own_index=bool(about["has_own_index"]),
            used_columns=set(typed(about, "used_columns", list)),
            has_check=typed(about, "has_check", bool),
            has_previous=typed(about, "has_previous", bool),
            score_names=typed(about, "score_names", list),
            warnings=typed(about, "warnings", list),
            source=typed(about, "source", dict),
        )


@dataclass
class Traits:
    """What any of the rows that have been made so far has. It decides a view's heading and columns."""

    models: dict[str, int] = field(default_factory=dict)  # each with the first row that uses it
    turn_numbers: list[int] = field(default_factory=list)
    is_remote: bool = False
    has_random_seed: bool = False
    has_images: bool = False
    has_examples: bool = False
    has_among: bool = False
    runs_tools: bool = False

    def add(self, index: int, turn: Turn) -> None:
        self.models[turn.model.name] = min(index, self.models.get(turn.model.name, index))
        self.turn_numbers += [] if turn.reply.turn in self.turn_numbers else [turn.reply.turn]
        self.is_remote |= bool(turn.model.base_url)
        self.has_random_seed |= turn.random_seed
        self.has_images |= bool(turn.messages[0].images)
        self.has_examples |= bool(turn.examples)
        self.has_among |= bool(turn.options.among)
        self.runs_tools |= turn.runs_tools

    @property
    def model_names(self) -> list[str]:
        return sorted(models := self.models.copy(), key=models.__getitem__)


def _level_json(level: IndexLevel) -> Json:
    record = {"name": level.name, "dtype": _dtype_name(level.dtype)}
    if hasattr(level.dtype, "categories"):
        record |= {"categories": level.dtype.categories.tolist(), "ordered": level.dtype.ordered}
    return record


def _level_from(record: Json) -> IndexLevel:
    if "categories" not in record:
        return IndexLevel(record["name"], _dtype_name(record["dtype"]))
    pandas = import_pandas("A saved sweep with a categorical index")
    return IndexLevel(record["name"], pandas.CategoricalDtype(record["categories"], record["ordered"]))


def _dtype_name(dtype: Any) -> str | None:
    """The name of a dtype that pandas could not tell from the labels alone. It infers the others."""
    return str(dtype) if re.fullmatch(r"(u?int|float)\d+|object|category|string|boolean", str(dtype), re.I) else None
