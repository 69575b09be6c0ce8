"""What the JupyterLab extension reports of a notebook. js/extension/page-report.js writes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

VERSION = 1


class PageCell(NamedTuple):
    """A code cell on screen."""

    id: str
    number: int  # counted from 1, over cells of every type
    source: str  # empty unless it mentions a chat magic
    outputs: Sequence[Mapping[str, Any]]  # the `place` metadata of each of its outputs that has any


@dataclass(frozen=True)
class Page:
    document: str  # tells apart notebooks that share a kernel
    cells: tuple[PageCell, ...]
    visit: str | None = None  # differs each time that the notebook is opened or its page reloaded
    asks_for_stale_after: int | None = None  # Run stale cells has got as far as the cell of this number


def read_page(metadata: Mapping[str, Any]) -> Page | None:
    """The report in an execute request's metadata. None without the extension, or with one of another version."""
    report = metadata.get("mlx_notebook")
    if not (isinstance(report, dict) and report.get("version") == VERSION):
        return None
    cells = map(itemgetter(*PageCell._fields), report["cells"])
    return Page(report["document"], tuple(map(PageCell._make, cells)), report.get("visit"), report.get("stale_after"))
