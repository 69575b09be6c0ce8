"""Finding, before anything is sent, the mistakes in a sweep's templates that would make its figures mean nothing."""

import itertools
import re
from collections import Counter
from typing import Any

from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.chat.templating.render import names_in
from mlx_notebook.chat.values.pictures import holds_picture
from mlx_notebook.formatting import clip, plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.grid import PROMPT, Grid
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.running.column_advice import listed, spelt
from mlx_notebook.sweeps.spec import SweepSpec

_CODE_FLAGS = ("tools", "images", "schema", "examples")  # In a cell, these take Python over a row's variables.
_NOT_FOR_A_ROW = ("each", "prompts", "then", "answer", "using")  # These cannot see a row's variables.
_NOT_A_TABLE = (
    "This is {}, with every combination of their values. If those are the columns of one table, give "
    "each=pandas.DataFrame(columns), or a dataset's rows as dataset.select(range(n))."
)


class TemplateDoubts:
    """Making one raises ChatError where a table is graded but never sent."""

    def __init__(self, spec: SweepSpec, used: set[Any], is_graded: bool, continues_rows: bool) -> None:
        self._grid = grid = spec.grid
        data = [column for column in grid.columns if column not in next(iter(grid.variants.values()))]
        # A row that continues a conversation has its data there.
        blind = [] if continues_rows or not data else _prompts_without_data(spec, set(data))
        if (
            is_graded
            and grid.has_table_of_several
            and not grid.has_previous
            and len(blind) == (len(grid.wordings) or 1)
        ):
            raise _unused_table_error(data)
        self.grid_shape = spec.grid_shape
        self._first = [_NOT_A_TABLE.format(spec.grid_shape)] * bool(spec.grid_shape) + _expanded_too_soon(spec)
        self._last = [
            _same_for_all(label) for label in blind if grid.wordings or (is_graded and grid.size > grid.samples)
        ]
        self._last += _hidden_column(grid, [spec.template, *grid.wordings])
        self._used = used
        self._odd_names = [name for name in grid.columns if isinstance(name, str) and name and not name.isidentifier()]
        self._unexpanded: Counter[str] = Counter()
        self._impossible_answers: list[str] = []
        self._empty: Counter[Any] = Counter()
        self._with_pictures: set[Any] = set()

    def add(self, row: SweepRow) -> None:
        """Note a row that is about to be sent."""
        # A value is never expanded a second time, so a name in braces reaches the model as it is.
        if "{" in (sent := f"{row.asked_with['system']}\n{row.prompt}"):
            self._unexpanded.update(mentions.left_in_braces(sent, self._grid.variables(row.inputs.row)))
            self._unexpanded.update(name for name in self._odd_names if f"{{{name}}}" in sent)
        if row.examples and ((options := options_of(row.reply)).among or options.choice):
            others = {*row.examples[1::2]}.difference(options.among, options.choice)
            self._impossible_answers = sorted({*self._impossible_answers, *others})[:3]
        for column in self._used:
            if (cell := row.inputs.row.get(column)) is None:
                self._empty[column] += 1
            elif row.images and holds_picture(cell):
                self._with_pictures.add(column)

    @property
    def warnings(self) -> list[str]:
        unexpanded = [
            f"In {plural(count, 'row')}, the model is sent the name {name} in braces, and not its value. "
            f"Write {{{{ {spelt(name)} }}}} in the template itself, and give wordings to compare with --prompts."
            for name, count in sorted(dict(self._unexpanded).items())
        ]
        without_images = [
            f"In {plural(self._empty[column], 'row')}, {column} is empty, so the model is asked without that image."
            for column in sorted(self._with_pictures.copy(), key=str)
            if self._empty[column]
        ]
        impossible = [
            f"Examples have answers that the model cannot give, such as {clip(', '.join(map(repr, answers)), 200)}. "
            "Make --answer spell them as the choices do."
            for answers in filter(None, [self._impossible_answers])
        ]
        return self._first + unexpanded + without_images + impossible + self._last


