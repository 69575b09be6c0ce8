"""The real scheduler with no thread: tests call `step()` themselves."""

import functools
from datetime import date
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_notebook.chat.messages import read_message
from mlx_notebook.chat.options.resolution import checked, resolve
from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.engine.decoding.logits import library_of
from mlx_notebook.engine.decoding.prepared_request import prepare
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.decoding.sampling import Sampler
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.scheduling.scheduler import Scheduler
from mlx_notebook.protocol.backend import Capabilities, EngineSettings, Feature
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import ModelSpec, Request
from support.tiny import assert_matches_cold, cold_logprobs, write_model

TODAY = date(2031, 3, 4)


@functools.cache
def files_of(folder):
    return ModelFiles(ModelSpec(folder), Path(folder), trust_remote_code=False)


def request_for(folder, messages, background=False, draft=(), today=TODAY, **options):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    given = checked(options)
    return Request(
        ModelSpec(folder),
        tuple(each if isinstance(each, Message) else read_message(each) for each in messages),
        resolve(given).options,
        today,
        tools=tuple(tool.spec for tool in given.get("tools", ())),
        requires_call=given.get("require_tool", False),
        background=background,
        draft=tuple(draft),
    )


def prepared(folder, messages, **options):
    return prepare(files_of(folder), request_for(folder, messages, **options))


class ByHand:
    """It is also a Backend, so that sessions can run on it."""

    capabilities = Capabilities(frozenset(Feature))

    def __init__(self, clock=lambda: 0.0, **settings):
        """By default its clock stands still, so that what it does never depends on the machine's speed."""
        self.scheduler = Scheduler(EngineSettings(**settings), clock)

    def submit(self, request, emit):
        files = files_of(request.model.name)
        row = Row(files, prepare(files, request), emit)
        self.scheduler.add(row)
        return lambda: self.scheduler.cancel(row)

    def send(self, folder, messages, **options):
        feed = Feed()
        feed.stop = self.submit(request_for(folder, messages, **options), feed.push)
        return feed

    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()

    def run(self, limit=5000):
        for _ in range(limit):
            if not (self.scheduler.waiting or self.scheduler.running):
                return
            self.scheduler.step()
        raise AssertionError("the scheduler never finished")

    def ask(self, folder, messages, **options):
        feed = self.send(folder, messages, **options)
        self.run()
        return feed

    def close(self):
        pass


def write_bfloat16_model(folder):
    path = f"{write_model(folder)}/model.safetensors"
    narrow = {name: array.astype(mx.bfloat16) for name, array in mx.load(path).items()}
    # Loading is lazy, so the weights must be read before their file is overwritten.
    mx.eval(narrow)
    mx.save_safetensors(path, narrow)
    return str(folder)


def ids(feed):
    return [token.id for token in feed.tokens]


def text(feed):
    return "".join(feed.text)


def assert_scores_match_cold(network, folder, feed, texts):
    """Compare an `among` reply with teacher forcing, in which each text and the end token follow the whole prompt."""
    tokenizer = files_of(folder).tokenizer
    spelt = [tokenizer.encode(each, add_special_tokens=False, split_special_tokens=True) for each in texts]
    expected = [cold_logprobs(network, feed.prompt_ids, [*each, tokenizer.eos_token_id]).sum() for each in spelt]
    assert feed.finished, feed.ending
    np.testing.assert_allclose(feed.ending.scores, expected, atol=1e-3, rtol=0)
    assert ids(feed) == [*spelt[np.argmax(expected)], tokenizer.eos_token_id]
    assert_matches_cold(network, feed.prompt_ids, feed.tokens)


def make_model_want(monkeypatch, script):
    """Whatever its weights, the model now prefers these ids in turn. A constraint can still forbid them."""

    def choose(self, logits, position):
        wanted = script[min(position, len(script) - 1)]
        return (logits + 1000 * (library_of(logits).arange(logits.size) == wanted)).argmax()

    def on_device(samplers, logits, positions):
        return mx.stack([choose(None, *each) for each in zip(logits, positions, strict=True)])

    monkeypatch.setattr(Sampler, "choose", lambda *given: int(choose(*given)))
    monkeypatch.setattr("mlx_notebook.engine.decoding.row.choose_on_device", on_device)
