"""An exception as a short report of the user's own code.

A recording keys on this text, so it leaves out what differs between machines and runs: the paths of source files, the
numbers of cells, objects' addresses, and the insides of libraries.
"""

import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from mlx_notebook.chat.values.user_code import is_installed

TRACEBACK_CHARACTERS = 3_000
MESSAGE_CHARACTERS = 1_000
MAX_CHAINED = 3
_ADDRESS = re.compile(r"(?<= at )0x[0-9a-fA-F]+")


def describe_error(error: BaseException) -> str:
    report = "\n\nThat led to:\n\n".join(map(_report, reversed(list(itertools.islice(_chain(error), MAX_CHAINED)))))
    return shortened(report, TRACEBACK_CHARACTERS + MESSAGE_CHARACTERS)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, then the one that caused it or that was being handled, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _report(error: BaseException) -> str:
    places = (_place(frame, line) for frame, line in traceback.walk_tb(error.__traceback__))
    # Frames that read alike are told once: those of one library, and those of a function that calls itself.
    steps = [place for place, _ in itertools.groupby(places)]
    # The frames of whatever called the user's code come first.
    steps = steps[1:] if steps[:1] in (["  Inside IPython"], ["  Inside mlx_notebook"]) else steps
    header = ["Traceback (most recent call last):", shortened("\n".join(steps), TRACEBACK_CHARACTERS)] if steps else []
    return "\n".join([*header, shortened(_summary(error), MESSAGE_CHARACTERS)])


def _place(frame: FrameType, line: int) -> str:
    module, file = str(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return "  Inside Python's standard library"
    if package == "mlx_notebook" or (module != "__main__" and is_installed(file)):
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
    notes = [note for note in getattr(error, "__notes__", ()) if isinstance(note, str)]
    return "\n  ".join([own, *notes, *map(_summary, grouped)])


def shortened(text: str, limit: int) -> str:
    """The text, or its two ends with a line between them that says how much is missing."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"
