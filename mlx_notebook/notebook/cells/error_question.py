"""The question that `%chat explain` asks about a cell's error.

A recording keys on this text, so it leaves out what differs between machines and runs: the paths of source files, the
numbers of cells, objects' addresses, and the insides of libraries.
"""

import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType

from mlx_notebook.formatting import encodable

CELL_CHARACTERS = 4_000
TRACEBACK_CHARACTERS = 3_000
MESSAGE_CHARACTERS = 1_000
MAX_CHAINED = 3
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]+")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def question_about(error: BaseException, cell: str) -> str:
    report = "\n\nThat led to:\n\n".join(map(_report, reversed(list(itertools.islice(_chain(error), MAX_CHAINED)))))
    return encodable(
        "This Python cell failed:\n\n"
        f"{_fenced(_shortened(cell.strip(), CELL_CHARACTERS), 'python')}\n\n"
        f"{_fenced(_shortened(report, TRACEBACK_CHARACTERS + MESSAGE_CHARACTERS))}\n\n"
        "What caused the error, and how do I fix it?"
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then the one that caused it or that was being handled, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _report(error: BaseException) -> str:
    places = (_place(frame, line) for frame, line in traceback.walk_tb(error.__traceback__))
    # Frames that read alike are told once: those of one library, and those of a function that calls itself.
    steps = [place for place, _ in itertools.groupby(places)]
    # The shell's own frames come before the cell's.
    steps = steps[1:] if steps[:1] == ["  Inside IPython"] else steps
    header = ["Traceback (most recent call last):", _shortened("\n".join(steps), TRACEBACK_CHARACTERS)] if steps else []
    return "\n".join([*header, _shortened(_summary(error), MESSAGE_CHARACTERS)])


def _place(frame: FrameType, line: int) -> str:
    module, file = str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return "  Inside Python's standard library"
    is_compiled = module != "__main__" and not file.endswith(".py")
    if package == "mlx_notebook" or is_compiled or _LIBRARY_FOLDERS.intersection(PurePath(file).parts):
        return f"  Inside {package}"
    where = "A cell" if module == "__main__" else f"The module {module}"
    # Only some versions of Python give a comprehension a frame, so code with no name of its own is not named.
    function = "" if frame.f_code.co_name.startswith("<") else f", in {frame.f_code.co_name}"
    return f"  {where}, line {line}{function}\n    {linecache.getline(file, line).strip()}".rstrip()


def _summary(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{type(error).__name__} in line {error.lineno}: {error.msg}\n    {(error.text or '').strip()}".rstrip()
    # This gives the message even if the error's own `__str__` raises.
    message = str(traceback.TracebackException(type(error), error, None, limit=0))
    own = f"{type(error).__name__}: {_ADDRESS.sub('0x…', message)}".removesuffix(": ")
    grouped = error.exceptions[:MAX_CHAINED] if isinstance(error, BaseExceptionGroup) else ()
    return "\n  ".join([own, *map(_summary, grouped)])


def _shortened(text: str, limit: int) -> str:
    """The text, or its two ends with a line between them that says how much is missing."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
