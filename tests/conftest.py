import json

import pytest
from hypothesis import HealthCheck, settings
from support import needs, scripted

import mlx_notebook as mn
from mlx_notebook.backends.recording import environment
from mlx_notebook.chat.options.declarations import SETTINGS
from mlx_notebook.chat.runtime import default_runtime as runtime

QUICK = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, **QUICK)
settings.register_profile("long", max_examples=1500, **QUICK)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def clean_runtime(request, monkeypatch):
    for name in (environment.MODE, environment.DEFAULT_MODE, environment.JOURNAL):
        monkeypatch.delenv(name, raising=False)
    notify = runtime.notify
    yield
    runtime.pending.cancel()
    runtime.router.recorder, runtime.notify = None, notify
    if "smol" not in request.fixturenames:  # loading it again would take seconds
        runtime.shut_down()
    mn.configure(**dict.fromkeys(SETTINGS))
    mn.sessions.clear()


@pytest.fixture
def engine():
    """Echoes at once, unless a test sets `manual`."""
    return scripted.install()


@pytest.fixture
def smol():
    return needs.SMOL


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    from support.tiny import write_model

    folders = {}

    def get(family):
        if family not in folders:
            config = json.loads(needs.shared("tiny-models.json").read_text())[family]
            folders[family] = write_model(tmp_path_factory.mktemp(family), config)
        return folders[family]

    return get
