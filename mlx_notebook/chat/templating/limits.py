"""Making a template pay for its loops and for each large value, before it makes them.

This catches mistakes and is no sandbox: a Python function that a template calls runs as it would in any cell.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from mlx_notebook.chat.templating.budget import CHARACTERS_A_STEP, check_length, counted, spend
from mlx_notebook.chat.templating.values import as_data
from mlx_notebook.protocol.errors import ChatError

MAX_DIGITS = 10_000
CALL_STEPS = 6  # Calling a function or a macro takes about as long as this many other operations.
ITEM_CHARACTERS = 20  # Copying one item of a list takes about as long as copying this many characters.
_SEQUENCES = (str, bytes, list, tuple)
_PERCENT_FIELD = re.compile(r"%(?:\([^)]*\))?[-#0 +]*(\*|\d*)(?:\.(\*|\d*))?.", re.DOTALL)

# These filters and builtins read all of their first argument.
_READING_FILTERS = {
    *("batch", "groupby", "join", "list", "map", "max", "min", "reject", "rejectattr", "reverse", "select"),
    *("selectattr", "slice", "sort", "sum", "unique"),
}
_READING_BUILTINS: tuple[Any, ...] = (all, any, dict, frozenset, list, max, min, set, sorted, sum, tuple)
# These filters and methods of a string go through all of the text that they are given.
_SCANNING = {
    *("capitalize", "casefold", "e", "encode", "escape", "forceescape", "lower", "pprint", "split", "splitlines"),
    *("striptags", "title", "upper", "urlencode", "urlize", "wordcount"),
}


def _padding(text: Any, width: int = 0, *_: Any) -> int:
    return width - len(text)


def _replacing(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    found = text.count(old)
    return (found if count is None or count < 0 else min(found, count)) * (len(str(new)) - len(str(old)))


def _width(indent: int | str | None) -> int:
    return len(indent) if isinstance(indent, str) else indent or 0


def _json_indentation(value: Any, indent: int | str | None = None) -> int:
    if type(value) not in (list, tuple, dict):
        return 0
    # Reading the value as data pays for all that is nested in it.
    return _width(indent) * len(as_data(value))


def _percent_padding(text: str, values: Any) -> int:
    sizes = [size for field in _PERCENT_FIELD.findall(text) for size in field]
    given = [abs(value) for value in values if isinstance(value, int)] if "*" in sizes else []
    return sum(int(size) for size in sizes if size.isdigit()) + max(given, default=0)


# Each of these takes the arguments of a filter or of a string's method, and gives how much it would add to the value.
_FILTER_GROWTH: dict[str, Callable[..., int]] = {
    "batch": lambda value, linecount, fill_with=None: 0 if fill_with is None else linecount,
    "center": lambda text, width=80: width - len(text),
    "format": lambda value, *values, **named: _percent_padding(value, values),
    "indent": lambda text, width=4, *_, **__: (text.count("\n") + 1) * _width(width),
    "replace": lambda text, old, new, count=None: _replacing(text, str(old), new, count),
    "round": lambda value, precision=0, method="": _check_digits(abs(precision)),
    "slice": lambda value, slices, fill_with=None: slices * ITEM_CHARACTERS,
    "tojson": _json_indentation,
    "wordwrap": lambda text, width=79, break_long_words=True, wrapstring=None, *_, **__: (
        len(text) // max(width, 1) * _width(wrapstring)
    ),
}
_METHOD_GROWTH: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padding),
    "expandtabs": lambda text, tabsize=8: text.count("\t") * tabsize,
    "replace": _replacing,
}
_FUNCTION_GROWTH: dict[Any, Callable[..., int]] = {
    bytes: operator.index,
    bytearray: operator.index,
    format: lambda value, spec="": format_padding(spec),
    pow: lambda base, exp: _check_power(base, exp),
    # Random words are slow to draw, so each counts for far more than its length.
    jinja2.utils.generate_lorem_ipsum: lambda n=5, html=True, min=20, max=100: n * max * ITEM_CHARACTERS,
}
_LIMITED_NAMES = {"join", "lipsum", *_METHOD_GROWTH, *(f.__name__ for f in [*_READING_BUILTINS, *_FUNCTION_GROWTH])}


def format_padding(spec: str) -> int:
    """The most characters that the width and the precision in a format specification can add."""
    return sum(map(int, re.findall(r"\d+", re.sub(r"^.[<>=^]", "", spec))))


def _check_growth(growth: Callable[..., int], *args: Any, **named: Any) -> None:
    # If the arguments are wrong, the real function is about to say so in its own words.
    with suppress(TypeError, AttributeError):
        check_length(growth(*args, **named))


def _charge_for_copy(value: Any) -> Any:
    """Pay for the copying that made this value, so that a loop cannot make large ones for minutes."""
    if isinstance(value, _SEQUENCES):
        characters = len(value) if isinstance(value, str | bytes) else len(value) * ITEM_CHARACTERS
        if characters >= CHARACTERS_A_STEP:
            spend(characters // CHARACTERS_A_STEP)
    return value


def _check_digits(digits: float) -> int:
    """Refuse a number that is too long, or pay for it. It adds no text, so the result is 0."""
    if digits > MAX_DIGITS:
        raise ChatError(
            f"The template makes a number of more than {MAX_DIGITS:,} digits, which is the limit. Fix the expression."
        )
    spend(int(digits) // 10)
    return 0


def _check_power(base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        _check_digits(min(exponent, 4 * MAX_DIGITS) * math.log10(abs(base)))
    return 0


def _power(base: Any, exponent: Any) -> Any:
    _check_power(base, exponent)
    return base**exponent


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        if (bits := left.bit_length() + right.bit_length()) > 64:
            _check_digits(bits * math.log10(2))
        return left * right
    for items, times in ((left, right), (right, left)):
        if isinstance(items, _SEQUENCES) and hasattr(type(times), "__index__") and getattr(times, "ndim", 0) == 0:
            check_length(len(items) * (int(times) - 1))
    return _charge_for_copy(left * right)


def _add(left: Any, right: Any) -> Any:
    if isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
        check_length(min(len(left), len(right)))
        return _charge_for_copy(left + right)  # type: ignore[operator]
    return left + right


def _remainder(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        _check_growth(_percent_padding, left, right)
        return _charge_for_copy(left % right)
    return left % right


def _concatenate(*parts: Any) -> str:
    """As `a ~ b`. The longest part is free of the limit, since a long text may be cut afterwards."""
    texts = list(map(str, parts))
    lengths = list(map(len, texts))
    check_length(sum(lengths) - max(lengths))
    return _charge_for_copy("".join(texts))


def _charge_for_items(items: Any) -> Any:
    """What a filter or a builtin is about to read. A range or an iterator can be endless, unlike the user's data."""
    if isinstance(items, range):
        return counted(items)
    # Each item of an iterator takes one step to make and another to read.
    return counted(items, 2) if isinstance(items, Iterator) else items


