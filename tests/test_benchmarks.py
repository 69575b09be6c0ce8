"""The benchmarks are too long to run here, but they must not rot unnoticed."""

import importlib
import pkgutil

import pytest
from support.kernels import run_python

import benchmarks

DRAFTS = """
import itertools, IPython
from benchmarks import drafts
from support import scripted

shell = IPython.InteractiveShell.instance()
shell.run_cell("%load_ext mlx_notebook")
scripted.install(pause=0.01)
shell.user_ns["numbers"] = itertools.count(step={changes_text})
drafts.compare("A case", None, "Reply number {{{{ next(numbers) }}}}", at_least=1)
"""


@pytest.mark.slow
def test_every_benchmark_imports():
    names = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - {"__main__"}
    modules = [importlib.import_module(f"benchmarks.{name}") for name in sorted(names)]
    assert sum(hasattr(module, "main") for module in modules) >= 10


@pytest.mark.slow
def test_the_drafts_benchmark_fails_if_drafts_change_the_text(tmp_path):
    results = [run_python(DRAFTS.format(changes_text=changes), IPYTHONDIR=str(tmp_path)) for changes in (False, True)]
    assert [result.returncode for result in results] == [0, 1], results
    assert "same text" in results[0].stdout and "DIFFERENT TEXT" in results[1].stderr
