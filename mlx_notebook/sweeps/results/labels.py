"""A sweep's inputs as text, and short labels that tell its variants apart."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_notebook.formatting import clip
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.sweeps.inputs.grid import VariantKey
from mlx_notebook.sweeps.inputs.values import Cells, as_text

LABEL_CHARACTERS = 32


def short_labels(texts: Sequence[str]) -> list[str]:
    """A different label of one line for each text.

    Texts that are short and differ are their own labels. Otherwise each label is a number, then the text from the
    word where it parts from the text most like it.
    """
    lines = [" ".join(text.split()) for text in texts]
    if len(set(lines)) == len(lines) and all(0 < len(line) <= LABEL_CHARACTERS for line in lines):
        return lines
    ordered = sorted(set(lines))
    shared = dict.fromkeys(lines, 0)
    for neighbours in zip(ordered, ordered[1:], strict=False):
        length = len(os.path.commonprefix(neighbours))
        shared |= {line: max(shared[line], length) for line in neighbours}
    return [f"#{number} {_excerpt(line, shared[line])}" for number, line in enumerate(lines, 1)]


def _excerpt(line: str, shared: int) -> str:
    """A piece of the line that shows what follows its first `shared` characters."""
    if len(line) <= LABEL_CHARACTERS or shared <= LABEL_CHARACTERS // 2:
        return clip(line, LABEL_CHARACTERS) or "(empty)"
    earliest = shared - LABEL_CHARACTERS // 2
    start = line.find(" ", earliest, shared) + 1 or earliest
    return clip(f"…{line[start:]}", LABEL_CHARACTERS)


class Variants:
    """The variants of a sweep, in row order. A sweep with no variant columns has one, whose key is empty."""

    def __init__(self, values: dict[VariantKey, Cells]) -> None:
        self.values = values
        self.columns = list(next(iter(self.values.values())))
        self._labels: list[dict[int, str]] = []  # for each column, by the value's place in its axis
        for axis, column in enumerate(self.columns):
            by_place = {key[axis]: variant[column] for key, variant in self.values.items()}
            texts = ["None" if value is None else as_text(value) for value in by_place.values()]
            self._labels.append(dict(zip(by_place, short_labels(texts), strict=True)))

    def labels(self, key: VariantKey) -> dict[Any, str]:
        """The short label of the variant's value in each column."""
        return {column: labels[at] for column, labels, at in zip(self.columns, self._labels, key, strict=True)}

    def name(self, key: VariantKey) -> str:
        return ", ".join(f"{column}={label}" for column, label in self.labels(key).items()) or "all rows"

    def find(self, wanted: Any) -> VariantKey:
        """The variant with this label, or tuple of labels. None will do if there is only one."""
        if wanted is None and len(self.values) == 1:
            return next(iter(self.values))
        if isinstance(wanted, Mapping) and wanted.keys() == set(self.columns):
            wanted = [wanted[column] for column in self.columns]
        given = list(map(as_text, wanted if isinstance(wanted, tuple | list) else [wanted]))
        for key, values in self.values.items():
            spellings = values.values(), self.labels(key).values(), [self.name(key)]
            if any(given == list(map(as_text, each)) for each in spellings):
                return key
        entries = [tuple(self.index_entry(key).values()) for key in self.values]
        listed = clip(", ".join(repr(each[0] if len(each) == 1 else each) for each in entries), 300)
        if not self.columns:
            raise ChatError(f"This sweep has no variants, so {wanted!r:.60} names none. Leave it out, or give None.")
        problem = "has several variants" if wanted is None else f"has no variant {wanted!r:.60}"
        raise ChatError(f"This sweep {problem}. Name one by its {' and '.join(map(str, self.columns))}: {listed}.")

    def number(self, key: VariantKey) -> int:
        """Its place, as the ledger has it."""
        return list(self.values).index(key)

    def index_entry(self, key: VariantKey) -> dict[Any, Any]:
        """What a DataFrame's index calls the variant: its own numbers and short texts, and labels for the rest."""
        entry: dict[Any, Any] = self.labels(key)
        for column, value in self.values[key].items():
            if isinstance(value, int | float) and str(value) == entry[column]:
                entry[column] = value
        return entry
