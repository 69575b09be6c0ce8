import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from support.scripted import ScriptedEngine

from mlx_notebook.backends import router as module
from mlx_notebook.protocol.backend import Capabilities, EngineSettings, Feature, Status
from mlx_notebook.protocol.errors import ChatError, RecordingError
from mlx_notebook.protocol.events import Finished
from mlx_notebook.protocol.request import ModelSpec
from mlx_notebook.store.recording.contents import Contents


class SpyEngine(ScriptedEngine):
    def __init__(self, settings):
        super().__init__()
        self.settings, self.closed = settings, False
        time.sleep(0.01)  # This gives other threads the time to start a second engine, if they can.

    def configure(self, settings):
        self.settings = settings

    def token_labels(self, model, ids):
        return [str(model.revision)]

    def close(self):
        self.closed = True


@pytest.fixture
def router(monkeypatch):
    monkeypatch.setattr("mlx_notebook.engine.backend.Engine", SpyEngine)
    return module.Router()


@pytest.fixture
def record(router, tmp_path):
    path = tmp_path / "replies.jsonl"
    path.write_text(Contents(date(2020, 2, 3)).text())
    return lambda mode, name=path.name: router.record(name and str(tmp_path / name), mode, lambda: 1.0)


def test_one_engine_starts_on_first_use_and_another_after_closing(router):
    assert router.status() == Status() and router.started_engine is None
    with ThreadPoolExecutor(4) as pool:
        (engine,) = set(pool.map(lambda _: router.route(), range(4)))
    router.close()
    assert engine.closed and router.route() is not engine


def test_settings_reach_an_engine_whether_it_starts_before_or_after(router):
    router.configure(EngineSettings(max_batch=2))
    assert router.engine().settings.max_batch == 2
    router.configure(EngineSettings(max_batch=3))
    assert router.engine().settings.max_batch == 3


def test_a_recording_takes_the_requests_and_sets_the_date_until_it_is_stopped(router, record):
    record("auto")
    assert (router.route(), router.today, router.started_engine) == (router.recorder, date(2020, 2, 3), None)
    record(None, None)
    assert (router.route(), router.today) == (router.engine(), router.first_day)


def test_naming_a_recording_again_keeps_its_back_end_and_a_bad_one_changes_nothing(router, record):
    record("auto")
    first = router.route()
    record("auto")
    pytest.raises(RecordingError, record, "replay", "missing.jsonl")
    assert router.route() is first
    record("replay")
    assert router.route().mode == "replay"


def test_a_feature_that_the_back_end_lacks_is_refused(router, record):
    assert router.default_model() == "scripted" and router.route([Feature.RANDOM_SEED]) is router.engine()
    router.engine().capabilities = Capabilities(frozenset())
    pytest.raises(ChatError, router.route, [Feature.RANDOM_SEED]).match("cannot use a random seed")
    record("auto")
    pytest.raises(RecordingError, router.default_model).match("named model")


def test_a_replay_never_starts_the_engine(router, record):
    record("replay")
    assert router.token_labels(ModelSpec("m"), [1], Finished("end", source="replayed")) is None
    assert router.status(start_engine=True).backend == "not started" and router.started_engine is None


@pytest.mark.parametrize(
    ("model", "source", "revision"),
    [
        (ModelSpec("owner/m"), "verified", "recorded"),
        (ModelSpec("owner/m"), "replayed", "recorded"),
        (ModelSpec("owner/m"), "generated", "None"),
        (ModelSpec("owner/m", "named"), "verified", "named"),
        (ModelSpec("."), "verified", "None"),
    ],
)
def test_labels_come_from_the_model_that_a_reply_was_or_would_be_checked_with(router, model, source, revision):
    assert router.token_labels(model, [1], Finished("end", "recorded", source=source)) == [revision]
