"""Reading a notebook and running it headless, for the commands that need both."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from mlx_notebook.backends.recording import environment
from mlx_notebook.filesystem.files import read_text
from mlx_notebook.protocol.errors import ChatError, one_line


class CellFailed(Exception):
    def __init__(self, number: int, cause: str) -> None:
        self.number, self.cause = number, cause  # Code cells are counted from 1.


def read_notebook(path: Path, name: str) -> tuple[str, Any]:
    """Its text, and what nbformat makes of that."""
    try:
        text = read_text(path)
        return text, nbformat.reads(text, as_version=4)
    except OSError as error:
        raise ChatError(f"Cannot read {name}: {error.strerror}. Check the name.") from None
    except Exception as error:
        raise ChatError(f"{name} is not a notebook: {one_line(error)}") from None


def run_notebook(
    notebook: Any, folder: Path, steering: Mapping[str, str], aside: Callable[[int | None], str] | None = None
) -> list[Any]:
    """Execute it in place, and return the journal that its kernel's recorders wrote. Raises CellFailed.

    `aside` gives code to run unseen: before the first cell, where it gets None, and after the cell at each index.
    """
    with tempfile.TemporaryDirectory() as scratch:
        (journal := Path(scratch, "journal.jsonl")).touch()
        steering = {
            environment.JOURNAL: str(journal),
            environment.DISK_CACHE: environment.disk_cache_when_checking(),
            **steering,
        }
        client = NotebookClient(
            notebook,
            timeout=None,
            record_timing=False,
            store_widget_state=False,
            coalesce_streams=True,
            resources={"metadata": {"path": str(folder)}},
        )

        async def run_aside(cell_index: int | None = None, **_: Any) -> None:
            if aside and client.kc:
                reply = await client.async_wait_for_reply(client.kc.execute(aside(cell_index), silent=True))
                if reply and (content := reply["content"])["status"] == "error":
                    raise CellFailed(client.code_cells_executed, f"{content['ename']}: {content['evalue']}")

        async def after_cell(execute_reply: Any, cell_index: int, **_: Any) -> None:
            if execute_reply["content"]["status"] == "ok":
                await run_aside(cell_index)

        client.on_notebook_start, client.on_cell_executed = run_aside, after_cell
        manager = client.create_kernel_manager()
        manager.transport, manager.ip = "ipc", str(Path(scratch, "kernel"))  # Unlike TCP, this opens no port.
        try:
            client.execute(env={**os.environ, **steering}, stderr=subprocess.DEVNULL if aside else None)
        except CellExecutionError as error:
            raise CellFailed(client.code_cells_executed, f"{error.ename}: {error.evalue}") from None
        return [json.loads(line) for line in journal.read_text().splitlines()]