def used_columns(spec: SweepSpec) -> set[Any]:
    """Those that the templates and the checks name. Raises ChatError if there are prompts that nothing sends."""

    def mentioned(templates: list[str]) -> set[Any]:
        return set().union(*(mentions.in_template(template, spec.grid.columns) for template in templates))

    names = mentioned([text for name, texts in spec.source.items() if name not in _NOT_FOR_A_ROW for text in texts])
    if spec.grid.has_prompts and PROMPT not in names:
        raise ChatError(
            "Nothing uses {{ prompt }}, so every one of the prompts would send the same. "
            "Put it in the message or in an option, or leave the message empty."
        )
    inner = mentioned(list(spec.grid.wordings)) | spec.names_in_checks | spec.fields
    if PROMPT in inner and PROMPT in spec.grid.renamed:
        names.add(spec.grid.renamed[PROMPT])
    return (names | inner) & set(spec.grid.columns)


def sent_columns(spec: SweepSpec) -> set[Any] | None:
    """The columns that the message and the options read, or None if one of them reads whole rows."""
    sources = {name: texts for name, texts in spec.source.items() if name not in (*_NOT_FOR_A_ROW, "expect", "score")}
    templates = [*spec.grid.wordings, *itertools.chain(*sources.values())]
    if any(mentions.uses_whole_row(each) or mentions.computes_a_column(each) for each in templates):
        return None
    in_code = {word for flag in _CODE_FLAGS for text in sources.get(flag, ()) for word in re.findall(r"\w+", text)}
    return in_code.union(spec.fields, *(mentions.in_template(template, []) for template in templates))


def _expanded_too_soon(spec: SweepSpec) -> list[str]:
    """Warnings of wordings typed into --each, whose braces took a notebook's variable in place of the row's."""
    names = set().union(*map(names_in, spec.source.get("each", [])))
    return [
        f"{{{{ {name} }}}} in --each is the notebook's variable, and not each row's. "
        "Give wordings to compare with --prompts."
        for name in spec.grid.columns
        if name in names
    ]


def _hidden_column(grid: Grid, templates: list[str]) -> list[str]:
    """A warning where `{{ row }}` was surely meant as the column of that name, and sends the whole row instead."""
    if grid.hides_row_column and any(re.search(r"\{\{-?\s*row\s*-?\}\}", template) for template in templates):
        return ['{{ row }} is the whole row, with every column. For the column of that name, write {{ row["row"] }}.']
    return []


def _prompts_without_data(spec: SweepSpec, data: set[Any]) -> list[Any]:
    """The label of each wording that sends none of the data. With no wordings, the body has the label None."""
    not_sent = (*_NOT_FOR_A_ROW, "expect", "score", *["template"] * ("raw" in spec.source))
    shared = spec.fields
    for name, texts in spec.source.items():
        for text in texts if name not in not_sent else ():
            shared |= set(re.findall(r"\w+", text)) if name in _CODE_FLAGS else names_in(text)

    def uses_data(wording: str) -> bool:
        names: set[Any] = names_in(wording)
        names |= {spec.grid.renamed.get(PROMPT)} if PROMPT in names else set()
        return not (data | {"row"}).isdisjoint(names | shared)

    labels = spec.grid.wordings or {"": None}
    return [label for wording, label in labels.items() if not uses_data(wording)]


def _same_for_all(label: Any) -> str:
    prompt = "The prompt" if label is None else f"The prompt {label!r:.60}"
    return (
        f"{prompt} uses none of the row's variables, so it asks the same of every row. "
        "An f-string turns {{ name }} into { name }, so build a wording with + instead."
    )


def _unused_table_error(columns: list[Any]) -> ChatError:
    example = spelt(next((column for column in columns if isinstance(column, str)), columns[0]))
    return ChatError(
        "Neither the prompt nor an option uses the table, so every row would be asked the same and the score would "
        f"mean nothing. Its columns are {listed(columns)}. Put one in the message, in double "
        f"braces, as in {{{{ {example} }}}}. An f-string leaves only single braces, so build a prompt with + instead."
    )
