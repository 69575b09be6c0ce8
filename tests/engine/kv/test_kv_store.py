import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache

from mlx_notebook.engine.kv.identity import WeightsId
from mlx_notebook.engine.kv.store import KVStore
from mlx_notebook.engine.runners.mlx_lm.row_cache import MlxLmCache

TOKEN_BYTES = 2 * 2 * 4 * 4
STATE_BYTES = 400


def cache_of(tokens, recurrent=False):
    """Each key is its token, so that a restored cache can be read back."""
    layer = KVCache()
    keys = mx.broadcast_to(mx.array(tokens, mx.float32)[None, None, :, None], (1, 2, len(tokens), 4))
    layer.update_and_fetch(keys, -keys)
    state = ArraysCache(1)
    state[0] = mx.full((1, 100), float(len(tokens)))
    cache = MlxLmCache([layer, state] if recurrent else [layer])
    cache.length = len(tokens)
    return cache


def weights(content):
    return WeightsId(content, "float32", "mlx-lm")


def put(store, tokens, recurrent=False, model="m"):
    store.insert(weights(model), list(tokens), cache_of(list(tokens), recurrent))
    store.check()


def usable(store, tokens, model="m"):
    return store.match(weights(model), list(tokens)).usable


def test_an_entry_that_exactly_fills_the_budget_is_kept_and_one_byte_less_is_not():
    for budget, kept in ((10 * TOKEN_BYTES, 10), (10 * TOKEN_BYTES - 1, 0)):
        store = KVStore(budget)
        put(store, range(10))
        assert (usable(store, range(10)), store.nbytes) == (kept, kept * TOKEN_BYTES)


def test_storing_an_entry_again_or_a_prefix_of_it_adds_nothing():
    for recurrent, expected in ((False, 10 * TOKEN_BYTES), (True, 10 * TOKEN_BYTES + 2 * STATE_BYTES)):
        store = KVStore(10**6)
        for tokens in (range(10), range(10), range(4), range(4)):
            put(store, tokens, recurrent)
        assert store.nbytes == expected


def test_budget_zero_keeps_nothing():
    store = KVStore(0)
    put(store, range(3))
    assert (store.nbytes, usable(store, range(3))) == (0, 0)


def test_an_oversized_entry_evicts_nothing():
    store = KVStore(20 * TOKEN_BYTES)
    put(store, range(5))
    put(store, range(21))
    assert (usable(store, range(21)), store.nbytes) == (5, 5 * TOKEN_BYTES)


def test_fifty_branches_store_their_prefix_once():
    store, prefix = KVStore(10**9), list(range(2000))
    for branch in range(50):
        put(store, prefix + [5000 + branch] * 20)
    # The prefix is still a view of the first branch's whole block, whose end is counted twice.
    assert store.nbytes == (2000 + 51 * 20) * TOKEN_BYTES


def test_the_least_recently_used_goes_first_across_models():
    store = KVStore(30 * TOKEN_BYTES)
    for model in "abc":
        put(store, range(10), model=model)
    store.restore(store.match(weights("a"), list(range(10))), MlxLmCache([KVCache()]), upcoming=0)
    put(store, range(10), model="d")
    assert [usable(store, range(10), model) for model in "abcd"] == [10, 0, 10, 10]


def test_a_branch_is_evicted_before_the_prefix_that_it_shares():
    store = KVStore(20 * TOKEN_BYTES)
    for tail in (50, 60, 70):
        put(store, [*range(10), *[tail] * 5])
    assert [usable(store, [*range(10), *[tail] * 5]) for tail in (50, 60, 70)] == [10, 15, 15]


def test_a_long_session_loses_its_old_checkpoints_before_its_latest():
    store = KVStore(30 * TOKEN_BYTES + 2 * STATE_BYTES)
    for length in (10, 20, 30):
        put(store, range(length), recurrent=True)
    assert [usable(store, range(length)) for length in (10, 25, 30)] == [0, 20, 30]


def test_a_restored_cache_holds_the_right_keys_and_cannot_change_the_store():
    store = KVStore(10**6)
    put(store, [1, 2, 3, 4], recurrent=True)
    put(store, [1, 2, 7, 8, 9], recurrent=True)
    for _ in range(2):
        cache = [KVCache(), ArraysCache(1)]
        store.restore(store.match(weights("m"), [1, 2, 7, 8, 9, 5]), MlxLmCache(cache), upcoming=3)
        assert cache[0].keys[0, 0, : cache[0].offset, 0].tolist() == [1, 2, 7, 8, 9]
        assert cache[1][0][0, 0].item() == 5
        cache[0].keys[:] = 0
        cache[1][0][:] = 0


def test_dropping_a_model_frees_only_its_entries():
    store = KVStore(10**6)
    put(store, range(10), recurrent=True, model="a")
    put(store, range(6), model="b")
    store.drop(weights("a"))
    store.check()
    assert store.nbytes == 6 * TOKEN_BYTES
