import pytest
from support.mock_server import MockServer, says

import mlx_notebook as mn


@pytest.fixture
def server():
    """A mock server that echoes, and that every request goes to unless it says otherwise."""
    server = MockServer()
    mn.configure(model="m", base_url=server.url)
    yield server
    server.close()


@pytest.fixture
def other():
    """A second server, which always says "other"."""
    server = MockServer(lambda body: says("other"))
    yield server
    server.close()
