"""Finding which of the notebook's variables, files and defaults have changed."""

import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from mlx_notebook.chat.log.digests import short_hash
from mlx_notebook.chat.log.inputs import UNSET, Digest, Input
from mlx_notebook.chat.options.declarations import SETTINGS, Group
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.notebook.cells.inputs.value_digest import LARGEST, SMALL, Inspection, checksum, digest_value
from mlx_notebook.protocol.request import Options

_CHANGE_A_REPLY = (Group.STICKY, Group.GENERATION)
DEFAULTS = [Input("default", name) for name, option in SETTINGS.items() if option.group in _CHANGE_A_REPLY]
# An alias or a callback can change a value that no cell names. So each look spends this much on the smallest ones.
RECHECK_COST = 2 * SMALL
_HISTORY = re.compile(r"_+i*\d*|_[iod]h|In|Out")  # IPython's own names, which every cell changes


class Observer:
    """It keeps digests, and never a value. A large value is digested only if it is watched."""

    def __init__(self, runtime: Runtime) -> None:
        self.namespace: dict[str, Any] = {}
        self.seen: dict[Input, Inspection] = {}
        self.watched: set[Input] = set()
        self._runtime, self._defaults = runtime, runtime.defaults
        self._ids: dict[str, int] = {}
        self._file_stats: dict[Input, object] = {}
        self._assignments = itertools.count(1)

    def watch(self, source: Input) -> bool:
        """Follow it from now on, whatever its size. Returns whether that gave it its first digest."""
        self.watched.add(source)
        if is_new := source not in self.seen or self.seen[source].digest is None:
            self.seen[source] = self._digest(source)
        return is_new

    def is_assigned(self, source: Input) -> bool:
        """Whether it was assigned or written since the last look."""
        if source.kind == "file":
            return source in self._file_stats and self._file_stats[source] != _stat(source.name)
        if source.kind == "default":
            return self._defaults.get(source.name) != self._runtime.defaults.get(source.name)
        now = id(self.namespace[source.name]) if source.name in self.namespace else None
        return now != self._ids.get(source.name)

    def look(self, named: Iterable[str] = (), assigned: Collection[Input] = ()) -> tuple[set[Input], set[Input]]:
        """What was assigned since the last look, and what has changed in place.

        `named` are the variables that may have changed, and `assigned` what is known to have been set.
        """
        namespace = self.namespace.copy()  # Another thread may be adding to it.
        ids = dict(zip(namespace, map(id, namespace.values()), strict=True))
        rebound = {name for name, _ in ids.items() ^ self._ids.items()}
        assigned = {*assigned, *self._variables(rebound), *filter(self.is_assigned, [*self._file_stats, *DEFAULTS])}
        self._ids, self._defaults = ids, self._runtime.defaults
        for source in assigned:
            is_same_object = source.name not in rebound and source in self.seen
            self.seen[source] = self._digest(source, self.seen[source].digest if is_same_object else None)
        suspects = {*self._variables(ids.keys() & named), *self._smallest_watched()} - assigned
        return assigned, set(filter(self.has_changed_in_place, suspects))

    def has_changed_in_place(self, source: Input) -> bool:
        old = self.seen[source]
        if old.is_too_large:  # Trying again would only take as long.
            return False
        is_quick = old.checksum is not None and source in self.watched
        if is_quick and old.checksum == checksum(self.namespace.get(source.name)):
            return False
        self.seen[source] = self._digest(source, old.digest)
        return self.seen[source].digest != old.digest

    def _variables(self, names: Iterable[str]) -> list[Input]:
        sources = (Input("variable", name) for name in names if type(name) is str)
        return [source for source in sources if source in self.watched or not _HISTORY.fullmatch(source.name)]

    def _smallest_watched(self) -> list[Input]:
        costs = sorted((cost, source) for source in self.watched if (cost := self.seen[source].cost))
        totals = itertools.accumulate(cost for cost, _ in costs)
        return [source for (_, source), total in zip(costs, totals, strict=True) if total <= RECHECK_COST]

    def _digest(self, source: Input, before: Digest | None = None) -> Inspection:
        """`before` is the last digest of the same object. What cannot change in place has no cost."""
        if source.kind == "file":
            self._file_stats[source] = _stat(source.name)
            return Inspection(file_digest(source.name))
        if source.kind == "default":
            default = self._runtime.defaults.get(source.name)
            is_unset = default in (None, "", getattr(Options, source.name, None))
            return Inspection(UNSET if is_unset else Digest(short_hash(repr(default))))
        if source.name not in self.namespace:
            return Inspection(UNSET)
        value = self.namespace[source.name]
        seen = digest_value(value, self.namespace, LARGEST if source in self.watched else SMALL)
        if seen.digest and seen.is_partial:
            assignment = (before and before.assignment) or next(self._assignments)
            return replace(seen, digest=seen.digest._replace(assignment=assignment))
        return replace(seen, cost=0) if seen.digest and type(value) in (str, int, float, bool) else seen


def _stat(name: str) -> object:
    try:
        stat = os.stat(os.path.expanduser(name))
    except (OSError, ValueError):
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def file_digest(name: str) -> Digest:
    if not os.path.isfile(path := os.path.expanduser(name)):
        return UNSET
    try:
        with open(path, "rb") as file:
            return Digest(hashlib.file_digest(file, "sha256").hexdigest()[:12])
    except OSError:
        return UNSET
