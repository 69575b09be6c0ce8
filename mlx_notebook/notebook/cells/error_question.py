"""The question that `%chat explain` asks about a cell's error."""

import re

from mlx_notebook.chat.values.tracebacks import describe_error, shortened
from mlx_notebook.formatting import encodable

CELL_CHARACTERS = 4_000


def question_about(error: BaseException, cell: str) -> str:
    return encodable(
        "This Python cell failed:\n\n"
        f"{_fenced(shortened(cell.strip(), CELL_CHARACTERS), 'python')}\n\n"
        f"{_fenced(describe_error(error))}\n\n"
        "What caused the error, and how do I fix it?"
    )


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
