import pytest
from support import needs
from support.lab import start_lab


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_in_notebook_7"):
        metafunc.parametrize("running_lab", ["lab", "notebook"], indirect=True, scope="package")


@pytest.fixture(scope="package")
def running_lab(tmp_path_factory, request):
    app = getattr(request, "param", "lab")
    with start_lab(tmp_path_factory.mktemp(app), needs.chromium(), app=app) as lab:
        yield lab


@pytest.fixture
def lab(running_lab):
    running_lab.outside_requests.clear()
    yield running_lab
    assert running_lab.outside_requests == []
