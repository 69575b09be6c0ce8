"""What some tests need from the machine. Without it they skip, and under CI=true they fail."""

import os
import shutil
from pathlib import Path

import pytest

from support import hub_models

REPOSITORY = Path(__file__).resolve().parents[2]
SMOL = hub_models.SMOL


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def shared(name):
    path = REPOSITORY.parent / "shared" / name
    if not path.exists():
        missing(f"../shared/{name} is missing")
    return path


def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        missing("Chromium is missing: put it on PATH, or set CHROMIUM")
    return path


def program(name):
    path = shutil.which(name)
    if not path:
        missing(f"{name} is missing: put it on PATH")
    return path
