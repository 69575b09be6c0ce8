"""Finding, for each row of a sweep, the row of an earlier sweep that had the same input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_notebook.formatting import clip, plural
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import PREVIOUS, Combination
from mlx_notebook.sweeps.inputs.values import as_text, content_key
from mlx_notebook.sweeps.rows.ledger import Indexes, hash_of, occurrences
from mlx_notebook.sweeps.rows.sweep_rows import SweepRows
from mlx_notebook.sweeps.running.grading import RESULT_COLUMNS

Keys = np.ndarray[Any, np.dtype[np.uint64]]  # a hash for each row


@dataclass(frozen=True)
class MatchedRows:
    partners: Indexes  # for each row of the later sweep, its row of the earlier one
    ignored_columns: list[str]  # the inputs that had no part in the matching


def match_rows(before: SweepRows, after: SweepRows, by_variant: bool) -> MatchedRows:
    """Match every row of both sweeps, in any order, on the inputs that both have. It raises rather than guess."""
    runs = before, after
    names = [_variant_hashes(run) * np.uint64(by_variant) for run in runs]
    if set(names[0].tolist()) != set(names[1].tolist()):
        raise ChatError(
            "The two sweeps have different variants, so their rows do not pair up. "
            "Give each a single variant, or both the same ones."
        )
    variants = [hashes[run.ledger.variant] for run, hashes in zip(runs, names, strict=True)]
    if (partners := _matched(before.contents() ^ variants[0], after.contents() ^ variants[1])) is not None:
        return MatchedRows(partners, [])

    shared = _shared_columns(before, after)
    ignored = list(dict.fromkeys(str(name) for run in runs for name in _input_columns(run) if name not in shared))
    old, new = (_contents(run, shared) ^ variant for run, variant in zip(runs, variants, strict=True))
    if (partners := _matched(old, new)) is None:
        raise ChatError(_different_inputs(before, after, old, new, shared))

    # An index that only counts rows on both sides says nothing of which row is which, as a table may be shuffled.
    if before.index_names or after.index_names:
        labels = [_keys(run, lambda inputs: content_key({"index": inputs.frame_index})) for run in runs]
        if (by_index := _matched(old ^ labels[0], new ^ labels[1])) is not None:
            partners, old, new = by_index, old ^ labels[0], new ^ labels[1]
    # Where the rows under one key are all alike on one side, it does not matter which of them is taken.
    if len(np.intersect1d(_mixed_keys(before, old), _mixed_keys(after, new))):
        raise ChatError(
            f"Some rows cannot be told apart by the columns that both sweeps have: {_listed(shared)}. "
            "Give both tables a column or an index that identifies each row."
        )
    return MatchedRows(partners, ignored)


def _variant_hashes(run: SweepRows) -> Keys:
    variants = run.outline.variants.values()
    texts = (sorted((str(column), as_text(value)) for column, value in labels.items()) for labels in variants)
    return np.fromiter(map(hash_of, texts), np.uint64)


def _input_columns(run: SweepRows) -> list[Any]:
    """The columns of the data, which leaves out the variants and an earlier sweep's replies."""
    others = [*run.outline.variant_columns, *[PREVIOUS] * run.has_previous]
    return [column for column in run.columns if column not in others]


def _shared_columns(before: SweepRows, after: SweepRows) -> list[Any]:
    """The columns to match on. It raises if they cannot show that the two sweeps had the same inputs."""
    old, new = _input_columns(before), _input_columns(after)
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


def _mixed_keys(run: SweepRows, keys: Keys) -> Keys:
    """The keys that rows with different inputs have in common."""
    different = np.unique(np.stack([keys, run.contents()]), axis=1)[0]
    return np.asarray(different[1:][different[1:] == different[:-1]])


def _different_inputs(before: SweepRows, after: SweepRows, old: Keys, new: Keys, columns: list[Any]) -> str:
    old, new = (keys + occurrences(keys).astype(np.uint64) for keys in (old, new))
    only_old, only_new = np.flatnonzero(~np.isin(old, new)), np.flatnonzero(~np.isin(new, old))
    labels = (after.inputs(int(only_new[0])) if len(only_new) else before.inputs(int(only_old[0]))).labels
    cells = [f"{column}={as_text(labels[column])!r}" for column in columns]
    return (
        f"The two sweeps have different inputs: {plural(len(only_old), 'row')} only in the earlier one and "
        f"{len(only_new):,} only in this one, such as {clip(', '.join(cells), 200)}. Run both on the same rows."
    )


def _listed(columns: list[Any]) -> str:
    return clip(", ".join(map(str, columns)), 200)
