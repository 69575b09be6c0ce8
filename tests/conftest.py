import os
import secrets
import signal
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import hub_models, scripted

import mlx_notebook as mn
from mlx_notebook.backends.recording import environment
from mlx_notebook.backends.remote.api_key import KEY_VARIABLE
from mlx_notebook.chat.options.declarations import SETTINGS
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.store.runs import kept

# The tiny models are float32, and tests compare them to 1e-3. A GPU would otherwise multiply with 10-bit mantissas.
os.environ["MLX_ENABLE_TF32"] = "0"
# No test, and no process that one starts, may use the developer's disk cache. Its own tests name another folder.
os.environ["MLX_NOTEBOOK_DISK_CACHE"] = "0"
# A shell starts a background job with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

QUICK = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=100, **QUICK)
settings.register_profile("long", max_examples=1500, **QUICK)
settings.load_profile("quick")

# A test that takes one of these fixtures is slow. Any other that starts a process is marked by hand.
SLOW_FIXTURES = {"smol", "running_lab", "kernel", "spawn"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the marks before `-m` selects."""
    for item in items:
        if isinstance(item, pytest.Function) and SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def pinned_hub(request):
    """Keep every test off the Hub. Only slow tests use the real models, so a quick run downloads nothing."""
    folders = {}
    if any(item.get_closest_marker("slow") for item in request.session.items):
        for name in (hub_models.SMOL, hub_models.SMOL_VLM, hub_models.GRANITE):
            try:
                folders[name] = hub_models.model_folder(name)
            except OSError as error:
                warnings.warn(f"Tests that need {name} will fail, as its download did: {error}", stacklevel=1)
    with hub_models.pinned_hub(folders):
        yield


@pytest.fixture(autouse=True)
def clean_runtime(request, monkeypatch, tmp_path_factory):
    """Undo whatever a test did to the default runtime, and hide the variables that steer recordings, and any key."""
    for name in (environment.MODE, environment.DEFAULT_MODE, environment.JOURNAL, KEY_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    # A test's runs are kept in a folder that no other test has, unless it changes the working directory itself.
    start, own = Path.cwd(), tmp_path_factory.getbasetemp() / f"runs-{secrets.token_hex(8)}"
    monkeypatch.setattr(kept, "folder_here", lambda: own if Path.cwd() == start else Path(kept.FOLDER).absolute())
    notify = runtime.notify
    yield
    runtime.pending.cancel()
    runtime.router.recorder, runtime.notify = None, notify
    # The real model takes seconds to load, so it stays loaded for the next test.
    if "smol" not in request.fixturenames:
        runtime.shut_down()
    mn.configure(**dict.fromkeys(SETTINGS))
    mn.sessions.clear()


@pytest.fixture
def engine():
    """A scripted engine, which echoes each request at once unless the test sets its `manual`."""
    return scripted.install()


@pytest.fixture
def on_mlx_lm(monkeypatch):
    """Give every model the mlx-lm runner, as a GPU does. On a Linux CPU, `tiny` otherwise has the fused one."""
    from mlx_notebook.engine.runners import selection

    monkeypatch.setattr(selection, "native_kernels", lambda: selection.NoKernels("a test asked for it"))


@pytest.fixture(params=["fused", "mlx-lm"])
def each_runner(request):
    """Run a test once on each runner. Its value is the class of the runner that `tiny` gets."""
    from mlx_notebook.engine.runners import selection

    if request.param == "mlx-lm":
        request.getfixturevalue("on_mlx_lm")
        return selection.MlxLmRunner
    if isinstance(kernels := selection.native_kernels(), selection.NoKernels) and not kernels.is_a_fault:
        pytest.skip(kernels.reason)
    return selection.FusedRunner


@pytest.fixture
def passes(monkeypatch):
    """A list that gains the shape of every pass on either runner, as (rows, tokens in the longest)."""
    from mlx_notebook.engine.runners.fused.network import Network
    from mlx_notebook.engine.runners.mlx_lm.runner import MlxLmRunner

    shapes, run_mlx_lm, run_fused = [], MlxLmRunner.run_network, Network.run

    def on_mlx_lm(runner, tokens, layers):
        shapes.append(tokens.shape)
        return run_mlx_lm(runner, tokens, layers)

    def on_fused(network, feeds):
        shapes.append((len(feeds), max(len(feed.tokens) for feed in feeds)))
        return run_fused(network, feeds)

    monkeypatch.setattr(MlxLmRunner, "run_network", on_mlx_lm)
    monkeypatch.setattr(Network, "run", on_fused)
    return shapes


@pytest.fixture
def smol():
    """The real model's name, with no revision: `pinned_hub` decides its commit."""
    return hub_models.SMOL


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from support.tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def running_servers(tmp_path_factory):
    from support.real_servers import Servers

    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


@pytest.fixture
def real_server(running_servers, monkeypatch):
    """A function from a name in `real_servers.KINDS` to the `ModelSpec` of the reciting model on such a server."""
    monkeypatch.setenv(KEY_VARIABLE, running_servers.key)
    return running_servers.model_on


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """A function from a name in `tiny.FAMILIES` to the folder of a tiny random model of that family."""
    from support.tiny import CONFIGS, write_model

    folders = {}

    def get(family):
        if family not in folders:
            folders[family] = write_model(tmp_path_factory.mktemp(family), CONFIGS[family])
        return folders[family]

    return get
