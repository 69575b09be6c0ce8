"""A request's numbers do not depend on what else the engine is doing, or has done."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.by_hand import ByHand, files_of, ids
from support.fused import on_linux_cpus, write_fused_model

from mlx_notebook.engine.decoding import log_probabilities
from mlx_notebook.engine.runners import selection
from mlx_notebook.engine.runners.cpu import kernels
from mlx_notebook.engine.runners.fused.network import CacheSpan
from mlx_notebook.engine.scheduling.loaded_model import LoadedModel

pytestmark = on_linux_cpus
MODELS = [("llama", "bfloat16"), ("qwen2", "8-bit"), ("qwen3", "4-bit")]
MODELS += [("gemma3_text", "bfloat16"), ("lfm2", "8-bit"), ("qwen3_5", "4-bit")]
DOCUMENT = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 400))
PROMPTS = st.builds(lambda shared, end: DOCUMENT[:shared] + end, st.integers(0, 400), st.text("xyz", max_size=40))
OPTIONS = st.sampled_from(
    [
        {"max_tokens": 40, "regex": "[a-z]{50}"},
        {"max_tokens": 12, "temp": 1, "seed": 3, "top_p": 0.9},
        {"among": ["no", "not", "a text that runs on into another page"]},
    ]
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_fused_model(tmp_path_factory.mktemp("model"), *model) for model in MODELS]


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """The kernels in each form that this processor has, on several numbers of threads. Each copy has its own pool."""
    folder = tmp_path_factory.mktemp("kernels")
    return [
        kernels.load(shutil.copy(kernels.find_library(form), folder / f"{form.name}-{threads}.so"), form, threads)
        for form in kernels.usable_forms()
        for threads in (1, 2, 5)
    ]


def result(feed):
    assert feed.finished, feed.ending
    return feed.tokens, feed.ending.scores


@settings(max_examples=50)
@given(requests=st.lists(st.tuples(PROMPTS, OPTIONS), min_size=2, max_size=5), data=st.data())
def test_tokens_and_log_probabilities_are_equal_to_the_last_bit(folders, builds, requests, data):
    folder = data.draw(st.sampled_from(folders))
    with pytest.MonkeyPatch.context() as patch:
        # Rounding would hide a difference in the last bits.
        patch.setattr(log_probabilities, "DECIMALS", 300)
        alone = [ByHand(drafts=False).ask(folder, prompt, **options) for prompt, options in requests]

        build, chunk = data.draw(st.sampled_from(builds)), data.draw(st.integers(3, 300))
        patch.setattr(selection, "native_kernels", lambda: build)
        patch.setattr(LoadedModel, "chunk_size", lambda self, seconds: chunk)
        engine = ByHand(max_batch=data.draw(st.integers(1, 6)), cache_bytes=data.draw(st.sampled_from([10**5, 10**9])))
        together = []
        for (prompt, options), first in zip(requests * 2, alone * 2, strict=True):
            spoilt = data.draw(st.integers(0, 60))
            draft = [id + (at == spoilt) for at, id in enumerate(ids(first))]
            together.append(engine.send(folder, prompt, draft=draft, background=data.draw(st.booleans()), **options))
            engine.step(data.draw(st.sampled_from([0, 0, 2, 50])))
        engine.run()
    assert engine.scheduler.status().models[0].runner == "fused"
    assert list(map(result, together)) == list(map(result, alone * 2))


@given(lengths=st.lists(st.integers(0, 70), min_size=1, max_size=8), trimmed=st.integers(0, 70), data=st.data())
@settings(max_examples=40)
def test_pages_that_are_cut_shared_and_trimmed_give_the_same_logits(folders, lengths, trimmed, data):
    runner = selection.load_runner(files_of(folders[0]))
    run, tokens = runner._network.run, [ord(letter) for letter in (DOCUMENT * 2)[: sum(lengths) + 1]]
    (expected,) = run([CacheSpan(original := runner.new_cache(), tokens, len(tokens))])
    whole, blocks, start = original.copy_block(0, len(tokens)), [], 0
    for length in lengths:
        block = whole.cut(start, start + length)
        assert block.nbytes == length * runner.cache_bytes(32) // 32
        blocks.append((runner.from_arrays(block.to_arrays()) if data.draw(st.booleans()) else block, length))
        start += length
    # A cache that goes back and then writes other tokens must not change the pages that the blocks share with it.
    original.trim(min(trimmed, len(tokens)))
    run([CacheSpan(original, [1] * 40, 0)])
    (cache := runner.new_cache()).fill(blocks, None, 1)
    run([CacheSpan(cache.fork(), [2] * 40, 0)])
    assert run([CacheSpan(cache, tokens[-1:], 1)])[0].tobytes() == expected[-1:].tobytes()
