"""Making a frozen prompt of one variant of a sweep. It is held against what that sweep really sent."""

import contextvars
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from jinja2 import nodes

from mlx_notebook.chat.options.resolution import checked, for_turn, main_name, resolve
from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.chat.templating.expressions import Variables
from mlx_notebook.chat.templating.including import MAX_NOTED_FILES, included_names, included_so_far
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.chat.templating.render import is_template, names_in, parse, render
from mlx_notebook.chat.values.confinement import Included
from mlx_notebook.chat.values.lookups import listener
from mlx_notebook.chat.values.pictures import read_picture
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.grid import PROMPT, VariantKey
from mlx_notebook.sweeps.inputs.values import Cells
from mlx_notebook.sweeps.prompts.example_table import read_through_row
from mlx_notebook.sweeps.prompts.examples import Choice, ExampleOptions
from mlx_notebook.sweeps.prompts.frozen import MAY_VARY, FrozenPrompt
from mlx_notebook.sweeps.prompts.held_values import held_values
from mlx_notebook.sweeps.prompts.uses import Use, uses_in
from mlx_notebook.sweeps.prompts.wording import Wording
from mlx_notebook.sweeps.rows.ledger import Indexes
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.settings import earlier_messages, settings_of
from mlx_notebook.sweeps.running.run import SweepRun

ROWS_CHECKED = 100


def freeze(run: SweepRun, key: VariantKey) -> FrozenPrompt:
    """The run has ended. Raises ChatError, which names what a frozen prompt cannot hold."""
    with run.maker.holding_files():
        context = contextvars.copy_context()
        context.run(listener.set, None)
        return context.run(_freeze, run, key)


def _freeze(run: SweepRun, key: VariantKey) -> FrozenPrompt:
    spec, rows = run.maker.spec, _some_rows(run, key)
    if names := rows[0].conversation.tool_names:
        raise ChatError(
            f"The sweep has the tools {', '.join(names)}, and a Prompt holds no code. "
            "Freeze a sweep without them, and give them to Prompt.load as tools=."
        )
    if "calibrate" in spec.source and key not in run.offsets:
        raise ChatError("This variant was stopped before it was calibrated. Run the sweep again.")
    options = settings_of(rows[0]) | ({"seed": "random"} if run.traits.has_random_seed else {})
    if spec.using:
        prompt = spec.using.with_options({name: options[name] for name in spec.options.values if name in options})
    else:
        prompt = _from_templates(run, key, rows, options)
    for row in rows:
        _check(prompt, row)
    return prompt


def _indexes(run: SweepRun, key: VariantKey) -> Indexes:
    """The rows of a variant that ran, with only the first sample of each."""
    places = np.flatnonzero((run.ledger.variant == list(run.outline.variants).index(key)) & run.ledger.ran)
    return places[places % run.samples == 0]


