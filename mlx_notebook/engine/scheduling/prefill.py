"""Bringing one row's cache up to its first token, a chunk at a time, and sharing what that computes."""

from contextlib import suppress

import mlx.core as mx

from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.kv.store import KVStore, Match
from mlx_notebook.engine.runners.mlx_lm import layer_caches as layers
from mlx_notebook.engine.runners.mlx_lm.runner import Model
from mlx_notebook.protocol.events import Delta, Progress, Started
from mlx_notebook.protocol.request import Expected

# Up to this many last tokens run in one pass: their unread logits cost less than a second pass.
FINAL_PASS = 32
# Waiting for another row's prefix must save at least this many tokens.
MIN_SHARED = 8
# Checking keeps a whole chunk's logits, a vocabulary's worth for each token.
MAX_VERIFY_CHUNK = 256


def begin(row: Row, model: Model, store: KVStore, match: Match) -> None:
    row.cache = model.new_cache()
    store.restore(match, row.cache, room=len(row.tokens) - match.usable + layers.GROWTH // 4)
    row.fed = match.usable
    if match.shared - match.usable >= MIN_SHARED:
        row.marks.add(match.shared)  # two prompts part here, so a third may too
    last = len(row.tokens) - 1  # a full hit must leave one token to run
    row.marks = set() if model.trims else {min(mark, last) for mark in row.marks}
    if not row.started:
        row.started = True
        note = _cache_note(match, last, store.evictions)
        row.emit(Started(tuple(row.job.prompt), match.usable, note, row.job.request.options.prefill))
        thinking, text = row.job.lead
        row.emit(Delta(text, thinking))
    row.report(Progress("prefill", done=row.fed, total=len(row.tokens)))


def _cache_note(match: Match, last: int, evictions: int) -> str:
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


def follow_leader(row: Row, cached: int, prefilling: list[Row], store: KVStore) -> bool:
    """Have `row` wait for a prefix that another row is computing, if one is."""
    best, leader = cached + MIN_SHARED - 1, None
    for other in prefilling:
        if other.job.source is not row.job.source or other.ending or not other.cache:
            continue
        shared = min(common_prefix(other.tokens, row.tokens), len(other.tokens) - 1, len(row.tokens) - 1)
        can_share = other.fed <= shared or layers.all_sliceable(other.cache, other.fed)
        if shared > best and can_share:
            best, leader = shared, other
    if leader is None:
        return False
    if leader.fed >= best:
        publish(leader, store)
        return False
    leader.marks.add(best)
    row.leader = leader, best
    return True


def publish(row: Row, store: KVStore) -> None:
    if row.cache and row.fed:
        with suppress(Exception):  # a cache that cannot be kept is only computed again
            store.insert(row.job.source, row.tokens[: row.fed], row.cache, row.background)


def tokens_to_goal(row: Row) -> int:
    """How much it must compute before someone gains: a waiting row, or its own reader."""
    return min((mark for mark in row.marks if mark > row.fed), default=len(row.tokens)) - row.fed


def advance(row: Row, model: Model, store: KVStore, chunk: int) -> int:
    """Run one chunk, and return its size."""
    cache, start, last = row.cache or [], row.fed, len(row.tokens) - 1
    end = min(start + chunk, last) if len(row.tokens) - start > FINAL_PASS else len(row.tokens)
    if not model.trims:
        end = min(end, start + tokens_to_goal(row))
    if end <= last:
        model.prefill(row.tokens[start:end], cache)
        row.fed = end
        if any(start < mark <= end for mark in row.marks):
            publish(row, store)
        row.report(Progress("prefill", done=end, total=len(row.tokens)))
    elif expected := row.job.request.expected:
        _verify(row, model, expected)
    else:
        logits = model.forward(mx.array([row.tokens[start:]]), cache)[0, -1]
        mx.eval(logits)
        row.fed = end
        row.draw(logits)
        row.settle()
        if layers.all_sliceable(cache, end):  # any other cache was stored at its marks
            publish(row, store)
    return row.fed - start


def _verify(row: Row, model: Model, expected: Expected) -> None:
    """Feed recorded tokens as if they had been drawn, and check each."""
    known = row.tokens[row.fed :]
    forced = expected.token_ids[row.generated : -1][: MAX_VERIFY_CHUNK - 1]
    # An id outside the vocabulary would read past the embeddings. Its check fails before it matters.
    forced = tuple(id if 0 <= id < model.vocabulary_size else 0 for id in forced)
    logits = model.forward(mx.array([[*known, *forced]]), row.cache or [])[0, len(known) - 1 :]
    mx.eval(logits)
    row.fed += len(known) + len(forced)
    for index in range(len(forced) + 1):
        row.verify(logits[index], expected)
