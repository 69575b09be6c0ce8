"""The digest of any value. Making one runs none of the user's code, and reads no iterator."""

import copyreg
import gc
import hashlib
import marshal
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mlx_notebook.api.prompt import Prompt, content_of
from mlx_notebook.api.sweep import Sweep
from mlx_notebook.chat.log.inputs import Digest, Outcome
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.values.third_party_types import is_from
from mlx_notebook.chat.values.user_code import globals_read, is_library
from mlx_notebook.notebook.cells.inputs import code_parts, instances, tables
from mlx_notebook.notebook.cells.inputs.outcomes import outcome_of

# Work is counted in units of about a tenth of a microsecond, which is what one number in a list takes.
SMALL, LARGEST = 10_000, 30_000_000
OBJECT_COST, COLUMN_COST, BYTES_A_UNIT = 30, 1_000, 50
_SCALARS = {type(None), type(...), bool, int, float, complex, str, bytes}
_PLAIN = _SCALARS | {list, tuple, dict, set, frozenset}


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Inspection:
    digest: Digest | None  # None if it would cost more than was allowed
    cost: int = 0
    names: frozenset[str] = frozenset()  # the notebook's variables that its functions read
    has_code: bool = False  # whether it holds any of the user's functions or classes
    is_partial: bool = False  # whether it holds something whose content cannot be seen
    is_too_large: bool = False  # to digest within the limit
    checksum: int | None = None  # of a value of builtin types, which is quicker to check than its digest


def digest_value(value: Any, namespace: Mapping[str, Any], limit: int) -> Inspection:
    """Digest a variable of this namespace, if that costs no more than `limit`."""
    walk = _Walk(namespace, limit)
    try:
        rest, columns = walk.split(value)
        by_column = {name: walk.hash_of(cells) for name, cells in columns}
        digest = Digest(walk.hash_of(rest), by_column, tuple(walk.outcomes))
    except Exception:  # It is too large or too deep, a thread is changing it, or a library cannot give its content.
        unseen = Digest("unseen") if limit == LARGEST else None
        return Inspection(unseen, LARGEST, frozenset(walk.names), is_partial=True, is_too_large=True)
    quick = checksum(value) if walk.is_plain and walk.cost <= SMALL else None
    return Inspection(digest, walk.cost, frozenset(walk.names), walk.has_code, walk.is_partial, checksum=quick)


def checksum(value: Any) -> int | None:
    try:
        return hash(marshal.dumps(value, 2))
    except ValueError:
        return None


