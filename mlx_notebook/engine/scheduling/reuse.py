"""Starting a row from what the store or another row has computed, and storing what it computes in turn."""

import logging

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.disk.names import CHUNK
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.kv.radix_tree import Match
from mlx_notebook.engine.kv.row_cache import RowCache
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel
from mlx_notebook.protocol.events import Delta, Progress, Started

logger = logging.getLogger(__name__)

# A shared prefix is worth a wait or a checkpoint only if it saves at least this many tokens.
MIN_SHARED = 8


def look_up(row: Row, model: LoadedModel, store: KVStore) -> Match:
    """The row's longest stored prefix. It never includes the last token, which must run to give logits."""
    return store.match(model.weights, row.key_sequence[:-1])


def begin(row: Row, model: LoadedModel, store: KVStore, match: Match, from_disk: RowCache | None = None) -> None:
    """Give the row a cache that holds the match, or a longer one from disk, and tell its listener it has started."""
    row.cache = from_disk or model.runner.new_cache()
    if not from_disk:
        store.restore(match, row.cache, upcoming=len(row.tokens) - match.usable)
    if match.shared - row.fed >= MIN_SHARED:
        # Two prompts part here, so a third may too.
        row.marks.add(match.shared)
    last = len(row.tokens) - 1
    row.marks = set() if model.runner.trims else {min(mark, last) for mark in row.marks}
    if not row.started:
        row.started = True
        note = _disk_note(match, row.fed) if from_disk else _cache_note(match, last, store.evictions)
        row.emit(Started(tuple(row.prepared.prompt), row.fed, note, row.request.options.prefill))
        thinking, text = row.prepared.lead
        row.emit(Delta(text, thinking))
    row.report(Progress("prefill", done=row.fed, total=len(row.tokens)))


def follow_leader(row: Row, model: LoadedModel, store: KVStore, prefilling: list[Row]) -> bool:
    """Whether `row` should wait for a prefix that another row is computing. If so, that row becomes its leader.

    If the other row is already past the prefix, its cache is stored now and there is nothing to wait for.
    """
    best, leader = look_up(row, model, store).usable + MIN_SHARED - 1, None
    for other in prefilling:
        if other.files is not row.files or other.ending or not other.cache:
            continue
        shared = min(common_prefix(other.key_sequence, row.key_sequence), len(other.tokens) - 1, len(row.tokens) - 1)
        if shared > best and (other.fed <= shared or other.cache.is_sliceable):
            best, leader = shared, other
    if leader is None:
        return False
    if leader.fed >= best:
        publish(leader, model, store)
        return False
    leader.marks.add(best)
    row.leader = leader, best
    return True


def publish(row: Row, model: LoadedModel, store: KVStore) -> bool:
    """Store what the row has computed. A failure costs only later reuse, so it is logged, and False is returned."""
    if row.cache and row.fed:
        try:
            store.insert(model.weights, row.key_sequence[: row.fed], row.cache, row.background)
        except Exception:
            logger.exception("The KV store could not keep %d tokens, which will be computed again", row.fed)
            return False
    return True


def _disk_note(match: Match, reused: int) -> str:
    return f"Tokens {match.usable + 1} to {reused} were read from disk, which keeps prompts in chunks of {CHUNK}."


def _cache_note(match: Match, last: int, evictions: int) -> str:
    """Why reuse ends where it does, for the user."""
    if match.usable == last:
        return "The whole prompt was cached. Its last token always runs."
    if match.shared > match.usable:
        return (
            f"{match.shared} tokens match a cached prompt, but this model's cache cannot be trimmed, "
            f"and its nearest checkpoint is at {match.usable}."
        )
    if match.departs:
        return f"From token {match.usable + 1}, the prompt differs from every cached one."
    evicted = ", or was evicted to stay within cache_bytes" if evictions else ""
    return f"The {'rest' if match.usable else 'prompt'} is new to this model{evicted}."
