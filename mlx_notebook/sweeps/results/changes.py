"""What differs between the two sides of a comparison: the words of the prompt, the model, the options."""

from collections.abc import Iterable
from typing import Any

from mlx_notebook.chat.schemas.reading import ReadSchema
from mlx_notebook.formatting import clip, word_changes
from mlx_notebook.sweeps.inputs.grid import ONLY_THE_PROMPT, PROMPT
from mlx_notebook.sweeps.rows.row import SweepRow
from mlx_notebook.sweeps.rows.settings import earlier_messages, settings_of
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

Changes = dict[str, tuple[Any, Any]]  # each with its value before and after, or None where it was not given
SHORT_CHARACTERS = 60


def changes_between(before: SweepRows, after: SweepRows, pairs: Iterable[tuple[int, int]]) -> Changes:
    """Each change as the first of these pairs of rows has it."""
    changes: Changes = {}
    for rows in ((before.row(old), after.row(new)) for old, new in pairs):
        if all(row.question for row in rows):
            old, new = (_as_written(run, row) for run, row in zip((before, after), rows, strict=True))
            if old["prompt"] == new["prompt"]:  # A variable or an included file may have changed all the same.
                old["prompt"], new["prompt"] = (row.prompt for row in rows)
            if old["examples"] == new["examples"] and rows[0].examples != rows[1].examples:
                # A new prompt explains new messages, so then only their answers are news.
                part = 1 if old["prompt"] != new["prompt"] or rows[0].examples[::2] == rows[1].examples[::2] else 0
                name = "examples' answers" if part else "examples' messages"
                old[name], new[name] = ("\n".join(row.examples[part::2]) for row in rows)
            changes = differences(old | asked_with(rows[0]), new | asked_with(rows[1])) | changes
    return changes


def differences(old: dict[str, Any], new: dict[str, Any]) -> Changes:
    return {name: (old.get(name), new.get(name)) for name in new | old if old.get(name) != new.get(name)}


def asked_with(row: SweepRow) -> dict[str, Any]:
    """All that went into its request besides its message and its examples. A server's address is left out."""
    settings = {name: each.text if isinstance(each, ReadSchema) else each for name, each in settings_of(row).items()}
    earlier = "\n".join(f"{message.role}: {message.shown}" for message in earlier_messages(row))
    settings |= {"base_url": None, "api_key_env": None, "on a server": row.feed.is_remote or None}
    return settings | {"conversation": earlier or None, "tools": row.conversation.tool_names or None}


def is_prose(name: str, old: Any, new: Any) -> bool:
    """Whether a change is better shown by the words that differ than by its two values."""
    are_texts = isinstance(old, str) and isinstance(new, str) and name != "model"
    return are_texts and (name == "prompt" or len(old + new) > SHORT_CHARACTERS)


def in_words(name: str, old: Any, new: Any) -> str:
    if is_prose(name, old, new):
        edits = (f"{a + out + b!r} → {a + put + b!r}" for a, out, put, b in word_changes(old, new))
        return clip(f"{name}: {'; '.join(edits)}", 600)
    old, new = ("not given" if each is None else clip(repr(each), 200) for each in (old, new))
    return f"{name}: {old} → {new}"


def _as_written(run: SweepRows, row: SweepRow) -> dict[str, Any]:
    source, columns = run.outline.source, run.outline.variant_columns
    template = source["template"][0]
    # An earlier sweep's prompts are variants here too, but their words are not in this one's source.
    if PROMPT in columns and (at := row.inputs.variant_key[columns.index(PROMPT)]) < len(source.get("prompts", [])):
        template = template.replace(ONLY_THE_PROMPT, source["prompts"][at])
    examples = f"{len(row.examples) // 2} {'nearest' if row.has_nearest else 'shared'}" if row.examples else None
    check, offsets = ("\n".join(source.get(name, [])) or None for name in ("expect", "offsets"))
    written = {"check": check, "offsets": offsets}
    return {"prompt": template, "examples": examples, "calibrate": "calibrate" in source or None, **written}
