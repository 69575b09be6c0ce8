"""Finding, for each row of a sweep, the row of an earlier sweep that had the same input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_notebook.formatting import clip, plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import PREVIOUS, Combination
from mlx_notebook.sweeps.inputs.values import as_text, content_key
from mlx_notebook.sweeps.rows.ledger import Indexes, hash_of, occurrences
from mlx_notebook.sweeps.rows.row import RESULT_COLUMNS
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows

Keys = np.ndarray[Any, np.dtype[np.uint64]]  # a hash for each row


@dataclass(frozen=True)
class MatchedRows:
    before: Indexes
    after: Indexes  # each is the partner of the row at the same place in `before`
    ignored_columns: list[str]  # the inputs that had no part in the matching
    unmatched: int = 0  # the rows of either side that have no partner


def match_rows(
    before: SweepRows, after: SweepRows, chosen: tuple[Indexes, Indexes] | None, on: list[Any] | None
) -> MatchedRows:
    """Match rows in any order, on the inputs that both sweeps have. It raises rather than guess.

    Unless the rows of one variant are `chosen` on each side, variants must match too. Every row needs a partner,
    unless it is told which columns to match `on`.
    """
    runs, rows = (before, after), chosen or (np.arange(before.size), np.arange(after.size))
    by_variant = not chosen and any(len(run.outline.variants) > 1 for run in runs)
    names = [_variant_hashes(run) * np.uint64(by_variant) for run in runs]
    if set(names[0].tolist()) != set(names[1].tolist()):
        raise ChatError(
            "The two sweeps have different variants, so their rows do not pair up. "
            "Give each a single variant, or both the same ones, or choose one of each with variants=."
        )

    def keys(of: Callable[[SweepRows], Keys]) -> list[Keys]:
        return [(of(run) ^ hashes[run.ledger.variant])[at] for run, hashes, at in zip(runs, names, rows, strict=True)]

    if on is None and (partners := _matched(*keys(SweepRows.contents))) is not None:
        return MatchedRows(rows[0][partners], rows[1], [])

    shared = _shared_columns(before, after) if on is None else _checked_columns(runs, on)
    ignored = list(dict.fromkeys(str(name) for run in runs for name in input_columns(run) if name not in shared))
    old, new = keys(lambda run: _contents(run, shared))
    if on is None and _matched(old, new) is None:
        raise ChatError(_different_inputs(runs, rows, old, new, shared))
    # An index that only counts rows on both sides says nothing of which row is which, as a table may be shuffled.
    if before.index_names or after.index_names:
        labelled = keys(lambda run: _contents(run, shared) ^ _keys(run, _index_key))
        old, new = (old, new) if _matched(*labelled) is None else labelled
    # Where the rows under one key are all alike on one side, it does not matter which of them is taken.
    mixed = [_mixed_keys(run.contents()[at], each) for run, at, each in zip(runs, rows, (old, new), strict=True)]
    if len(np.intersect1d(mixed[0], mixed[1])):
        which = "" if on else "the columns that both sweeps have: "
        raise ChatError(
            f"Some rows cannot be told apart by {which}{_listed(shared)}. "
            "Give both tables a column or an index that identifies each row."
        )
    _, in_old, in_new = np.intersect1d(_numbered(old), _numbered(new), assume_unique=True, return_indices=True)
    if not len(in_new):
        raise ChatError(f"No row has the same {_listed(shared)} in both sweeps. Pair them on another column.")
    order, unmatched = np.argsort(in_new), len(old) + len(new) - 2 * len(in_new)
    return MatchedRows(rows[0][in_old[order]], rows[1][in_new[order]], [] if on else ignored, unmatched)


def _index_key(inputs: Combination) -> str:
    return content_key({"index": inputs.frame_index})


def _numbered(keys: Keys) -> Keys:
    """Each repeat of a key becomes a key of its own, so that repeats pair up in order."""
    return keys + occurrences(keys).astype(np.uint64)


def _checked_columns(runs: Sequence[SweepRows], on: list[Any]) -> list[Any]:
    both = [column for column in input_columns(runs[1]) if column in input_columns(runs[0])]
    if not on or any(column not in both for column in on):
        raise ChatError(f"on takes columns that both sweeps have, and got {on!r:.100}. They are {_listed(both)}.")
    return on


def _variant_hashes(run: SweepRows) -> Keys:
    variants = run.outline.variants.values()
    texts = (sorted((str(column), as_text(value)) for column, value in labels.items()) for labels in variants)
    return np.fromiter(map(hash_of, texts), np.uint64)


def input_columns(run: SweepRows) -> list[Any]:
    """The columns of the data, which leaves out the variants and an earlier sweep's replies."""
    others = [*run.outline.variant_columns, *[PREVIOUS] * run.has_previous]
    return [column for column in run.columns if column not in others]


def _shared_columns(before: SweepRows, after: SweepRows) -> list[Any]:
    """The columns to match on. It raises if they cannot show that the two sweeps had the same inputs."""
    old, new = input_columns(before), input_columns(after)
    both = [column for column in new if column in old]
    if not both:
        raise ChatError("The two sweeps have no input column in common. Run both on the same table.")
    only_old = [column for column in old if column not in both and column in before.used_columns]
    only_new = [column for column in new if column not in both and column in after.used_columns]
    if only_old and only_new:
        raise ChatError(
            f"The two sweeps use different inputs: only the earlier one has {_listed(only_old)}, and only this one "
            f"has {_listed(only_new)}. Run both on a table that has all of those."
        )
    # People copy results into their table after each sweep, so such a column changes while the inputs do not.
    used = before.used_columns | after.used_columns
    return [column for column in both if column in used or column not in RESULT_COLUMNS] or both


def _keys(run: SweepRows, key: Callable[[Combination], object]) -> Keys:
    return np.fromiter((hash_of(key(run.inputs(index))) for index in range(run.size)), np.uint64, run.size)


def _contents(run: SweepRows, columns: list[Any]) -> Keys:
    return _keys(run, lambda inputs: content_key({column: inputs.row[column] for column in columns}))


def _matched(old: Keys, new: Keys) -> Indexes | None:
    """For each new key, the place of the equal old one. Repeats pair up in order. None unless all have partners."""
    old_order, new_order = np.argsort(old, kind="stable"), np.argsort(new, kind="stable")
    if not np.array_equal(old[old_order], new[new_order]):
        return None
    partners = np.empty_like(old_order)
    partners[new_order] = old_order
    return partners


def _mixed_keys(contents: Keys, keys: Keys) -> Keys:
    """The keys that rows with different inputs have in common."""
    different = np.unique(np.stack([keys, contents]), axis=1)[0]
    return np.asarray(different[1:][different[1:] == different[:-1]])


def _different_inputs(
    runs: Sequence[SweepRows], rows: Sequence[Indexes], old: Keys, new: Keys, columns: list[Any]
) -> str:
    old, new = _numbered(old), _numbered(new)
    only_old, only_new = rows[0][~np.isin(old, new)], rows[1][~np.isin(new, old)]
    labels = (runs[1].inputs(int(only_new[0])) if len(only_new) else runs[0].inputs(int(only_old[0]))).labels
    cells = [f"{column}={as_text(labels[column])!r}" for column in columns]
    return (
        f"The two sweeps have different inputs: {plural(len(only_old), 'row')} only in the earlier one and "
        f"{len(only_new):,} only in this one, such as {clip(', '.join(cells), 200)}. Run both on the same rows, "
        "or name the columns that identify a row with on=."
    )


def _listed(columns: list[Any]) -> str:
    return clip(", ".join(map(str, columns)), 200)
