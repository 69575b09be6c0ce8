"""A table of examples as one wording renders it. Each example is rendered when it is first chosen."""

import builtins
import functools
import hashlib
import heapq
import json
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, time
from enum import Enum
from typing import Any

import jinja2.defaults

from mlx_notebook.chat.messages import make_message, question
from mlx_notebook.chat.templating.expressions import Variables
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.chat.templating.render import names_in, render, render_object
from mlx_notebook.chat.values.lookups import note_names
from mlx_notebook.chat.values.pictures import holds_picture
from mlx_notebook.chat.values.plain_data import fields_of
from mlx_notebook.formatting import clip
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.snapshots import Items, rows_of
from mlx_notebook.sweeps.inputs.values import Cells, WatchedCells, as_text
from mlx_notebook.sweeps.prompts.nearest import TextIndex
from mlx_notebook.sweeps.prompts.wording import Wording, as_variables

Exchange = tuple[Message, Message]
EXCHANGES_HELD = 20_000


class ExampleRows:
    """The rows, and what every wording of them shares."""

    def __init__(self, table: Any) -> None:
        if hasattr(table, "__len__") and not len(table):
            raise ChatError("The table of examples has no rows. For a variant with no examples, give None.")
        if (rows := rows_of(table, "examples")) is None:
            raise ChatError("examples takes a table: a DataFrame, a dataset or a list of dicts.")
        self.rows: Items = rows
        self.drawn = functools.cache(self._drawn)
        self._indexes: dict[tuple[Any, ...], TextIndex | ChatError] = {}

    def _drawn(self, count: int | None, seed: int) -> Sequence[int]:
        """A hash gives the same draw on every machine and release, and a larger count only adds to it."""
        places = range(self.rows.size)
        if count is None:
            return places
        return heapq.nsmallest(count, places, key=lambda at: hashlib.sha256(f"{seed} {at}".encode()).digest())

    def index(self, searched: Sequence[Any], answer_columns: Collection[Any]) -> TextIndex:
        if (key := (*searched, frozenset(answer_columns))) not in self._indexes:
            try:
                self._indexes[key] = TextIndex(self._texts(searched, answer_columns))
            except ChatError as error:  # Every row would otherwise read the table again, to meet the same error.
                self._indexes[key] = error
        if isinstance(index := self._indexes[key], ChatError):
            raise ChatError(str(index))
        return index

    def _texts(self, searched: Sequence[Any], answer_columns: Collection[Any]) -> Iterator[str]:
        for at in range(self.rows.size):
            row = self.rows.at(at)
            # Found later, this would fail only the rows that it is near, and would count against the prompt.
            if answer_columns and all(row[column] in (None, "") for column in answer_columns):
                raise _no_answer(at)
            yield _words(row[column] for column in searched)


class ExampleTable:
    def __init__(
        self, examples: ExampleRows, wording: Wording, answer: str, variables: Variables, swept_columns: Collection[Any]
    ) -> None:
        """`swept_columns` are the swept row's own columns, which no example may see."""
        self.examples, self._wording, self._answer, self._variables = examples, wording, answer, variables
        columns = examples.rows.columns or []
        options = wording.options
        self._images = replace(options, values={key: each for key, each in options.values.items() if key == "images"})
        in_message, in_answer = wording.mentions(columns, self._images), mentions.in_template(answer, columns)
        known = {*variables, *vars(builtins), *jinja2.defaults.DEFAULT_NAMESPACE}
        unknown = (names_in(answer) - known) | (in_message | in_answer).intersection(swept_columns)
        if lacking := sorted(map(repr, unknown - {*columns, "row"})):
            raise ChatError(
                f"The examples have no column {' or '.join(lacking)}, and each is rendered with its own. "
                f"Theirs are {clip(', '.join(map(repr, columns)), 300)}."
            )
        # This goes first, since a listener hears of a text only once, and a column is no variable of the notebook's.
        note_names(answer, names_in(answer) - {*columns, "row"})
        self.exchange = functools.lru_cache(EXCHANGES_HELD)(self._exchange)
        first = examples.rows.at(0)
        in_message |= read_through_row(wording.render, first, variables)
        self.message_columns = [column for column in columns if column in in_message]
        self.image_columns = wording.mentions(columns, self._images) - wording.mentions(columns, OptionTemplates({}))
        self._searched = [column for column in columns if column in in_message - self.image_columns]
        self._answer_columns = in_answer.intersection(columns)
        if not in_message.intersection(columns):
            raise ChatError(
                "The message uses none of the examples' columns, so every example would ask the same. "
                f"Put one in it, in double braces. They are {clip(', '.join(map(repr, columns)), 300)}."
            )

    def nearest_first(self, variables: Variables) -> Iterator[int]:
        """The examples' places, by the cells that the message uses. Its fixed words would only blur the likeness."""
        row = variables.get("row", {})
        cells = (variables[each] if each in variables and each != "row" else row.get(each) for each in self._searched)
        return self.examples.index(self._searched, self._answer_columns).nearest_first(_words(cells))

    def _exchange(self, at: int) -> Exchange:
        try:
            own = ChainMap(as_variables(self.examples.rows.at(at)), self._variables)  # type: ignore[arg-type]
            text, variables = self._wording.render(own)
            [asked] = question(text, self._images.render(variables))
            answer = _as_answer(render_object(self._answer, variables, "Fix the answer's template"))
        except ChatError as error:
            raise type(error)(f"In example {at}: {error}") from None
        if not answer.strip():
            raise _no_answer(at)
        return asked, make_message("assistant", answer)


def read_through_row(render: Any, row: Cells, variables: Variables) -> set[Any]:
    """The columns that rendering reads as `row[name]`, where only running it can tell the name."""
    cells = as_variables(row)
    cells["row"] = watched = WatchedCells(cells["row"])
    with suppress(ChatError):  # The example's own rendering reports this, if it is ever chosen.
        render(ChainMap(cells, variables))  # type: ignore[arg-type]
    return watched.read


def _as_answer(value: Any) -> str:
    """A record or a list is written as JSON, as a reply under a schema is."""
    if isinstance(value, dict | list | tuple) or fields_of(value) is not None:
        return json.dumps(value, ensure_ascii=False, default=_in_json)
    return value if isinstance(value, str) else render("{{ answer }}", {"answer": "" if value is None else value})


def _in_json(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.value
    return fields_of(value, hidden=False) or str(value)


def _words(cells: Any) -> str:
    return " ".join(as_text(cell) for cell in cells if not holds_picture(cell))


def _no_answer(at: int) -> ChatError:
    return ChatError(f"Example {at} has an empty answer. Leave the rows that have none out of the examples.")
