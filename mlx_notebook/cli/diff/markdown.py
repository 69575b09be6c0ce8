"""What changed in one cell, as Markdown. Text from a user or a model goes only into code spans and code blocks."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlx_notebook.cli.diff.cells import Cell
from mlx_notebook.formatting import clip, inert, plural, word_changes
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs import mentions
from mlx_notebook.sweeps.inputs.values import as_text
from mlx_notebook.sweeps.results import figures
from mlx_notebook.sweeps.results.changes import Changes, changes_between, differences, is_prose
from mlx_notebook.sweeps.results.labels import Variants
from mlx_notebook.sweeps.results.matching import MatchedRows, input_columns, match_rows
from mlx_notebook.sweeps.results.pairs import PairedResult, paired_sides
from mlx_notebook.sweeps.results.summary import VariantSummary, summarise
from mlx_notebook.sweeps.rows.ledger import Indexes
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

MOST_ROWS, MOST_EDITS, MOST_ITEMS = 3, 3, 8  # of each kind of changed row, of one text, and of variants or replies
MOST_LINES = 6  # of one side of an edit
Blocks = list[str]  # of Markdown, with a blank line between them


def code(text: object, limit: int = 80) -> str:
    text = clip(re.sub(r"\s*[\n\u2028\u2029]\s*", " ⏎ ", inert(str(text)).strip()), limit) or "(empty)"
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def _ticks(text: str, least: int) -> str:
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", text)))


def edits(old: str, new: str) -> str:
    found = list(word_changes(old, new, context=8))
    lines = []
    for before, out, put, after in found[:MOST_EDITS]:
        for sign, middle in (("-", out), ("+", put)):
            changed = before.rpartition("\n")[2][-100:] + clip(middle, 300) + after.partition("\n")[0][:100]
            lines += [f"{sign} {line}" for line in changed.split("\n")[:MOST_LINES]]
    lines += [f"  and {plural(len(found) - MOST_EDITS, 'more change')}"] * (len(found) > MOST_EDITS)
    text = inert("\n".join(lines)) or "  It changes too far into the text to show."
    return f"{_ticks(text, 3)}diff\n{text}\n{_ticks(text, 3)}"


def cell_changes(old: Cell | None, new: Cell) -> Blocks:
    """With no `old`, it gives what a new cell comes to."""
    blocks = []
    for was, now in itertools.zip_longest(old.sweeps if old else [], new.sweeps):
        blocks += _sweep_changes(was, now) if now else ["A sweep was removed."]
    pairs = itertools.zip_longest(old.replies if old else [], new.replies)
    return blocks + _limited([found for was, now in pairs if (found := _reply_changes(was, now))], "reply")


def _limited(groups: list[Blocks], noun: str) -> Blocks:
    more = [f"Not shown: {len(groups) - MOST_ITEMS:,} more, each for a {noun}."] * (len(groups) > MOST_ITEMS)
    return [*itertools.chain(*groups[:MOST_ITEMS]), *more]


def _reply_changes(old: dict[str, Any] | None, new: dict[str, Any] | None) -> Blocks:
    if not (old and new):
        return [f"Reply: {code(new['reply'], 200)}"] if new else ["A reply was removed."]
    blocks = _setting_changes(differences(old["asked"], new["asked"]))
    if old["reply"] != new["reply"]:
        return [*blocks, f"The reply changed:\n{edits(old['reply'], new['reply'])}"]
    return blocks and [*blocks, "The reply is the same."]


def _setting_changes(changes: Changes) -> Blocks:
    blocks, short = [], []
    for name, (old, new) in changes.items():
        if is_prose(name, old, new):
            blocks.append(f"The {name} changed:\n{edits(old, new)}")
        else:
            short.append(f"- {name}: {' → '.join('not given' if each is None else code(each) for each in (old, new))}")
    return blocks + ["\n".join(short)] * bool(short)


def _sweep_changes(before: SweepRows | None, after: SweepRows) -> Blocks:
    old, new = (dict(_variants(run)) if run else {} for run in (before, after))
    if len(old) == len(new) == 1:  # It is the same variant, whatever it is called now.
        old = dict(zip(new, old.values(), strict=True))
    renamed = [name for name in old if name not in new], [name for name in new if name not in old]
    if len(renamed[0]) == len(renamed[1]) == 1:  # A wording in a list is named by its own words.
        old[renamed[1][0]] = old.pop(renamed[0][0])
    groups, said = [], set[str]()
    for name, (summary, rows) in new.items():
        label = f"{code(name)}: " * (len(new) > 1)
        if before and name in old:
            settings, results = _variant_changes(before, after, old[name], (summary, rows))
            groups.append(
                [block for block in settings if block not in said]
                + [label + each for each in results[:1]]
                + results[1:]
            )
            said.update(settings)
        else:
            groups.append([f"{label}{_figures(summary)}{', in a new variant' * bool(before)}."])
    groups += [[f"The variant {code(name)} was removed."] for name in old if name not in new]
    return _limited(list(filter(None, groups)), "variant")


def _variants(run: SweepRows) -> Iterator[tuple[str, tuple[VariantSummary, Indexes]]]:
    variants = Variants(run.outline.variants)
    for number, summary in enumerate(summarise(run)):
        yield variants.name(summary.key), (summary, np.flatnonzero(run.ledger.variant == number))


def _figures(summary: VariantSummary) -> str:
    rate = summary.pass_rate
    parts = (
        [f"{figures.percent(rate.mean)} passed ({round(rate.mean * rate.count):,} of {rate.count:,})"] if rate else []
    )
    parts += [f"mean {code(name)} {figures.number(score.mean)}" for name, score in summary.scores.items() if score]
    return ", ".join(parts) or plural(summary.rows, "row")


def _variant_changes(
    before: SweepRows, after: SweepRows, old: tuple[VariantSummary, Indexes], new: tuple[VariantSummary, Indexes]
) -> tuple[Blocks, Blocks]:
    """What changed in how it asks, and in its results."""
    was, now = _figures(old[0]), _figures(new[0])
    headline = f"**{was} → {now}.**" if was != now else f"{now}, as before."
    try:
        match = _paired_rows(before, after, (old[1], new[1]))
    except ChatError:
        settings = _setting_changes(changes_between(before, after, [(int(old[1][0]), int(new[1][0]))]))
        return settings, [f"{headline} The inputs differ, so its rows cannot be paired."]
    pairs = list(zip(match.before.tolist(), match.after.tolist(), strict=True))
    differs = before.ledger.reply[match.before] != after.ledger.reply[match.after]
    kinds = {"Changed": differs}
    if before.has_check and after.has_check and (result := _result(before, after, match)):
        change = after.ledger.passed[match.after].astype(int) - before.ledger.passed[match.before]
        if change.any():
            kinds = {"Broken": change < 0, "Fixed": change > 0}
            headline += f" It fixed {result.fixed:,} and broke {result.broken:,}. {result.verdict(result.p_value)}"
            if same := int((~differs & (change != 0)).sum()):
                headline += f" In {same:,} of those the reply is the same, so it is the check or a label that changed."
    if "Changed" in kinds and differs.any():
        headline += f" The reply changed in {int(differs.sum()):,} of {plural(len(pairs), 'row')}."
    if match.unmatched:
        gone, added = (len(side[1]) - len(pairs) for side in (old, new))
        headline += f" The table lost {plural(gone, 'row')} and gained {added:,}, where an edited row counts as both."
    places = {kind: np.flatnonzero(is_of_kind)[:MOST_ROWS].tolist() for kind, is_of_kind in kinds.items()}
    listed = [_row_line(kind, before, after, *pairs[at]) for kind in places for at in places[kind]]
    settings = _setting_changes(
        changes_between(before, after, [pairs[at] for at in (0, *itertools.chain(*places.values()))])
    )
    is_same = was == now and not (settings or listed or match.unmatched)
    return settings, [] if is_same else [headline, *["\n".join(listed)] * bool(listed)]


def _paired_rows(before: SweepRows, after: SweepRows, rows: tuple[Indexes, Indexes]) -> MatchedRows:
    """If the table has changed, rows go by the columns that both prompts send."""
    try:
        return match_rows(before, after, rows, None)
    except ChatError:
        return match_rows(before, after, rows, sorted({*_sent(after)} & {*_sent(before)}, key=str))


def _sent(run: SweepRows) -> list[Any]:
    templates = [*run.outline.source["template"], *run.outline.source.get("prompts", [])]
    named = set().union(*(mentions.in_template(template, run.columns) for template in templates))
    return [column for column in input_columns(run) if column in named]


def _result(before: SweepRows, after: SweepRows, match: MatchedRows) -> PairedResult | None:
    try:
        return paired_sides(before, after, match)
    except ChatError:  # No row ran on both sides.
        return None


def _row_line(kind: str, before: SweepRows, after: SweepRows, old: int, new: int) -> str:
    rows = before.row(old), after.row(new)
    columns = list(
        dict.fromkeys([*_sent(after), *(each for each in input_columns(after) if each in after.used_columns)])
    )
    inputs = " ".join(code(as_text(rows[1].inputs.labels[column]), 70) for column in columns[:2])
    replies = (code(f"[Error: {row.error}]" if row.error else row.reply.partial_text, 40) for row in rows)
    return f"- {kind}: {inputs}: {' → '.join(replies)}"
