"""Telling the user's own code from a library's, and finding the variables that it reads."""

import dis
import functools
import sys
from pathlib import PurePath
from types import CodeType

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def is_library(module: object) -> bool:
    """Whether the module of this name was installed, and so is not the notebook or a file that the user edits."""
    if not isinstance(module, str) or module == "__main__":
        return False
    if (package := module.partition(".")[0]) in sys.stdlib_module_names or package == "mlx_notebook":
        return True
    return is_installed(vars(sys.modules[package]).get("__file__") or "") if package in sys.modules else True


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a module's file is compiled, or is among the installed packages."""
    return not file.endswith(".py") or not _LIBRARY_FOLDERS.isdisjoint(PurePath(file).parts)


@functools.lru_cache(maxsize=1024)
def globals_read(code: CodeType) -> frozenset[str]:
    """The global names that it loads, and those that its inner functions and comprehensions do."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return frozenset(own).union(*(globals_read(each) for each in code.co_consts if isinstance(each, CodeType)))
