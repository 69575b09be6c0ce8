"""A result that shows as sentences and tables, in a notebook and as plain text."""

import itertools
from abc import ABC, abstractmethod
from html import escape
from typing import Any

from mlx_notebook.formatting import encodable, inert
from mlx_notebook.sweeps.results.table import CellTable


class Report(ABC):
    @abstractmethod
    def _parts(self) -> list[str | CellTable]: ...

    def _notes(self) -> list[str]:
        """These stand above the rest, or in plain text below it, and nbval does not compare them."""
        return []

    def __repr__(self) -> str:
        parts = (part.as_text() if isinstance(part, CellTable) else [part] for part in self._parts())
        return inert("\n".join(itertools.chain(*parts, self._notes())))

    def _repr_html_(self) -> str:
        body = "".join(
            part.as_html() if isinstance(part, CellTable) else f'<div style="margin:6px 0">{escape(part)}</div>\n'
            for part in (*self._notes(), *self._parts())
        )
        # The two ignore classes keep MathJax 3 and 2 from reading prices as maths.
        return f'<div class="mlxn-comparison mathjax_ignore tex2jax_ignore">\n{encodable(body)}</div>'

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """Add only the metadata which tells the pytest plugin to compare this output's text, and not its markup."""
        return {}, {"mlx_notebook": {"aside": inert("".join(f"\n{note}" for note in self._notes()))}}
