import pytest
from support.mock_server import MockServer

import mlx_notebook as mn


@pytest.fixture
def server():
    """A mock server that echoes, and that every request goes to unless it says otherwise."""
    server = MockServer()
    mn.configure(model="m", base_url=server.url)
    yield server
    server.close()
