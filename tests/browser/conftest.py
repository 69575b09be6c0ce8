import pytest
from support import needs
from support.lab import start_lab


@pytest.fixture(scope="package")
def running_lab(tmp_path_factory):
    with start_lab(tmp_path_factory.mktemp("lab"), needs.chromium()) as lab:
        yield lab


@pytest.fixture
def lab(running_lab):
    running_lab.outside_requests.clear()
    yield running_lab
    assert running_lab.outside_requests == []
