"""Making a frozen prompt of one variant of a sweep. It is held against what that sweep really sent."""

import contextvars
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mlx_notebook.chat.options.resolution import checked, for_turn, main_name, resolve
from mlx_notebook.chat.replies.reply import options_of
from mlx_notebook.chat.templating.including import MAX_NOTED_FILES, included_so_far
from mlx_notebook.chat.templating.options import OptionTemplates
from mlx_notebook.chat.templating.render import is_template, names_in, render
from mlx_notebook.chat.values.confinement import Included
from mlx_notebook.chat.values.lookups import listener
from mlx_notebook.chat.values.pictures import read_picture
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import PROMPT, VariantKey
from mlx_notebook.sweeps.prompts.example_table import read_through_row
from mlx_notebook.sweeps.prompts.examples import ExampleOptions
from mlx_notebook.sweeps.prompts.frozen import MAY_VARY, FrozenPrompt
from mlx_notebook.sweeps.prompts.held_values import held_values, uses_in
from mlx_notebook.sweeps.prompts.wording import Wording
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.settings import earlier_messages, settings_of
from mlx_notebook.sweeps.rows.value_json import decode, encode
from mlx_notebook.sweeps.running.run import SweepRun

ROWS_CHECKED = 100
_INCLUDE = re.compile(r"\{%-?\s*include\s(.*?)%\}", re.DOTALL)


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


def _some_rows(run: SweepRun, key: VariantKey) -> list[SweepRow]:
    """Rows that were sent, spread over the variant, with only the first sample of each."""
    number = list(run.outline.variants).index(key)
    places = np.flatnonzero((run.ledger.variant == number) & run.ledger.ran)
    places = places[places % run.samples == 0]
    spread = places[:: max(len(places) // ROWS_CHECKED, 1)].tolist()
    if not (rows := [row for row in map(run.row, spread) if row.question]):
        raise ChatError("No row of this variant was run, so there is nothing to freeze. Run the sweep again.")
    return rows


def _from_templates(run: SweepRun, key: VariantKey, rows: list[SweepRow], options: dict[str, Any]) -> FrozenPrompt:
    maker, inputs = run.maker, rows[0].inputs
    spec, composed = maker.spec, maker.compose(inputs)
    data = [name for name in inputs.row if name not in run.outline.variant_columns or name in spec.grid.renamed]
    varying, _ = spec.options.split({*data, "row", *[PROMPT] * (inputs.template is not None)}, calls_vary=False)
    wording = Wording(spec.template, templates := _as_templates(varying), inputs.template)
    named = wording.mentions(data, templates)
    for row in rows if "row" in named else ():
        named |= read_through_row(wording.render, row.inputs.row, composed.variables)
    fields = [name for name in data if name in named]
    examples = _examples(run, composed.choice, data)
    texts = [*[spec.template] * (not templates.is_raw), inputs.template or "", examples.answer if examples else ""]
    own = {"row", *data, *(examples.table[0] if examples else ()), *[PROMPT] * (inputs.template is not None)}
    # In the row's own message, a name that the examples have as a column may still be a variable of the notebook's.
    uses = [use for use in uses_in(texts, templates.texts) if use.path[0] not in own - (named - {*data, "row", PROMPT})]
    if (images := composed.given.get("images")) and "images" not in templates.values:
        options["images"] = images
    return FrozenPrompt(
        spec.template,
        fields,
        checked({name: value for name, value in options.items() if name not in templates.values}),
        inputs.template,
        templates.is_raw,
        dict(templates.values),
        held_values(composed.variables, uses),
        _included(maker.included[key], [*texts, *templates.texts], fields, run.outline.slots // run.samples),
        earlier_messages(rows[0]),
        examples,
        dict(run.offsets.get(key, {})),
        was_remote="base_url" in options,
    )


def _as_templates(varying: OptionTemplates) -> OptionTemplates:
    """The options as Python would give them, since in a cell some are code."""
    values = {main_name(name): value for name, value in varying.values.items()}
    for name in values.keys() - MAY_VARY:
        raise ChatError(f"Each row has its own {name}, and a Prompt holds only one. Sweep with one, and freeze that.")
    if varying.are_flags and "images" in values:
        values["images"] = [text if is_template(text) else f"{{{{ {text} }}}}" for text in values["images"]]
    return OptionTemplates(values, is_raw=varying.is_raw)


def _examples(run: SweepRun, choice: Any, data: list[Any]) -> ExampleOptions | None:
    """With only the rows that can be chosen, and the columns in use."""
    if not (written := run.maker.spec.examples):
        return None
    if own := written.names_in_choice.intersection([*data, "row"]):
        raise ChatError(f"Each row's `{min(own)}` chooses its examples, and a Prompt has one table. Sweep with one.")
    if not choice:
        return None
    table, lost = choice.table, set[str]()
    places = range(table.examples.rows.size) if choice.is_nearest else choice.shared
    rows = [
        {name: read_picture(row[name]) if name in table.image_columns else row[name] for name in table.columns_used}
        for row in map(table.examples.rows.at, places)
    ]
    rows = decode(encode(rows, lost))
    return ExampleOptions(rows, written.answer, choice.shots if choice.is_nearest else None, choice.is_nearest)


def _included(so_far: Included, texts: list[str], fields: list[Any], inputs: int) -> Included:
    tags = [tag for text in texts for tag in _INCLUDE.findall(text)]
    by_field = any(names_in(f"{{% include {tag} %}}").intersection([*fields, "row"]) for tag in tags)
    if len(so_far) > MAX_NOTED_FILES or (by_field and len(so_far) >= inputs):
        raise ChatError("Each row includes its own file, and a Prompt reads none. Put their texts in a column.")
    included_so_far.set(included := dict(so_far))
    # A file that is named outright may be in a branch that no row of the sweep took.
    for name in re.findall(r"""^\s*["']([^"']+)["']\s*-?$""", "\n".join(tags), re.MULTILINE):
        with suppress(ChatError):
            render("{% include name %}", {"name": name})
    return included


def _check(prompt: FrozenPrompt, row: SweepRow) -> None:
    remedy = "Put what it needs in columns, or in variables that hold text, numbers, lists or dicts, and sweep again."
    try:
        composed = prompt.compose(row.inputs.row)
        settings = for_turn(prompt.conversation.settings({}), composed.given)
    except ChatError as error:
        raise ChatError(f"A Prompt's template runs in a sandbox, and fails there. {error} {remedy}") from None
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
    for name in (name for name, is_same in same.items() if not is_same):
        advice = "Rows that continue different conversations cannot share one." if name == "conversation" else remedy
        raise ChatError(f"A Prompt would not give row {row.index} the {name} that it was sent with. {advice}")
