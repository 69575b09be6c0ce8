"""Getting a %%chat cell's body to the magic as it was typed, although IPython takes every cell for code."""

from mlx_notebook.notebook.cells.cell_source import TAKE_PYTHON, split_magics


def keep_body_as_typed(lines: list[str]) -> list[str]:
    """Call the magic before IPython strips `>>> ` prompts from the cell, or refuses an empty body."""
    magics = split_magics("".join(lines))
    if not magics:
        return lines
    # Any other outer magic gets the text. If it runs that as a cell, the text comes through here again.
    *outer, innermost = magics[: next(i for i, magic in enumerate(magics) if magic.name not in TAKE_PYTHON) + 1]
    code = _call(innermost.name, innermost.line, innermost.body or "\n")
    for magic in reversed(outer):
        code = _call(magic.name, magic.line, code)
    return [code]


# This keeps terminal IPython from applying it when it decides whether a cell is complete.
keep_body_as_typed.has_side_effects = True  # type: ignore[attr-defined]


def _call(name: str, line: str, body: str) -> str:
    # IPython strips the line of every magic. That of %%chat may end in a quoted or escaped space.
    return f"get_ipython().run_cell_magic({name!r}, {line if name == 'chat' else line.strip()!r}, {body!r})\n"
