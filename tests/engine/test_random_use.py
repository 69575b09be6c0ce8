"""Whatever users do, in whatever order, each reply is what a cold forward pass gives.

The actions come from a seeded generator, and every run takes each kind of action. Hypothesis is not used to draw them,
because its examples change with the source text and, when they are few, may leave most kinds out.
"""

import random
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import settings
from support.by_hand import ByHand
from support.tiny import FAMILIES, assert_matches_cold, reference

import mlx_notebook as mn
from mlx_notebook.api.session import history_of
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.engine.kv import store as kv_store
from mlx_notebook.engine.runners.cpu import operations
from mlx_notebook.engine.runners.fused.pages import PagedCache
from mlx_notebook.engine.runners.mlx_lm import layer_caches, merging, runner
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel

# The texts are few and alike, so that prompts share prefixes. Their lengths lie on both sides of a window and a chunk.
TEXTS = ["a", "b", "ab ab ab ab ab", "ab ab ab ab cd", "the same start " * 3, "long " * 16 + "x"]
LIMITS = [(None, 8), (700_000, 4), (None, 2), (300_000, 8), (0, 4)]  # cache_bytes and max_batch
ACTIONS = ["send"] * 4 + ["step"] * 5 + ["sweep"] * 2 + ["cancel", "undo", "fork", "evict"]


def sized_parts(cache):
    if isinstance(cache, PagedCache):
        return [(id(page), page.keys.nbytes + page.values.nbytes) for page in cache.pages]
    return [(id(layer), layer.nbytes) for layer in layer_caches.flatten(cache.layers)]


class Notebook:
    def __init__(self, folder, seed):
        budget, max_batch = LIMITS[seed % len(LIMITS)]
        self.folder, self.random = folder, random.Random(seed)
        self.engine = runtime.router.started_engine = ByHand(cache_bytes=budget, max_batch=max_batch)
        self.sessions = [mn.Session(folder), mn.Session(folder), mn.Session(folder, system="Be brief. " * 2)]
        self.replies, self.rows, self.widest_batch = [], [], 0

    def play(self):
        for action in ["send", *self.random.sample(ACTIONS, len(ACTIONS))]:
            print(action)  # pytest shows these if the test fails
            getattr(self, action)()
            self.check_bytes()
        self.engine.run()

    def send(self):
        for _ in range(self.random.randint(1, 2)):
            session, limit = self.random.choice(self.sessions), self.random.randint(1, 14)
            # A printable reply encodes to the same tokens in the next prompt, so that its KV is reused.
            options = {"temp": limit % 2, "seed": limit, "regex": "[a-c ]{30}", "once": self.random.random() < 0.3}
            self.replies.append(session.send(self.random.choice(TEXTS), max_tokens=limit, **options))
        self.engine.step()

    def sweep(self):
        start, limit = "the same start " * self.random.randint(0, 3), self.random.randint(1, 6)
        for index, text in enumerate(self.random.choices(TEXTS, k=self.random.randint(2, 4))):
            self.rows.append(self.engine.send(self.folder, start + text, max_tokens=limit + index, background=True))

    def step(self):
        for _ in range(self.random.randint(1, 12)):
            self.engine.step()
            self.check_bytes()
            self.widest_batch = max([self.widest_batch, *(len(batch.rows) for batch in self.engine.scheduler.batches)])

    def cancel(self):
        if running := [reply for reply in self.replies if not reply.done]:
            self.random.choice(running).cancel()

    def undo(self):
        # `Session.messages` would wait for replies that only this test can step.
        if begun := [session for session in self.sessions if history_of(session).conversation().entries]:
            self.random.choice(begun).undo()

    def fork(self):
        self.sessions.append(self.random.choice(self.sessions).fork())

    def evict(self):
        store = self.engine.scheduler.store
        store.resize(int(store.nbytes * self.random.choice([0.8, 0.5, 0])))

    def check_bytes(self):
        scheduler = self.engine.scheduler
        scheduler.store.check()
        # Rows hold the same merged layers or the same pages, which must be counted once.
        held = sum(dict(part for row in scheduler.running for part in sized_parts(row.cache)).values())
        assert held <= scheduler.reserved_bytes()
        if len(scheduler.running) > 1 and scheduler.batches:
            assert held + scheduler.store.nbytes <= scheduler.budget


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "each_runner"),
    [*((family, "mlx-lm") for family in FAMILIES), ("llama", "fused"), ("qwen3", "fused")],
    indirect=["each_runner"],
)
def test_replies_match_a_cold_pass(family, each_runner, family_model, monkeypatch):
    # These limits are scaled down, so that short prompts take the paths that long ones usually do.
    monkeypatch.setattr(merging, "MIN_SHARED_PREFIX", 12)
    monkeypatch.setattr(operations, "MIN_SCORES", 256)
    monkeypatch.setattr(kv_store, "DISPOSABLE_KEPT", 2)
    # The real chunk size follows the clock, which would make each run different.
    monkeypatch.setattr(LoadedModel, "chunk_size", lambda self, seconds: 64)
    folder = family_model(family)
    network, cached, widest_batch = reference(folder), [], 0
    # `--hypothesis-profile long` lengthens this test as it does the other property tests.
    for seed in range(max(settings().max_examples // 20, len(LIMITS))):
        print("seed", seed)
        # Every other run leaves its logits in MLX and decodes a pass ahead, as a GPU does.
        monkeypatch.setattr(runner, "device", partial(SimpleNamespace, is_cpu=seed % 2 == 0))
        notebook = Notebook(folder, seed)
        notebook.play()
        assert [type(model.runner) for model in notebook.engine.scheduler.models.values()] == [each_runner]
        assert all(row.finished for row in notebook.rows)
        assert all(reply.done and reply.error is None for reply in notebook.replies)
        answered = [reply for reply in notebook.replies if reply.tokens]
        for each in (*notebook.rows, *answered):
            assert_matches_cold(network, each.prompt_ids, each.tokens)
        cached += [row.cached_tokens for row in notebook.rows] + [reply.usage.cached_tokens for reply in answered]
        widest_batch = max(widest_batch, notebook.widest_batch)
    # These show that the runs compared many replies, reused prefixes and decoded in batches.
    assert len(cached) >= 40 and sum(count >= 10 for count in cached) >= 12 and widest_batch >= 3
