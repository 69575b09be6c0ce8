"""A long session keeps no copy of its history for each turn."""

import gc
import tracemalloc
import weakref

from hypothesis import given
from hypothesis import strategies as st
from support import scripted

import mlx_notebook as mn
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.protocol.shared_ids import IDS_IN_A_BLOCK, shared_ids


def memory_after(work):
    gc.collect()
    tracemalloc.start()
    try:
        kept = work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


@given(st.lists(st.lists(st.sampled_from([0, 1, 2**31]), max_size=6), max_size=4), st.integers(0, 2))
def test_ids_read_back_as_they_were_given(patterns, extra):
    lists = [[id for id in pattern for _ in range(IDS_IN_A_BLOCK // 2)] + [7] * extra for pattern in patterns]
    for ids, shared in zip(lists, list(map(shared_ids, lists)), strict=True):
        assert (len(shared), list(shared), list(reversed(shared))) == (len(ids), ids, ids[::-1])


def test_a_late_turn_keeps_no_more_than_an_early_one():
    scripted.install(keep_calls=False)
    session = mn.Session("m", system="Be brief.")

    def turns(count):
        return [session.send("A question of some length?") for _ in range(count)]

    turns(1)
    early, _ = memory_after(lambda: turns(32))
    turns(300)
    late, replies = memory_after(lambda: turns(32))
    assert late < 1.3 * early
    assert bytes(replies[0].prompt_ids).decode() == " ".join(["Be brief.", *["A question of some length?"] * 667])


def test_what_is_shared_goes_with_its_last_session():
    scripted.install(keep_calls=False)
    session = mn.Session("m")
    first = weakref.ref(feed_of(session.send("Hi")))
    for _ in range(70):
        session.send("Hi")
    del session
    gc.collect()
    assert first() is None


def test_a_very_long_chain_of_blocks_can_be_freed():
    ids = shared_ids(range(20_000 * IDS_IN_A_BLOCK))
    last = weakref.ref(ids._last_block)
    del ids
    assert last() is None