def _some_rows(run: SweepRun, key: VariantKey) -> list[SweepRow]:
    """Rows that were sent, spread over the variant."""
    places = _indexes(run, key)
    spread = places[:: max(len(places) // ROWS_CHECKED, 1)].tolist()
    if not (rows := [row for row in map(run.row, spread) if row.question]):
        raise ChatError("No row of this variant was run, so there is nothing to freeze. Run the sweep again.")
    return rows


def _from_templates(run: SweepRun, key: VariantKey, rows: list[SweepRow], options: dict[str, Any]) -> FrozenPrompt:
    maker, inputs = run.maker, rows[0].inputs
    spec, composed = maker.spec, maker.compose(inputs)
    data = [name for name in inputs.row if name not in run.outline.variant_columns or name in spec.grid.renamed]
    row_names = {*data, "row", *[PROMPT] * (inputs.template is not None)}
    templates = _as_templates(spec.options.split(row_names, calls_vary=False)[0])
    wording = Wording(spec.template, templates, inputs.template)
    all_inputs = (run.inputs(index).row for index in _indexes(run, key).tolist())
    named = wording.mentions(data, templates) | _computed_columns(wording, all_inputs, composed.variables)
    uses = uses_in(wording.texts, templates.texts)
    examples = _examples(run, composed.choice, wording, uses, data, composed.variables)
    if (images := composed.given.get("images")) and "images" not in templates.values:
        options["images"] = images
    return FrozenPrompt(
        template=spec.template,
        fields=(fields := [name for name in data if name in named]),
        options=checked({name: value for name, value in options.items() if name not in templates.values}),
        wording=inputs.template,
        is_raw=templates.is_raw,
        option_templates=dict(templates.values),
        values=held_values(composed.variables, [use for use in uses if use.path[0] not in row_names]),
        included=_included(maker.included[key], [*wording.texts, *templates.texts], fields),
        messages=earlier_messages(rows[0]),
        examples=examples,
        offsets=dict(run.offsets.get(key, {})),
        was_remote="base_url" in options,
    )


def _computed_columns(wording: Wording, rows: Iterable[Cells], variables: Variables) -> set[Any]:
    """Those that any of the rows reads as `row[name]`."""
    if not any(map(mentions.computes_a_column, wording.texts)):
        return set()
    return set().union(*(read_through_row(wording.render, row, variables) for row in rows))


def _as_templates(varying: OptionTemplates) -> OptionTemplates:
    """The options as Python would give them, since in a cell some are code."""
    values = {main_name(name): value for name, value in varying.values.items()}
    if names := values.keys() - MAY_VARY:
        raise ChatError(
            f"Each row has its own {min(names)}, and a Prompt holds only one. Sweep with one, and freeze that."
        )
    if varying.are_flags and "images" in values:
        values["images"] = [text if is_template(text) else f"{{{{ {text} }}}}" for text in values["images"]]
    return OptionTemplates(values, is_raw=varying.is_raw)


def _examples(
    run: SweepRun, choice: Choice | None, wording: Wording, uses: list[Use], data: list[Any], variables: Variables
) -> ExampleOptions | None:
    """The rows that can be chosen, each with what the message reads of it, and its answer as text."""
    if not (written := run.maker.spec.examples):
        return None
    draws = written.shots is not None and not (choice and choice.is_nearest)
    choosing = written.names_in_choice | (names_in(str(wording.options.values.get("seed"))) if draws else set())
    if own := choosing.intersection([*data, "row"]):
        raise ChatError(f"Each row's `{min(own)}` chooses its examples, and a Prompt has one set. Sweep with one.")
    if not choice:
        return None
    table = choice.table
    places = range(table.examples.rows.size) if choice.is_nearest else list(choice.shared)
    computed = _computed_columns(wording, map(table.examples.rows.at, places), variables)
    columns = [name for name in table.examples.rows.columns or () if name in table.message_columns or name in computed]
    uses = [Use(use.path[1:], use.need) if use.path[0] == "row" and use.path[1:] else use for use in uses]
    uses += [Use((name,), "all") for name in columns if not any(use.path[0] == name for use in uses)]
    answer = lone[1] if (lone := re.fullmatch(r"{{ *(\w+) *}}", written.answer)) else "answer"
    while answer in columns or any(use.path[0] == answer for use in uses):
        answer += "_text"

    def held(at: int) -> Cells:
        row = table.examples.rows.at(at)
        cells = {name: read_picture(row[name]) if name in table.image_columns else row[name] for name in columns}
        return held_values(cells, uses) | {answer: table.exchange(at)[1].text}

    shots = choice.shots if choice.is_nearest else None
    return ExampleOptions(list(map(held, places)), f"{{{{ {answer} }}}}", shots, choice.is_nearest)


def _included(so_far: Included, texts: list[str], fields: list[Any]) -> Included:
    names = [name for text in filter(is_template, texts) for name in included_names(parse(text))]
    variables = {
        each.name for name in names for each in (name, *name.find_all(nodes.Name)) if isinstance(each, nodes.Name)
    }
    if len(so_far) > MAX_NOTED_FILES or variables.intersection([*fields, "row"]):
        raise ChatError("Each row includes its own file, and a Prompt reads none. Put their texts in a column.")
    included_so_far.set(included := dict(so_far) if names else {})
    # A file that is named outright may be in a branch that no row of the sweep took.
    for name in (name.value for name in names if isinstance(name, nodes.Const)):
        with suppress(ChatError):
            render("{% include name %}", {"name": name})
    return included


def _check(prompt: FrozenPrompt, row: SweepRow) -> None:
    remedy = "Put what it needs in columns, or in variables that hold text, numbers, lists or dicts, and sweep again."
    try:
        composed = prompt.compose(row.inputs.row)
        settings = for_turn(prompt.conversation.settings({}), composed.given)
    except ChatError as error:
        raise ChatError(
            f"A Prompt's template runs in a sandbox, over plain lists and dicts, and fails there. {error} {remedy}"
        ) from None
    options = resolve(settings).options
    options = replace(options, seed=row.reply.seed) if settings["seed"] == "random" else options
    same = {
        "conversation": prompt.messages == earlier_messages(row),
        "model": settings["model"] == row.reply.model,
        "system prompt": settings["system"] == settings_of(row).get("system", ""),
        "message": composed.messages == (row.question,),
        "examples": [message.shown for message in composed.examples.messages] == row.examples,
        "options": options_of(row.reply) == options,
    }
    if name := next((name for name, is_same in same.items() if not is_same), None):
        advice = "Rows that continue different conversations cannot share one." if name == "conversation" else remedy
        raise ChatError(f"A Prompt would not give row {row.index} the {name} that it was sent with. {advice}")
