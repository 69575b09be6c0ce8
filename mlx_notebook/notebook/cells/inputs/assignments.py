"""What a Python cell's source plainly assigns. This finds an assignment even if it leaves the value as it was."""

import ast
import functools
import re
import warnings

from mlx_notebook.chat.log.inputs import Input
from mlx_notebook.chat.options.resolution import main_name
from mlx_notebook.notebook.cells.cell_source import TAKE_PYTHON

_MAGIC_LINE = re.compile(r"^([ \t]*)[%!].*", re.MULTILINE)
_WRITEFILE = re.compile(r"\s*%%writefile +(?:-a +)?(\S+)")
_CONFIG = re.compile(r"^%config +ChatMagics\.(\w+) *=", re.MULTILINE)


def assigned_by(source: str) -> set[Input]:
    """The variables, defaults and file that its top-level statements set, in whole or in part."""
    found = {Input("default", main_name(name)) for name in _CONFIG.findall(source)}
    if written := _WRITEFILE.match(source):
        found.add(Input("file", written[1]))
    for statement in _parsed(source).body:
        match statement:
            case ast.Assign(targets=targets):
                found |= {Input("variable", name) for target in targets for name in _roots(target)}
            case ast.AnnAssign(target=target, value=ast.expr()) | ast.AugAssign(target=target) | ast.For(target=target):
                found |= {Input("variable", name) for name in _roots(target)}
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                found |= {Input("variable", _imported_as(each)) for each in aliases}
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="configure") | ast.Name(id="configure")) as call):
                found |= {Input("default", main_name(each.arg)) for each in call.keywords if each.arg}
    return found


@functools.lru_cache(maxsize=1)
def stored_by(source: str) -> frozenset[str]:
    """Every name that it may bind, in a loop or a branch too."""
    nodes = list(ast.walk(_parsed(source)))
    stored = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return frozenset(stored).union(_imported_as(node) for node in nodes if isinstance(node, ast.alias))


def _imported_as(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _parsed(source: str) -> ast.Module:
    if (magic := re.match(r"\s*%%(\w+)", source)) and magic[1] not in TAKE_PYTHON:
        return ast.Module([], [])
    try:
        # IPython has already shown any warning about this code.
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_MAGIC_LINE.sub(r"\1pass", source))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _roots(target: ast.expr) -> list[str]:
    match target:
        case ast.Name(id=name):
            return [name]
        case ast.Subscript(value=inner) | ast.Attribute(value=inner) | ast.Starred(value=inner):
            return _roots(inner)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return [name for item in items for name in _roots(item)]
    return []
