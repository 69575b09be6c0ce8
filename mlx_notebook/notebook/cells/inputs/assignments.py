"""What a Python cell's source plainly assigns. This finds an assignment even if it leaves the value as it was."""

import ast
import functools
import re
import warnings

from mlx_notebook.chat.log.inputs import Source
from mlx_notebook.chat.options.resolution import main_name

_MAGIC_LINE = re.compile(r"^([ \t]*)[%!].*", re.MULTILINE)
_CONFIG = re.compile(r"^%config +ChatMagics\.(\w+) *=", re.MULTILINE)


def assigned_by(source: str) -> set[Source]:
    """The variables and defaults that its top-level statements set, in whole or in part."""
    found = {Source("default", main_name(name)) for name in _CONFIG.findall(source)}
    for statement in _parsed(source).body:
        match statement:
            case ast.Assign(targets=targets):
                found |= {Source("variable", name) for target in targets for name in _roots(target)}
            case ast.AnnAssign(target=target, value=ast.expr()) | ast.AugAssign(target=target):
                found |= {Source("variable", name) for name in _roots(target)}
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr="configure") | ast.Name(id="configure")) as call):
                found |= {Source("default", main_name(each.arg)) for each in call.keywords if each.arg}
    return found


@functools.lru_cache(maxsize=1)
def stored_by(source: str) -> frozenset[str]:
    """Every name that it may bind, in a loop or a branch too."""
    names = (node for node in ast.walk(_parsed(source)) if isinstance(node, ast.Name))
    return frozenset(node.id for node in names if isinstance(node.ctx, ast.Store))


def _parsed(source: str) -> ast.Module:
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
