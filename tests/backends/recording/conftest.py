import pytest
from support.tiny import write_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "replies.jsonl"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")
