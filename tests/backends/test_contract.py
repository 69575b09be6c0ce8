"""What protocol/backend.py promises, checked on every back end. Add a new one to `KINDS`."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from support.scripted import ScriptedEngine

from mlx_notebook.backends.recording.recorder import Recorder
from mlx_notebook.engine.backend import Engine
from mlx_notebook.protocol.backend import EngineSettings, Feature
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Cancelled, Delta, Ending, Failed, Finished, Notice, Progress, Started
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import ModelSpec, Options, Request

TODAY = date(2031, 3, 4)
LOCAL = ["engine", "scripted"]
GENERATING = [*LOCAL, "auto"]
KINDS = [*GENERATING, "replay", "verify"]
# The scripted engine echoes the words and the tiny model follows the regex, so both write at length.
WORDS, LETTERS = "a " * 500, "[a-z]{3000}"


class Exchange:
    def __init__(self, backend, request):
        self.request, self.events = request, []
        self.has_token, self._ended = threading.Event(), threading.Event()
        self.cancel = backend.submit(request, self._receive)

    def _receive(self, event):
        self.events.append(event)
        if isinstance(event, Delta) and event.token:
            self.has_token.set()
        if isinstance(event, Ending):
            self._ended.set()

    @property
    def ending(self):
        assert self._ended.wait(60)
        return self.events[-1]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)] if self.ending else []

    @property
    def text(self):
        return "".join(delta.text for delta in self.of(Delta))

    @property
    def tokens(self):
        return [delta.token for delta in self.of(Delta) if delta.token]


class Subject:
    """A back end under test. For one that only reads a recording, `ask` records the request first."""

    def __init__(self, kind, model, path):
        self.model, self.exchanges = ModelSpec(model), []
        self.engine = ScriptedEngine(pause=0.005) if kind == "scripted" else Engine(EngineSettings())
        self.backend, self._recorders = self.engine, []
        if kind not in LOCAL:
            path.touch()
            self._recorders = [Recorder(path, mode, TODAY, lambda: self.engine, lambda: 1.0) for mode in ("auto", kind)]
            self.backend = self._recorders[1]
        self._records_first = kind not in GENERATING

    def ask(self, text=WORDS, **options):
        options = Options(**{"regex": LETTERS, "max_tokens": 3} | options)
        request = Request(self.model, (Message.of("user", text),), options, TODAY)
        if self._records_first:
            assert Exchange(self._recorders[0], request).ending
        self.exchanges.append(exchange := Exchange(self.backend, request))
        return exchange

    def close(self):
        self.engine.close()
        for recorder in self._recorders:
            recorder.flush()


@pytest.fixture(params=KINDS)
def subject(request, tiny, tmp_path):
    subject = Subject(request.param, tiny, tmp_path / "replies.jsonl")
    yield subject
    subject.close()
    for exchange in subject.exchanges:
        assert exchange.of(Ending) == [exchange.events[-1]], "every request must have one ending, as its last event"


def only(kinds):
    return pytest.mark.parametrize("subject", kinds, indirect=True)


def test_a_reply_starts_once_then_gives_its_tokens_then_finishes(subject):
    exchange = subject.ask()
    started, *deltas, finished = [e for e in exchange.of(object) if not isinstance(e, Progress | Notice)]
    assert isinstance(started, Started) and 0 <= started.cached_tokens <= len(started.prompt_ids) > 0
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert isinstance(finished, Finished) and finished.cause == "max_tokens" and len(exchange.tokens) == 3
    assert "".join(token.text for token in exchange.tokens) == exchange.text
    for token in exchange.tokens:
        logprobs = [other.logprob for other in token.top]
        assert token.logprob <= logprobs[0] <= 0 and logprobs == sorted(logprobs, reverse=True)


def test_a_reply_that_is_complete_ends_by_itself(subject):
    exchange = subject.ask("yes", regex="yes", max_tokens=None)
    assert (exchange.ending.cause, exchange.text) == ("end", "yes")


def test_a_stop_string_ends_the_reply_and_is_left_out(subject):
    exchange = subject.ask("one two three", regex="one two three", stop=("wo",), max_tokens=None)
    assert (exchange.ending.cause, exchange.text) == ("stop", "one t")


def test_a_prefill_leads_the_text_and_is_none_of_its_tokens(subject):
    exchange = subject.ask(prefill="xy")
    assert exchange.of(Started)[0].lead == "xy"
    assert exchange.text == "xy" + "".join(token.text for token in exchange.tokens)


@pytest.mark.parametrize("prefill", ["", "no"])
def test_among_gives_a_score_for_each_text_and_answers_with_the_likeliest(subject, prefill):
    texts = ("yes", "no", "not at all")
    subject.backend.capabilities.require(Feature.SCORES)
    exchange = subject.ask("no", among=texts, prefill=prefill, regex=None, max_tokens=None)
    scores = dict(zip(texts, exchange.ending.scores, strict=True))
    assert exchange.ending.cause == "end" and exchange.text == max(scores, key=scores.get)
    assert exchange.text == prefill + "".join(token.text for token in exchange.tokens)
    assert [-math.inf < score < 0 for score in scores.values()] == [not prefill, True, True]
    assert subject.ask().ending.scores == ()


def test_a_repeated_request_gets_the_same_reply_which_may_be_reused(subject):
    first = subject.ask()
    assert subject.backend.would_repeat(first.request, first.text, first.tokens)
    assert subject.ask().text == first.text


def test_a_failure_is_an_ending_with_a_chat_error_and_spares_the_next_request(subject):
    failed = subject.ask("FAIL " + "beyond the context " * 300).ending
    assert isinstance(failed, Failed) and isinstance(failed.error, ChatError)
    assert isinstance(subject.ask().ending, Finished)


def test_cancelling_after_the_ending_does_nothing(subject):
    exchange = subject.ask()
    assert isinstance(exchange.ending, Finished)
    exchange.cancel()
    exchange.cancel()


@only(GENERATING)
@pytest.mark.parametrize("mid_reply", [False, True])
def test_cancelling_twice_ends_a_request_once_and_spares_its_twin(subject, mid_reply):
    exchange, twin = subject.ask(max_tokens=None), subject.ask(max_tokens=None)
    assert not mid_reply or exchange.has_token.wait(60)
    exchange.cancel()
    exchange.cancel()
    assert isinstance(exchange.ending, Cancelled) and twin.has_token.wait(60)
    twin.cancel()
    assert isinstance(twin.ending, Cancelled)


def test_any_thread_may_submit(subject):
    with ThreadPoolExecutor(4) as pool:
        exchanges = list(pool.map(lambda number: subject.ask(f"{number % 3} {WORDS[:20]}"), range(8)))
    assert [len(exchange.tokens) for exchange in exchanges] == [3] * 8


def test_a_feature_is_either_stated_or_refused(subject):
    capabilities = subject.backend.capabilities
    for feature in Feature:
        if feature in capabilities.features:
            capabilities.require(feature)
        else:
            pytest.raises(ChatError, capabilities.require, feature)


@only(GENERATING)
def test_unloading_cancels_the_models_requests_and_says_whether_it_was_loaded(subject):
    exchange = subject.ask(max_tokens=None)
    assert exchange.has_token.wait(60) and not subject.engine.unload("another")
    assert subject.engine.unload(subject.model.name) and not subject.engine.unload(subject.model.name)
    assert exchange.ending == Cancelled("its model was unloaded")
    assert isinstance(subject.ask().ending, Finished)


@only(LOCAL)
def test_closing_cancels_every_request(subject):
    exchange = subject.ask(max_tokens=None)
    subject.engine.close()
    assert exchange.ending == Cancelled("the engine was closed")


@only(LOCAL)
def test_the_labels_of_a_prompts_ids_spell_it(subject):
    ids = list(subject.ask("some words").of(Started)[0].prompt_ids)
    assert "some words" in "".join(subject.engine.token_labels(subject.model, ids))
