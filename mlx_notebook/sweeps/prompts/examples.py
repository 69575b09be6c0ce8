"""Choosing a row's examples: some that all rows share, or its nearest."""

import functools
import itertools
import secrets
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_notebook.chat.options.resolution import checked_value
from mlx_notebook.chat.schemas.reading import IdentityKey
from mlx_notebook.chat.templating.expressions import Variables, evaluate
from mlx_notebook.chat.templating.options import words_in
from mlx_notebook.chat.templating.render import is_template, names_in, render_object
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import MAX_PROMPT_CHARACTERS, Message
from mlx_notebook.sweeps.inputs.values import Cells, as_cell
from mlx_notebook.sweeps.prompts.example_table import ExampleRows, ExampleTable, Exchange
from mlx_notebook.sweeps.prompts.wording import Wording

KEYWORDS = ("examples", "answer", "shots", "nearest")
VOTERS = 3  # how many nearest examples the baseline copies from, where the prompt itself has none
TABLES_HELD = 64


@dataclass(frozen=True)
class ExampleOptions:
    """As they were written. Text is a template, except that a cell gives its table as a Python expression."""

    table: Any
    answer: str
    shots: Any = None
    nearest: Any = None
    are_flags: bool = False

    @staticmethod
    def of(given: Mapping[str, Any], are_flags: bool = False) -> "ExampleOptions | None":
        table, answer, shots, nearest = map(given.get, KEYWORDS)
        dashes = "--" * are_flags
        if table is None:
            if unused := [name for name in KEYWORDS if given.get(name) is not None and given[name] is not False]:
                raise ChatError(f"{dashes}{unused[0]} is for examples, and there are none. Add {dashes}examples.")
            return None
        if answer is None:
            raise ChatError(
                f"Each example needs an answer. Add {dashes}answer, with a template such as {{{{ label }}}}."
            )
        return ExampleOptions(table, checked_value("answer", answer), shots, nearest, are_flags)

    @property
    def names_in_table(self) -> set[str]:
        if not isinstance(self.table, str):
            return set()
        return names_in(self.table) if is_template(self.table) else set(words_in(self.table))

    @property
    def names_in_choice(self) -> set[str]:
        """The variables that decide which examples there are."""
        texts = (each for each in (self.shots, self.nearest) if isinstance(each, str))
        return self.names_in_table.union(*map(names_in, texts))


class Choice(NamedTuple):
    """What the options come to for one row."""

    table: ExampleTable
    shots: int | None
    is_nearest: bool
    seed: int

    @property
    def shared(self) -> Iterable[int]:
        return self.table.examples.drawn(self.shots, self.seed)


class Shown(NamedTuple):
    messages: tuple[Message, ...] = ()
    are_nearest: bool = False
    copied: str | None = None  # the commonest answer of its nearest examples, for the baseline


class Examples:
    """Those of one cell, sweep or prompt. A table is read, and its index built, once for all rows."""

    def __init__(
        self, options: ExampleOptions, variables: Variables, row_names: Collection[Any], with_baseline: bool = False
    ) -> None:
        """`row_names` are the names that each row or variant has its own value of."""
        self.options, self._variables, self._row_names = options, variables, set(row_names)
        self._with_baseline = with_baseline
        self._names_in_table = sorted(options.names_in_table & self._row_names)
        self._rows = functools.lru_cache(TABLES_HELD)(self._read_rows)
        self._table = functools.lru_cache(TABLES_HELD)(self._make_table)
        self._random_seed = secrets.randbelow(2**31)

    def choice(self, wording: Wording, variables: Variables, variant: Cells, seed: Any) -> Choice | None:
        """None if this row has no examples."""
        shots, nearest = (_rendered(each, variables) for each in (self.options.shots, self.options.nearest))
        shots = None if shots is None else checked_value("shots", shots)
        if shots == 0 or not (rows := self._rows(_key({name: variables[name] for name in self._names_in_table}))):
            return None
        is_nearest = nearest is not None and checked_value("nearest", _SWITCHES.get(str(nearest), nearest))
        table = self._table(rows, IdentityKey(wording), _key(variant))
        return Choice(table, shots, is_nearest, self._random_seed if seed == "random" else seed)

    def shown(self, choice: Choice, variables: Variables, question: Message) -> Shown:
        """The examples of the row that has these variables. None asks its own question."""
        if choice.is_nearest:
            nearest = _others(choice.table, choice.table.nearest_first(variables), question, choice.shots)
            return Shown(tuple(itertools.chain(*reversed(nearest))), True, _vote(nearest))
        shared, copied = _others(choice.table, choice.shared, question), None
        with suppress(ChatError):  # A row needs no baseline to be run.
            if self._with_baseline:
                copied = _vote(_others(choice.table, choice.table.nearest_first(variables), question, VOTERS))
        return Shown(tuple(itertools.chain(*shared)), False, copied)

    def _read_rows(self, cells: "_Key") -> ExampleRows | None:
        table, variables = self.options.table, ChainMap(_cells(cells), self._variables)  # type: ignore[arg-type]
        if isinstance(table, str) and self.options.are_flags and not is_template(table):
            table = evaluate(table, variables, "--examples")
        elif isinstance(table, str):
            table = render_object(table, variables)
        return None if table is None or (isinstance(table, str) and not table) else ExampleRows(table)

    def _make_table(self, rows: ExampleRows, wording: IdentityKey, variant: "_Key") -> ExampleTable:
        variables = ChainMap(cells := _cells(variant), self._variables)  # type: ignore[arg-type]
        return ExampleTable(rows, wording.value, self.options.answer, variables, self._row_names - cells.keys())


_Key = tuple[tuple[str, Any], ...]
_SWITCHES = {"True": True, "true": True, "1": True, "False": False, "false": False, "0": False}


def _key(cells: Cells) -> _Key:
    """A cell may be a whole table, which counts by its identity."""
    return tuple((name, cell if type(cell) in (str, int) else IdentityKey(cell)) for name, cell in cells.items())


def _cells(key: _Key) -> Cells:
    return {name: cell.value if isinstance(cell, IdentityKey) else cell for name, cell in key}


def _rendered(option: Any, variables: Variables) -> Any:
    value = as_cell(render_object(option, variables) if isinstance(option, str) else option)
    return None if isinstance(value, str) and not value else value


def _others(table: ExampleTable, places: Iterable[int], question: Message, most: int | None = None) -> list[Exchange]:
    exchanges, characters = (each for each in map(table.exchange, places) if each[0] != question), 0
    taken = []
    for exchange in itertools.islice(exchanges, most):
        taken.append(exchange)
        if (characters := characters + len(exchange[0].text) + len(exchange[1].text)) > MAX_PROMPT_CHARACTERS:
            raise ChatError(f"The examples come to over {MAX_PROMPT_CHARACTERS:,} characters. Take fewer, with shots.")
    return taken


def _vote(nearest_first: list[Exchange]) -> str | None:
    """Of answers that are equally common, the nearest wins."""
    votes = Counter(answer.text for _, answer in nearest_first)
    return votes.most_common(1)[0][0] if votes else None
