"""What protocol/backend.py promises, checked on every back end and on real servers. Add a new one to `KINDS`."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from string import ascii_lowercase

import pytest
from support import real_servers
from support.scripted import ScriptedEngine

import mlx_notebook as mn
from mlx_notebook.backends.recording.recorder import Recorder
from mlx_notebook.backends.remote.backend import RemoteBackend
from mlx_notebook.engine.backend import Engine
from mlx_notebook.protocol.backend import EngineSettings, Feature
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import (
    Cancelled,
    Counted,
    Delta,
    Ending,
    Failed,
    Finished,
    Notice,
    Progress,
    Started,
    Usage,
)
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import ModelSpec, Options, Request
from mlx_notebook.protocol.tools import ToolSpec

TODAY = date(2031, 3, 4)
LOCAL = ["engine", "scripted"]
SERVERS, OURS = real_servers.KINDS, "mlx-notebook serve"
GENERATING = [*LOCAL, "auto", *SERVERS]
KINDS = [*GENERATING, "replay", "verify"]
# The scripted engine echoes the words and the tiny model follows the regex, so both write at length.
WORDS, LETTERS = "a " * 500, "[a-z]{3000}"


class Exchange:
    def __init__(self, backend, request):
        self.request, self.events = request, []
        self.has_text, self._ended = threading.Event(), threading.Event()
        self.cancel = backend.submit(request, self._receive)

    def _receive(self, event):
        self.events.append(event)
        if isinstance(event, Delta) and event.text:
            self.has_text.set()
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

    @property
    def usage(self):
        (started,), counted = self.of(Started), self.of(Counted)
        assert (started.prompt_ids is None) == bool(counted), "the counts come from exactly one of the two events"
        return counted[0].usage if counted else Usage(len(started.prompt_ids), started.cached_tokens, len(self.tokens))


class Subject:
    """A back end under test. For one that only reads a recording, `ask` records the request first."""

    def __init__(self, kind, model, path):
        self.model, self.exchanges = ModelSpec(model), []
        self.engine = ScriptedEngine(pause=0.005) if kind == "scripted" else Engine(EngineSettings())
        self.backend, self._recorders = self.engine, []
        if kind not in LOCAL:
            path.touch()
            self._recorders = [
                Recorder(path, mode, TODAY, lambda _: self.engine, lambda: 1.0) for mode in ("auto", kind)
            ]
            self.backend = self._recorders[1]
        self._records_first = kind not in GENERATING

    def ask(self, text=WORDS, **options):
        options = Options(**{"regex": LETTERS, "max_tokens": 3} | options)
        request = Request(self.model, (Message.of("user", text),), options, TODAY)
        if self._records_first:
            assert Exchange(self._recorders[0], request).ending
        self.exchanges.append(exchange := Exchange(self.backend, request))
        return exchange

    def ask_for_the_alphabet(self, **options):
        return self.ask(ascii_lowercase, regex=ascii_lowercase, max_tokens=None, **options)

    def ask_too_much(self):
        return self.ask("FAIL " + "beyond the context " * 300)

    def close(self):
        self.engine.close()
        for recorder in self._recorders:
            recorder.flush()


class ServerSubject:
    """A real server with the reciting model."""

    def __init__(self, kind, model):
        self.kind, self.model, self.exchanges = kind, model, []
        self.backend = self.engine = RemoteBackend(max_open=8)
        self.close = self.backend.close

    def ask(self, text="Hi", **options):
        options = Options(**{"max_tokens": 3, "repetition_penalty": 1.2} | options)
        model = self.model
        if self.kind == "Ollama" and options.repetition_penalty != 1:
            model, options = replace(model, name="counter"), replace(options, repetition_penalty=1.0)
        request = Request(model, (Message.of("user", text),), options, TODAY)
        self.exchanges.append(exchange := Exchange(self.backend, request))
        return exchange

    def ask_for_the_alphabet(self, **options):
        return self.ask(max_tokens=None, repetition_penalty=1.0, **options)

    def ask_too_much(self):
        # mlx_lm.server takes a prompt of any length.
        return self.ask(max_tokens=0) if self.kind == "mlx_lm.server" else self.ask("beyond the context " * 300)


def params(kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) if kind in SERVERS else kind for kind in kinds]


@pytest.fixture(params=params(KINDS))
def subject(request, tiny, tmp_path, real_server):
    kind = request.param
    subject = ServerSubject(kind, real_server(kind)) if kind in SERVERS else Subject(kind, tiny, tmp_path / "r.jsonl")
    yield subject
    subject.close()
    for exchange in subject.exchanges:
        assert exchange.of(Ending) == [exchange.events[-1]], "every request must have one ending, as its last event"


def all_but(*kinds):
    return only([kind for kind in KINDS if kind not in kinds])


def only(kinds):
    return pytest.mark.parametrize("subject", params(kinds), indirect=True)


def test_a_reply_starts_once_then_gives_its_tokens_then_finishes(subject):
    exchange = subject.ask()
    started, *deltas, finished = [e for e in exchange.of(object) if not isinstance(e, Progress | Notice | Counted)]
    assert isinstance(started, Started) and 0 <= (exchange.usage.cached_tokens or 0) <= exchange.usage.prompt_tokens > 0
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert isinstance(finished, Finished) and finished.cause == "max_tokens" and exchange.usage.completion_tokens == 3


@all_but("mlx_lm.server")
def test_the_tokens_spell_the_text_and_come_with_the_likeliest_first(subject):
    exchange = subject.ask()
    assert "".join(token.text for token in exchange.tokens) == exchange.text
    for token in exchange.tokens:
        logprobs = [other.logprob for other in token.top]
        assert token.logprob <= logprobs[0] <= 0 and logprobs == sorted(logprobs, reverse=True)


def test_a_reply_that_is_complete_ends_by_itself(subject):
    exchange = subject.ask_for_the_alphabet()
    assert (exchange.ending.cause, exchange.text) == ("end", ascii_lowercase)


def test_a_stop_string_ends_the_reply_and_is_left_out(subject):
    exchange = subject.ask_for_the_alphabet(stop=("cd",))
    assert (exchange.ending.cause, exchange.text) == ("stop", "ab")


@all_but("mlx_lm.server", "Ollama")
def test_a_prefill_leads_the_text_and_is_none_of_its_tokens(subject):
    exchange = subject.ask(prefill="ab")
    assert exchange.of(Started)[0].lead == "ab"
    assert exchange.text == "ab" + "".join(token.text for token in exchange.tokens)


@only(SERVERS)
def test_a_servers_sampling_takes_our_options_and_not_its_own_defaults(subject):
    assert subject.ask().text == "012"
    hot = {"temp": 50, "repetition_penalty": 1.0, "max_tokens": 8}
    assert subject.ask(**hot, **{"top_p": 0.001} if subject.kind == "Ollama" else {"top_k": 1}).text == "abcdefgh"
    samples = [subject.ask(temp=1, repetition_penalty=1.0, seed=seed).text for seed in [*range(8)] * 2]
    assert samples[:8] == samples[8:] and set(samples) == {"abc", "012"}


@only(SERVERS)
@pytest.mark.parametrize(
    ("constraint", "text", "lacking"),
    [
        ({"schema": '{"const": true}'}, "true", {"mlx_lm.server": "did not hold the reply to --schema"}),
        ({"choice": ('no "é"',)}, 'no "é"', {kind: f"--choice cannot be used with {kind}" for kind in SERVERS[1::2]}),
        ({"regex": "X{2}"}, "XX", {kind: f"--regex cannot be used with {kind}" for kind in SERVERS if kind != OURS}),
    ],
)
def test_a_server_holds_to_a_constraint_or_the_reply_fails(subject, constraint, text, lacking):
    exchange = subject.ask(max_tokens=40, **constraint)
    if subject.kind in lacking:
        assert lacking[subject.kind] in str(exchange.ending.error)
    else:
        assert (exchange.ending, exchange.text.strip()) == (Finished("end"), text)


@only(SERVERS)
def test_a_server_whose_template_ignores_tools_never_drops_them_in_silence(subject):
    schema = '{"type": "object", "properties": {}}'
    request = replace(subject.ask().request, tools=(ToolSpec("look", "Look.", schema, schema),))
    ending = Exchange(subject.backend, request).ending
    if subject.kind == OURS:
        assert isinstance(ending, Finished)  # It describes them in the system prompt.
    else:
        assert ("does not support tools" if subject.kind == "Ollama" else "left the tools out") in str(ending.error)


@only(["Ollama"])
def test_ollama_reasons_unless_told_not_to_and_calls_tools(subject):
    def add(a: int, b: int):
        return a + b

    session = mn.Session("caller", base_url=subject.model.base_url)
    replies = [session.send("Hi", once=True, **options) for options in ({}, {"think": True}, {"think": False})]
    assert [(each.thinking, each.text) for each in replies] == [(each, ascii_lowercase) for each in ("Hm.", "Hm.", "")]
    reply = session.send("Hi", tools=[add])
    assert (reply.text, [(call.name, call.result) for call in reply.tool_calls]) == (ascii_lowercase, [("add", "3")])


@only(SERVERS)
def test_a_server_continues_plain_text(subject):
    if subject.kind == "Ollama":
        assert "put the chat template" in str(subject.ask("abc", task="continue").ending.error)
        subject.model = replace(subject.model, name="base")
    assert subject.ask("abc", task="continue", repetition_penalty=1.0).text == "def"


@all_but(*set(SERVERS) - {OURS})
@pytest.mark.parametrize("prefill", ["", "no"])
def test_among_gives_a_score_for_each_text_and_answers_with_the_likeliest(subject, prefill):
    texts = ("yes", "no", "not at all")
    subject.backend.capabilities.require(Feature.SCORES)
    exchange = subject.ask("no", among=texts, prefill=prefill, regex=None, max_tokens=None, repetition_penalty=1.0)
    scores = dict(zip(texts, exchange.ending.scores, strict=True))
    assert exchange.ending.cause == "end" and exchange.text == max(scores, key=scores.get)
    assert exchange.text == prefill + "".join(token.text for token in exchange.tokens)
    assert [-math.inf < score < 0 for score in scores.values()] == [not prefill, True, True]
    assert subject.ask().ending.scores == ()


def test_a_repeated_request_gets_the_same_reply(subject):
    first = subject.ask()
    assert subject.ask().text == first.text


def test_a_failure_is_an_ending_with_a_chat_error_and_spares_the_next_request(subject):
    failed = subject.ask_too_much().ending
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
    assert not mid_reply or exchange.has_text.wait(60)
    exchange.cancel()
    exchange.cancel()
    assert isinstance(exchange.ending, Cancelled) and twin.has_text.wait(60)
    twin.cancel()
    assert isinstance(twin.ending, Cancelled)


def test_any_thread_may_submit(subject):
    with ThreadPoolExecutor(4) as pool:
        exchanges = list(pool.map(lambda number: subject.ask(f"{number % 3} {WORDS[:20]}"), range(8)))
    assert [exchange.usage.completion_tokens for exchange in exchanges] == [3] * 8


def test_a_feature_is_either_stated_or_refused(subject):
    capabilities = subject.backend.capabilities
    for feature in Feature:
        if feature in capabilities.features:
            capabilities.require(feature)
        else:
            pytest.raises(ChatError, capabilities.require, feature)


@only([*LOCAL, "auto"])
def test_unloading_cancels_the_models_requests_and_says_whether_it_was_loaded(subject):
    exchange = subject.ask(max_tokens=None)
    assert exchange.has_text.wait(60) and not subject.engine.unload("another")
    assert subject.engine.unload(subject.model.name) and not subject.engine.unload(subject.model.name)
    assert exchange.ending == Cancelled("its model was unloaded")
    assert isinstance(subject.ask().ending, Finished)


@only([*LOCAL, *SERVERS])
def test_closing_cancels_every_request(subject):
    exchange = subject.ask(max_tokens=None)
    subject.engine.close()
    assert exchange.ending == Cancelled("the engine was closed")


@only(LOCAL)
def test_the_labels_of_a_prompts_ids_spell_it(subject):
    ids = list(subject.ask("some words").of(Started)[0].prompt_ids)
    assert "some words" in "".join(subject.engine.token_labels(subject.model, ids))
