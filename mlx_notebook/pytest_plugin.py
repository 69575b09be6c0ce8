"""The pytest plugin: it adds `--chat-mode`, and has nbval compare replies by their content.

Every pytest run in the environment imports this module, so it imports almost nothing.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from mlx_notebook.backends.recording import environment

_journal = pytest.StashKey[Path]()
# In a kernel that has not loaded the extension this raises, and nobody sees that, since the request is silent.
_EXCUSE_FAILURES = "__import__('sys').modules['mlx_notebook.notebook.extension'].notebook.excuse_failures()"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("mlx_notebook").addoption(
        "--chat-mode",
        choices=environment.MODES,
        help="How notebooks use their recordings: replay (the default) needs no model, "
        "verify checks each reply against the model, and auto generates what is missing.",
    )


def pytest_configure(config: pytest.Config) -> None:
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    patch.setattr(environment, "process_default_mode", "replay")
    mode = config.getoption("--chat-mode")
    if mode:
        patch.setenv(environment.MODE, mode)
    runs_nbval = config.getoption("--nbval", False) or config.getoption("--nbval-lax", False)
    if mode or runs_nbval:
        patch.setenv(environment.DEFAULT_MODE, "replay")
        patch.setenv(environment.DISK_CACHE, environment.disk_cache_when_checking())
        # A pytest-xdist worker inherits its controller's journal, so that one summary counts every reply.
        if not hasattr(config, "workerinput"):
            handle, name = tempfile.mkstemp(prefix="mlx_notebook-", suffix=".jsonl")
            os.close(handle)
            config.stash[_journal] = Path(name)
            config.add_cleanup(Path(name).unlink)
            patch.setenv(environment.JOURNAL, name)


def pytest_itemcollected(item: Any) -> None:
    """Narrow what each of nbval's cells compares. nbval has no hook for that, so its method is wrapped."""
    nbval = sys.modules.get("nbval.plugin")
    if nbval and isinstance(item, nbval.IPyNbCell):
        from mlx_notebook.output_comparison import comparable

        compare = item.compare_outputs
        item.compare_outputs = lambda running, saved: compare(*comparable(running, saved))


def pytest_runtest_teardown(item: Any) -> None:
    """A failure that the notebook expects, with the tag raises-exception, must not refuse the cells below it."""
    nbval = sys.modules.get("nbval.plugin")
    if nbval and isinstance(item, nbval.IPyNbCell) and item.options["check_exception"] and item.parent.kernel:
        item.parent.kernel.kc.execute(_EXCUSE_FAILURES, silent=True, store_history=False, stop_on_error=False)


# The annotation is quoted because pytest has exported that class only since version 8.4.
def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    journal = config.stash.get(_journal, None)
    records = [json.loads(line) for line in journal.read_text().splitlines()] if journal else []
    # nbval shows nothing of a cell that passes, so this is the only place where CI's reader sees a sweep's warning.
    for warning in (record["text"] for record in records if record["event"] == "warning"):
        terminalreporter.write_line(f"mlx_notebook: warning: {warning}", yellow=True)
    events = Counter(record["event"] for record in records if record["event"] != "warning")
    if not events:
        return
    summary = f"mlx_notebook: {events['replayed']} replies replayed, {events['verified']} verified"
    if events["verified"]:
        summary += f" (largest margin {max(record.get('margin', 0) for record in records):.2f})"
    if events["unchecked"]:
        summary += f", {events['unchecked']} unchecked (a server's replies cannot be verified)"
    if events["generated"]:
        summary += f", {events['generated']} generated"
    terminalreporter.write_line(summary)
    if others := sum(record.get("same_weights") is False for record in records):
        terminalreporter.write_line(f"mlx_notebook: {others} verified against other weights than were recorded")
