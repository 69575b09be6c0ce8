import openai
import pytest

import mlx_notebook as mn


@pytest.fixture
def server():
    mn.configure(model="m")
    server = mn.serve()
    yield server
    server.close()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.base_url, api_key=server.api_key, max_retries=0, timeout=60) as client:
        yield client