def _limited(function: Any) -> Any:
    """The function, behind a check of its arguments if it is one that can make far more than it is given."""
    owner = function.__self__ if isinstance(function, BuiltinMethodType) else None
    if isinstance(owner, str):
        if function.__name__ == "join":
            return functools.partial(_join, owner)
        if growth := _METHOD_GROWTH.get(function.__name__):
            return _checked(function, functools.partial(growth, owner))
    elif any(function is each for each in _READING_BUILTINS):
        return lambda *args, **named: _charge_for_copy(function(*map(_charge_for_items, args[:1]), *args[1:], **named))
    elif growth := next((growth for each, growth in _FUNCTION_GROWTH.items() if function is each), None):
        return _checked(function, growth)
    return function


def _join(separator: str, items: Any) -> str:
    pieces = list(_charge_for_items(items))
    check_length(len(separator) * (len(pieces) - 1))
    spend(sum(len(piece) for piece in pieces if isinstance(piece, str)) // CHARACTERS_A_STEP)
    return separator.join(pieces)


def _checked(function: Callable[..., Any], growth: Callable[..., int], skip: int = 0) -> Callable[..., Any]:
    def checked(*args: Any, **named: Any) -> Any:
        _check_growth(growth, *args[skip:], **named)
        return _charge_for_copy(function(*args, **named))

    return checked


def _at_run_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter that Jinja will not work out while it compiles, which is outside the budget."""
    return jinja2.pass_context(lambda _context, *args: function(*args))


def add_filters(filters: dict[str, Any]) -> None:
    """Put checks around Jinja's own filters, and add those that `limit` writes into a template."""
    for name, growth in _FILTER_GROWTH.items():
        # Jinja passes its environment or context as the first argument of a filter that is marked so.
        own = filters[name]
        filters[name] = functools.wraps(own)(_checked(own, growth, skip=hasattr(own, "jinja_pass_arg")))
    ours: Mapping[str, Callable[..., Any]] = {
        "Add": _add,
        "Mod": _remainder,
        "Mul": _multiply,
        "Pow": _power,
        "Concat": _concatenate,
        "counted": counted,
        "limited": _limited,
        "paid": _charge_for_copy,
        "read": _charge_for_items,
        "spend": spend,
    }
    filters |= {f"limit {name}": _at_run_time(function) for name, function in ours.items()}


def limit(tree: nodes.Template) -> None:
    """Rewrite a template so that it pays as it goes."""
    _Limiter().visit(tree)


class _Limiter(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        steps = _steps_within(node) if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock) else 0
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _filter_node("counted", node.iter, nodes.Const(1 + steps))
            case nodes.Macro() | nodes.CallBlock():
                node.body.insert(0, nodes.ExprStmt(_filter_node("spend", nodes.Const(CALL_STEPS + steps))))
            case nodes.Add() | nodes.Mod() | nodes.Mul() | nodes.Pow():
                return _filter_node(type(node).__name__, node.left, node.right)
            case nodes.Concat():
                return _filter_node("Concat", *node.nodes)
            case nodes.Call(node=nodes.Name(name="loop"), args=[children]):
                node.args = [_filter_node("counted", children, nodes.Const(3 * CALL_STEPS))]
            case nodes.Call(node=nodes.Getattr(attr=name) as method) if name in _SCANNING:
                method.node = _filter_node("paid", method.node)
            case nodes.Call(node=nodes.Name(name=name) | nodes.Getattr(attr=name)) if name in _LIMITED_NAMES:
                node.node = _filter_node("limited", node.node)
            case nodes.Filter(node=nodes.Expr() as value) if node.name in _READING_FILTERS:
                node.node = _filter_node("read", value)
                return _filter_node("paid", node)
            case nodes.Filter(node=nodes.Expr() as value) if node.name in _SCANNING:
                node.node = _filter_node("paid", value)
        return node


def _filter_node(name: str, value: Any, *args: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(value, f"limit {name}", list(args), [], None, None)


def _steps_within(node: nodes.Node) -> int:
    """The operations in one pass through a loop or a macro. A loop within it pays for its own passes."""
    steps = 0
    for child in node.iter_child_nodes(exclude=("iter",)):
        if isinstance(child, nodes.For):
            steps += CALL_STEPS + _steps_within(nodes.List([child.iter]))
        else:
            is_free = isinstance(
                child, nodes.TemplateData if isinstance(node, nodes.Output) else nodes.Name | nodes.Literal
            )
            is_operation = isinstance(child, nodes.Expr) and not is_free
            steps += (CALL_STEPS if isinstance(child, nodes.Call) else is_operation) + _steps_within(child)
    return steps
