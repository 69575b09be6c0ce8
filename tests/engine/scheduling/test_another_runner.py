"""The scheduler and the store drive a runner that has none of mlx-lm's caches, and never pads or merges."""

from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np
import pytest
from support.by_hand import ByHand, assert_scores_match_cold, ids, request_for
from support.tiny import VOCABULARY, assert_matches_cold, reference

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.engine.decoding import log_probabilities, logits, row, scoring
from mlx_notebook.engine.scheduling import loaded_model
from mlx_notebook.protocol.backend import ModelStatus
from mlx_notebook.protocol.request import Expected

LETTERS = {"regex": "[a-z]{99}", "temp": 1}


@dataclass
class TokenList:
    """Both a row's cache and a stored block. Its "keys and values" are the tokens themselves, one byte each."""

    tokens: list = field(default_factory=list)
    is_sliceable = True
    length = nbytes = property(lambda self: len(self.tokens))

    def cut(self, start, end):
        return TokenList(self.tokens[start:end])

    copy_block = cut

    def evaluate(self):
        pass

    def to_arrays(self):
        return {"tokens": np.array(self.tokens)}

    def copy_state(self):
        return None

    def fill(self, blocks, state, upcoming):
        self.tokens = [id for block, count in blocks for id in block.tokens[:count]]

    def trim(self, count):
        del self.tokens[self.length - count :]


@dataclass
class RaggedBatch:
    rows: list = field(default_factory=list)

    def suits(self, members, row):
        return True

    def reserved_bytes(self, members):
        return sum(len(row.tokens) for row in members)

    def add(self, joining):
        self.rows = self.rows + joining

    def remove(self, leaving):
        self.rows = [row for row in self.rows if row not in leaving]


class RecomputingRunner:
    """Computes logits from all that a row's cache holds, so any wrong token in a cache shows in the reply."""

    name, notices, vocabulary_size, trims = "recomputing", [], VOCABULARY, True
    new_cache, new_batch = TokenList, RaggedBatch

    def __init__(self, folder):
        self.status = ModelStatus(folder, 0, "float32", True, "trimming", self.name, "a test chose it")
        self.network, self.passes = reference(folder), []

    def from_arrays(self, arrays):
        return TokenList(arrays["tokens"].tolist())

    def cache_bytes(self, tokens):
        return tokens

    def uncopied_bytes(self, tokens):
        return 0

    def shared_bytes(self, rows):
        return 0

    def prefill_group(self, first, others, room):
        return [first, *others] if others else []

    def forward(self, spans):
        self.passes.append([span.length for span in spans])
        results = []
        for span in spans:
            span.row.cache.tokens += span.tokens
            results.append(self._last_logits(span.row.cache.tokens, span.logit_count))
        return results

    def forward_branches(self, row, branches):
        self.passes.append(list(map(len, branches)))
        return [self._last_logits(row.cache.tokens + branch, len(branch)) for branch in branches]

    def branch_bytes(self, shared, own):
        return own

    def _last_logits(self, tokens, count):
        return np.array(self.network(mx.array([tokens])))[0, len(tokens) - count :]


@pytest.fixture
def runner(tiny, monkeypatch):
    runner = RecomputingRunner(tiny)
    monkeypatch.setattr(loaded_model, "load_runner", lambda files: runner)
    return runner


def test_rows_share_ragged_passes_and_reuse_what_is_stored(tiny, runner):
    engine = ByHand()
    engine.ask(tiny, "The start: cached", max_tokens=1)
    runner.passes.clear()
    feeds = [engine.send(tiny, f"The start: {end}", max_tokens=4, **LETTERS) for end in ("a", "b" * 20)]
    engine.run()
    assert runner.passes[:2] == [[4, 23], [1, 1]]
    for feed in feeds:
        assert feed.cached_tokens == 14
        assert_matches_cold(runner.network, feed.prompt_ids, feed.tokens)
    engine.scheduler.store.check()


def test_its_own_byte_counts_decide_when_a_row_must_pause(tiny, runner):
    engine = ByHand(cache_bytes=24)
    feeds = [engine.send(tiny, prompt, max_tokens=9, **LETTERS) for prompt in "ab"]
    engine.step(7)
    assert all(feed.tokens for feed in feeds) and len(engine.scheduler.waiting) == 1
    engine.run()
    for feed in feeds:
        assert_matches_cold(runner.network, feed.prompt_ids, feed.tokens)


def test_its_logits_are_decoded_without_mlx(tiny, runner, monkeypatch):
    for module in (log_probabilities, logits, row, scoring):
        monkeypatch.setattr(module, "mx", None)
    engine = ByHand()
    filtered = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "max_tokens": 3, **LETTERS}
    feeds = [engine.send(tiny, "Hi", **options) for options in (filtered, {"max_tokens": 3}, {"among": ["a", "bc"]})]
    engine.run()
    assert [feed.error for feed in feeds] == [None] * 3


def test_its_own_log_sum_exp_gives_every_log_probability(tiny, runner, monkeypatch):
    def figures():
        reply, scored = (ByHand().ask(tiny, "Hi", **options) for options in ({"max_tokens": 1}, {"among": ["a", "b"]}))
        return np.array([reply.tokens[0].logprob, reply.tokens[0].top[4].logprob, *scored.ending.scores])

    before, original = figures(), logits._log_sum_exp
    monkeypatch.setattr(logits, "_log_sum_exp", original)  # so that it is restored afterwards
    logits.use_log_sum_exp(lambda vector: original(vector) + 1)
    np.testing.assert_allclose(before - figures(), [1, 1, 2, 2], atol=1e-4)


def test_texts_are_scored_on_it(tiny, runner):
    feed = ByHand().ask(tiny, "Hi", among=["a", "bcd"])
    assert runner.passes == [[len(feed.prompt_ids) - 1], [4, 2]]
    assert_scores_match_cold(runner.network, tiny, feed, ["a", "bcd"])


def test_drafts_and_verification_work_on_it(tiny, runner):
    engine, options = ByHand(), {"max_tokens": 12, **LETTERS}
    plain = engine.ask(tiny, "Hi", **options)
    runner.passes.clear()
    assert ids(engine.ask(tiny, "Hi", draft=[*ids(plain)[:7], 0, 0], **options)) == ids(plain)
    assert len(runner.passes) < 11
    expected, verified = Expected(tuple(plain.prompt_ids), tuple(ids(plain)), tolerance=0.01), Feed()
    engine.submit(replace(request_for(tiny, "Hi", **options), expected=expected), verified.push)
    engine.run()
    assert verified.finished and runner.passes[-1] == [12]


def test_it_reads_its_own_prefixes_from_disk_and_not_another_runners(tiny, runner, tmp_path, monkeypatch):
    def ask_anew():
        engine = ByHand()
        feed = engine.ask(tiny, "abcdefg" * 40, max_tokens=2, **LETTERS)
        engine.scheduler.disk.close()
        assert_matches_cold(runner.network, feed.prompt_ids, feed.tokens)
        return feed.cached_tokens

    monkeypatch.setenv("MLX_NOTEBOOK_DISK_CACHE", str(tmp_path))
    assert [ask_anew(), ask_anew()] == [0, 256]
    runner.name = "another"
    assert ask_anew() == 0
