"""After a pause, a follow-up computes only its question."""

import pytest
from support.by_hand import ByHand, files_of, request_for
from support.tiny import CONFIGS, TEMPLATE, assert_matches_cold, reference, write_model
from support.waiting import eventually

import mlx_notebook as mn
from mlx_notebook.engine import backend
from mlx_notebook.engine.decoding.prepared_request import prepare_follow_up
from mlx_notebook.engine.decoding.row import Row
from mlx_notebook.engine.scheduling.lookahead import Lookahead
from mlx_notebook.protocol.messages import Message

LETTERS = {"regex": "[a-z]{99}", "max_tokens": 60}
# This template spells an earlier reply otherwise than the model wrote it, from the first token on.
PREFIXING = TEMPLATE.replace("m.content", "('!' if m.role == 'assistant' else '') + m.content")
ANSWER = Message.of("assistant", "x" * 100)


def expect_follow_up(engine, folder):
    files = files_of(folder)
    prepared = prepare_follow_up(files, request_for(folder, "Hi"), ANSWER)
    engine.scheduler.lookahead.rows.append(Row(files, prepared, lambda event: None))


def follow_up(engine, folder):
    return engine.ask(folder, [Message.of("user", "Hi"), ANSWER, Message.of("user", "Why?")], max_tokens=2)


@pytest.fixture(autouse=True)
def passes_of_8_tokens(monkeypatch):
    monkeypatch.setattr("mlx_notebook.engine.scheduling.lookahead.PASS_SECONDS", 0)


@pytest.fixture
def finished_ahead(monkeypatch):
    """A list that gains an item whenever the engine has computed a history to its end."""
    finished, step = [], Lookahead.step

    def noting(ahead, *given):
        had_rows, has_more = bool(ahead.rows), step(ahead, *given)
        finished.extend([None] * (had_rows and not has_more))
        return has_more

    monkeypatch.setattr(Lookahead, "step", noting)
    return finished


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_idle_engine_computes_the_history_as_the_template_spells_it(tmp_path, family, each_runner, finished_ahead):
    folder = write_model(tmp_path, CONFIGS[family], template=PREFIXING)
    session = mn.Session(folder)
    assert len(session.send("Hi", **LETTERS).text) == 60
    eventually(lambda: finished_ahead)
    reply = session.send("Why?", **LETTERS)
    assert reply.usage.prompt_tokens - reply.usage.cached_tokens == len("Why?") + 4
    assert_matches_cold(reference(folder), reply.prompt_ids, reply.tokens)


def test_the_real_models_follow_up_computes_at_most_20_tokens(smol, finished_ahead):
    session = mn.Session(smol)
    session.send("Go on.", prefill="Ro", regex="Ro(m)(e)( )[A-Z]{40}").text  # noqa: B018
    eventually(lambda: finished_ahead)
    usage = session.send("And France?", max_tokens=1).usage
    assert usage.prompt_tokens - usage.cached_tokens <= 20


def test_a_sweeps_rows_are_not_followed_up(tiny, monkeypatch):
    noted = []
    monkeypatch.setattr(
        backend.Engine, "_note_answer", lambda self, opened, event: noted.append(opened.request.messages)
    )
    mn.Session(tiny).sweep("{{ n }}", {"n": [1, 2]}, max_tokens=2).to_pandas()
    assert mn.Session(tiny).send("Hi", **LETTERS).text and {messages[-1].text for messages in noted} == {"Hi"}


def test_it_gives_way_counts_against_the_budget_and_computes_each_token_once(tiny, passes):
    engine = ByHand()
    engine.ask(tiny, "Load it", max_tokens=1)
    expect_follow_up(engine, tiny)
    passes.clear()
    assert engine.scheduler.compute_ahead() and engine.scheduler.reserved_bytes() > 0
    other = engine.send(tiny, "Other", max_tokens=1)
    assert engine.scheduler.lookahead.reserved_bytes == 0
    engine.run()
    expect_follow_up(engine, tiny)
    while engine.scheduler.compute_ahead():
        pass
    computed = sum(length for _, length in passes) - (len(other.prompt_ids) - other.cached_tokens)
    assert engine.scheduler.reserved_bytes() == 0 and max(length for _, length in passes) <= 9
    assert computed == follow_up(engine, tiny).cached_tokens - len("Hi.") == 110
    engine.scheduler.store.check()


@pytest.mark.parametrize("why", ["no room", "no memory", "unloaded"])
def test_it_neither_outgrows_the_budget_nor_loads_a_model(tiny, passes, why, monkeypatch):
    engine = ByHand(cache_bytes=50_000 if why == "no room" else None)
    engine.ask(tiny, "Hi", max_tokens=1)
    if why == "unloaded":
        engine.scheduler.unload(None, "")
    if why == "no memory":
        monkeypatch.setattr("mlx_notebook.engine.loading.device.Device.free_bytes", lambda self: 0)
    passes.clear()
    expect_follow_up(engine, tiny)
    assert not engine.scheduler.compute_ahead() and not passes
