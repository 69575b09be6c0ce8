"""Whatever users do, in whatever order, each reply is what a cold forward pass gives."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support.by_hand import ByHand
from support.tiny import FAMILIES, assert_matches_cold, reference

import mlx_notebook as mn
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.chat.session import history_of
from mlx_notebook.engine.kv import store as kv_store
from mlx_notebook.engine.runners.cpu import operations
from mlx_notebook.engine.runners.mlx_lm import layer_caches, merging

# Few and alike, so that prompts share prefixes. Their lengths straddle the window and the chunk.
TEXTS = st.sampled_from(["a", "b", "ab ab ab ab ab", "ab ab ab ab cd", "the same start " * 3, "long " * 16 + "x"])
PICK = st.integers(0, 7)


def machine_for(folder, checked):
    network = reference(folder)

    class Notebook(RuleBasedStateMachine):
        @initialize(budget=st.sampled_from([None, None, 0, 300_000, 700_000]), batch=st.sampled_from([4, 8, 2]))
        def start(self, budget, batch):
            self.engine = runtime.router.started_engine = ByHand(cache_bytes=budget, max_batch=batch)
            self.sessions = [mn.Session(folder), mn.Session(folder), mn.Session(folder, system="Be brief. " * 2)]
            self.replies, self.rows = [], []
            # Every example opens with a follow-up, so that some reuse is checked whichever rules are drawn.
            self.send([(0, "a b c", 5, False), (0, "c b a", 6, False)])

        def session(self, pick):
            return self.sessions[pick % len(self.sessions)]

        @rule(asks=st.lists(st.tuples(PICK, TEXTS, st.integers(1, 20), st.booleans()), min_size=1, max_size=3))
        def send(self, asks):
            for pick, text, limit, once in asks:
                # Printable, so that replies survive being encoded again and their KV gets reused.
                options = {"temp": limit % 2, "seed": limit, "regex": "[a-c ]{30}"}
                self.replies.append(self.session(pick).send(text, max_tokens=limit, once=once, **options))
            self.engine.step()

        @rule(pick=PICK, texts=st.lists(TEXTS, min_size=2, max_size=5), limit=st.integers(1, 8))
        def sweep(self, pick, texts, limit):
            for index, text in enumerate(texts):
                options = {"max_tokens": limit + index, "background": True}
                self.rows.append(self.engine.send(folder, "the same start " * (pick % 4) + text, **options))

        @rule(count=st.integers(1, 24))
        def step(self, count):
            self.engine.step(count)

        @rule(pick=PICK)
        def cancel(self, pick):
            if running := [reply for reply in self.replies if not reply.done]:
                running[pick % len(running)].cancel()

        @rule(pick=PICK)
        def undo(self, pick):
            session = self.session(pick)
            session.undo(min(1, len(history_of(session).context().entries)))

        @rule(pick=PICK)
        def fork(self, pick):
            self.sessions.append(self.session(pick).fork())

        @rule(share=st.sampled_from([0.8, 0.5, 0]))
        def evict(self, share):
            store = self.engine.scheduler.store
            store.resize(int(store.nbytes * share))

        @invariant()
        def bytes_add_up(self):
            scheduler = self.engine.scheduler
            scheduler.store.check()
            # The rows of a batch hold the same merged layers, which must be counted once.
            layers = {id(layer): layer for row in scheduler.running for layer in layer_caches.flatten(row.cache.layers)}
            held = sum(layer.nbytes for layer in layers.values())
            assert held <= scheduler.reserved_bytes()
            if len(scheduler.running) > 1 and scheduler.batches:
                assert held + scheduler.store.nbytes <= scheduler.budget

        def teardown(self):
            self.engine.run()
            for row in self.rows:
                assert_matches_cold(network, row.prompt_ids, row.tokens)
            for reply in self.replies:
                assert reply.done and reply.error is None
                if reply.tokens:
                    assert_matches_cold(network, reply.prompt_ids, reply.tokens)
                    checked.append(reply.usage)

    return Notebook


@pytest.mark.parametrize("family", FAMILIES)
def test_replies_match_a_cold_pass(family, family_model, monkeypatch):
    # Scaled down, so that these short prompts reach the paths that long ones take.
    monkeypatch.setattr(merging, "MIN_SHARED_PREFIX", 12)
    monkeypatch.setattr(operations, "MIN_SCORES", 256)
    monkeypatch.setattr(kv_store, "DISPOSABLE_KEPT", 2)
    checked = []
    examples = settings(max_examples=settings().max_examples // 12, stateful_step_count=18)
    run_state_machine_as_test(machine_for(family_model(family), checked), settings=examples)
    assert sum(usage.cached_tokens > 0 for usage in checked) >= 5