class _Walk:
    def __init__(self, namespace: Mapping[str, Any], limit: int) -> None:
        self._namespace, self._limit = namespace, limit
        self.cost = 0
        self.names: set[str] = set()
        self.outcomes: list[Outcome] = []
        self.has_code = self.is_partial = False
        self.is_plain = True
        # Each object is digested once, which also ends a cycle. It is held meanwhile, so that its id stays its own.
        self._known: dict[int, tuple[str, Any]] = {}
        self._readers: dict[type, Callable[[Any], list[Any]]] = {}
        self._class_depth = 0

    def split(self, value: Any) -> tables.Split:
        """A table's index and its columns, or else the value and no columns."""
        if shape := tables.shape_of(value, self._limit - self.cost):
            self._spend((shape[0] + COLUMN_COST) * shape[1])
            self.is_plain = False
            return tables.split(value)
        return value, ()

    def hash_of(self, value: Any) -> str:
        if type(value) in _PLAIN and self._is_plain(value):
            return self._hash(marshal.dumps(value, 2))  # Later versions of marshal depend on objects' identities.
        self._spend(OBJECT_COST)
        self.is_plain = False
        if known := self._known.get(id(value)):
            return known[0]
        is_class = issubclass(type(value), type)
        self._known[id(value)] = "cycle", value
        self._class_depth += is_class
        digest = self._hash(" ".join(map(self.hash_of, self._parts(value))).encode())
        self._class_depth -= is_class
        self._known[id(value)] = digest, value
        return digest

    def _is_plain(self, value: Any) -> bool:
        """Whether it holds only builtin types. It goes a level at a time, so that every loop runs in C."""
        level = [value]
        for _ in range(8):
            kinds = set(map(type, level))
            if not kinds <= _PLAIN:
                return False
            if self._limit < LARGEST or not kinds <= _SCALARS:
                self._check(sum(map(operator.length_hint, level)) // BYTES_A_UNIT)
            if kinds <= _SCALARS:
                return True
            self._spend(sum(len(each) for each in level if type(each) not in _SCALARS))
            level = gc.get_referents(*level)
        return False

    def _parts(self, value: Any) -> Iterable[Any]:
        # `isinstance` would ask the value for its `__class__`, which may be the user's property.
        kind = type(value)
        if kind is list and len(kinds := set(map(type, value))) == 1 and _is_own_data(of_items := kinds.pop()):
            return of_items, list(map(self._reader(of_items), value))  # Their states are often plain, and so quick.
        if kind in (list, tuple, dict):
            return kind.__name__, *(value.items() if kind is dict else value)
        if kind is types.MappingProxyType:
            return gc.get_referents(value)
        if kind in (set, frozenset):
            return sorted(map(self.hash_of, value))
        if issubclass(kind, Reply | Sweep):
            self.outcomes.append(outcome_of(value))
            return (kind.__name__,)
        if (parts := code_parts.of(value)) is not None:
            self.has_code = True
            if kind is types.FunctionType and value.__globals__ is self._namespace:
                self.names |= globals_read(value.__code__)
            return parts
        return (kind, self._reader(kind)(value)) if _is_own_data(kind) else self._library_parts(value)

    def _reader(self, kind: type) -> Callable[[Any], list[Any]]:
        if kind not in self._readers:
            self._readers[kind] = instances.state_reader(kind)
            self.is_partial |= instances.has_hidden_state(kind)
        return self._readers[kind]

    def _library_parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if (table := self.split(value))[0] is not value:
            return table[0], *table[1]
        if is_from(value, "numpy", "ndarray") and not is_from(value, "numpy", "MaskedArray"):
            self._spend(value.nbytes // BYTES_A_UNIT)
            return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
        # Reading another library's value may be slow, or compute it, so that waits until a reply needs it.
        if self._limit < LARGEST and kind.__module__.partition(".")[0] not in sys.stdlib_module_names:
            raise _TooLarge
        if kind is Prompt:
            return content_of(value)
        if is_from(value, "datasets", "Dataset"):
            return (value._fingerprint,)
        if is_from(value, "ipywidgets", "ValueWidget"):
            return (value.value,)
        if is_from(value, "PIL", "Image"):
            self._spend(value.width * value.height // 5)
            return value.mode, value.size, value.tobytes(), value.getpalette()
        # A type that compares by value says what that value is in the same way as it tells pickle.
        has_value = kind.__eq__ is not object.__eq__ and kind not in weakref.ProxyTypes
        if has_value or code_parts.describes_a_field(value):
            self._check(max(sys.getsizeof(value), getattr(value, "nbytes", 0)) // BYTES_A_UNIT)
            try:
                reduced = copyreg.dispatch_table.get(kind, lambda each: each.__reduce_ex__(4))(value)
            except TypeError:
                pass
            else:
                return [reduced] if isinstance(reduced, str) else [*reduced[:3], *map(_listed, reduced[3:5])]
        # A class is full of its libraries' markers and validators, which are no reason to doubt it.
        self.is_partial |= not self._class_depth
        return (kind.__qualname__,)

    def _hash(self, data: bytes) -> str:
        self._spend(len(data) // BYTES_A_UNIT)
        return hashlib.sha256(data).hexdigest()[:12]

    def _spend(self, units: int) -> None:
        self._check(units)
        self.cost += units

    def _check(self, units: int) -> None:
        if self.cost + units > self._limit:
            raise _TooLarge


def _listed(items: Iterable[Any] | None) -> list[Any]:
    return list(items or ())


def _is_own_data(kind: type) -> bool:
    return not (is_library(kind.__module__) or issubclass(kind, type))
