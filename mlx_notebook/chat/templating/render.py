"""Prompts as Jinja templates over the user's variables."""

import builtins
import functools
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.filters import make_attrgetter
from jinja2.utils import missing

from mlx_notebook.chat.replies.reply import in_prompt
from mlx_notebook.chat.templating import sandbox
from mlx_notebook.chat.templating.including import IncludeAsText
from mlx_notebook.chat.templating.length import joined
from mlx_notebook.chat.templating.pictured import with_images
from mlx_notebook.chat.templating.values import NotData, as_data, as_items, as_output, is_missing
from mlx_notebook.chat.values.confinement import confinement
from mlx_notebook.chat.values.lookups import note_names
from mlx_notebook.protocol.errors import ChatError, did_you_mean, one_line

# This is a name in single braces, as `str.format` takes it or an f-string leaves `{{ name }}`.
# LaTeX's `x^{n}` and a shell's `${x}` do not match.
SINGLE_BRACES = re.compile(r"(?<![\w{}$^\\])\{ *([^\W\d]\w*) *\}(?!\})")


class _UnknownName(Exception):
    pass


class _Undefined(jinja2.StrictUndefined):
    """Raises _UnknownName for a missing variable, so that the error can suggest a near one."""

    def __init__(self, hint: str | None = None, obj: Any = missing, name: Any = None, **more: Any) -> None:
        if hint is None and obj is missing:
            hint, more = name, {"exc": _UnknownName}
        super().__init__(hint, obj, name, **more)


_SETTINGS: dict[str, Any] = {
    "trim_blocks": True,
    "lstrip_blocks": True,
    "keep_trailing_newline": True,
    "undefined": _Undefined,
    "finalize": as_output,
    "extensions": [IncludeAsText],
    # Comments get markers that nobody types, so that shell code such as `${#array}` stays text.
    "comment_start_string": "\0comment",
    "comment_end_string": "comment\0",
}
_environment, _sandbox = jinja2.Environment(**_SETTINGS), sandbox.Sandbox(**_SETTINGS)


class _DataFormatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return super().convert_field(as_data(value), conversion) if conversion else value

    def format_field(self, value: Any, format_spec: str) -> str:
        return format(value if format_spec else as_data(value), format_spec)


class _Format(str):
    """A format string that puts in each value's data, whole."""

    def format(self, /, *values: Any, **named: Any) -> str:
        return _DataFormatter().vformat(self, values, named)

    def format_map(self, named: Any) -> str:
        return _DataFormatter().vformat(self, (), named)

    def __mod__(self, values: Any) -> str:
        return super().__mod__(as_data(values))


@jinja2.pass_environment
def _join(
    environment: jinja2.Environment, value: Iterable[Any], d: Any = "", attribute: str | int | None = None
) -> str:
    """Jinja's `join` filter, with its parameters' names, over each item's data."""
    items = value if attribute is None else map(make_attrgetter(environment, attribute), value)
    return str(as_data(d)).join(str(as_data(item)) for item in items)


# Each of these filters would otherwise use the `str` of its value or of its arguments.
_TEXT_FILTERS = {
    *("capitalize", "center", "e", "escape", "forceescape", "format", "indent", "lower", "pprint", "replace"),
    *("safe", "string", "striptags", "title", "trim", "truncate", "upper", "wordcount", "wordwrap"),
}
_environment.filters["as_data"] = as_data
_environment.filters["as_text"] = lambda value: str(as_data(value))
_environment.filters["as_format"] = lambda value: _Format(value) if type(value) is str else value
_environment.filters["join"] = _join
_sandbox.filters = _environment.filters


def _through(filter: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, filter, [], [], None, None)


def _keep_data_whole(tree: nodes.Template) -> None:
    """Rewrite each expression that turns a value into text, since `finalize` sees only the final result."""
    for node in list(tree.find_all((nodes.Concat, nodes.Filter, nodes.Mod, nodes.Getattr, nodes.Call))):
        match node:
            case nodes.Concat():
                node.nodes = [_through("as_data", part) for part in node.nodes]
            case nodes.Filter(node=nodes.Expr() as value) if node.name in _TEXT_FILTERS:
                node.node = _through("as_data" if node.name == "pprint" else "as_text", value)
                _keep_arguments_whole(node)
            case nodes.Mod():
                node.left = _through("as_format", node.left)
            case nodes.Getattr(attr="format" | "format_map"):
                node.node = _through("as_format", node.node)
            case nodes.Call(node=nodes.Name(name="str" | "repr")):
                _keep_arguments_whole(node)


def _keep_arguments_whole(node: nodes.Filter | nodes.Call) -> None:
    node.args = [_through("as_data", argument) for argument in node.args]
    for keyword in node.kwargs:
        keyword.value = _through("as_data", keyword.value)


def _builtins_in(tree: nodes.Template, offered: Mapping[str, Any]) -> dict[str, Any]:
    """The builtins that it uses as functions. A bare `input` or `id` is far likelier to be a missing column."""
    used: list[Any] = [node.node for node in tree.find_all(nodes.Getattr)]
    for call in tree.find_all(nodes.Call):
        used += [call.node, *call.args, *(keyword.value for keyword in call.kwargs)]
    names = {node.name for node in used if isinstance(node, nodes.Name)}
    return {name: offered[name] for name in names & offered.keys()}


def _names_read(tree: nodes.Template) -> frozenset[str]:
    # Jinja's own search leaves out its global functions, such as `range`, which a variable may hide.
    mentioned = {node.name for node in tree.find_all(nodes.Name)}
    return frozenset(meta.find_undeclared_variables(tree) | (mentioned & _environment.globals.keys()))


@dataclass(frozen=True)
class _Compiled:
    template: jinja2.Template
    source: str
    names: frozenset[str]  # the variables that it reads, without those that it sets itself
    builtins: dict[str, Any]
    is_lone: bool  # the source is one `{{ expression }}`, whose value the template sets as `value`

    def values(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        note_names(self.source, self.names)
        return self.builtins | {name: variables[name] for name in self.names if name in variables}

    def lone_value(self, variables: Mapping[str, Any]) -> Any:
        return vars(self.template.make_module(self.values(variables)))["value"]

    def text(self, variables: Mapping[str, Any]) -> str:
        return joined(self.template.generate(self.values(variables)))


def parse(source: str) -> nodes.Template:
    return _environment.parse(source)


def _compile(source: str, keep_lone_value: bool = False) -> _Compiled:
    return _compile_in(_sandbox if confinement.get() else _environment, source, keep_lone_value)


@functools.lru_cache(maxsize=256)
def _compile_in(environment: jinja2.Environment, source: str, keep_lone_value: bool) -> _Compiled:
    tree = environment.parse(source)
    names = _names_read(tree)
    used_builtins, is_lone = _builtins_in(tree, sandbox.BUILTINS if environment.sandboxed else vars(builtins)), False
    _keep_data_whole(tree)
    match tree.body:
        case [nodes.Output(nodes=[expression])] if keep_lone_value and source.startswith("{{"):
            tree.body, is_lone = [nodes.Assign(nodes.Name("value", "store"), expression)], True
    tree.set_lineno(1).set_environment(environment)
    template = environment.from_string(tree)
    template.globals = dict(template.globals)  # Each rendering copies these, which is slow for Jinja's ChainMap.
    return _Compiled(template, source, names, used_builtins, is_lone)


def is_template(source: str) -> bool:
    return "{{" in source or "{%" in source


def names_in(source: str) -> set[str]:
    """The variables that a template mentions. One that does not parse mentions none."""
    try:
        return set(_compile(source).names) if is_template(source) else set()
    except jinja2.TemplateSyntaxError:
        return set()


def render(source: str, variables: Mapping[str, Any], advice: str = "Fix it") -> str:
    """The template's text. Raises ChatError, with `advice` if the fault is in its syntax."""
    if not is_template(source):
        return source
    with _explained(source, variables, advice):
        return _compile(source).text(variables)


def render_message(source: str, variables: Mapping[str, Any], advice: str = "Fix it") -> str:
    """As `render`, but for a user's message, which may have images. It is then `Pictured`."""
    return with_images(lambda: render(source, variables, advice))


def render_object(source: str, variables: Mapping[str, Any], advice: str = "Fix it") -> Any:
    """The value itself if the template is a lone `{{ expression }}`, and otherwise its text."""
    if not is_template(source):
        return source
    with _explained(source, variables, advice):
        compiled = _compile(source, keep_lone_value=True)
        if not compiled.is_lone:
            return compiled.text(variables)
        value = compiled.lone_value(variables)
        return str(value) if isinstance(value, jinja2.Undefined) else value  # That raises, and names it.


def render_option(source: str, variables: Mapping[str, Any], repeats: bool, advice: str = "Fix it") -> list[str]:
    """An option's values.

    A lone `{{ expression }}` gives none if it is missing or empty, and its items if the option repeats.
    """
    if not is_template(source):
        return [source]
    with _explained(source, variables, advice):
        compiled = _compile(source, keep_lone_value=True)
        if not compiled.is_lone:
            return [compiled.text(variables)]
        value = compiled.lone_value(variables)
        if is_missing(value) or (isinstance(value, str) and not value):
            return []
        return [str(as_data(item)) for item in (as_items(value) if repeats else [value])]


@contextmanager
def _explained(source: str, variables: Mapping[str, Any], advice: str) -> Iterator[None]:
    marker = in_prompt.set(True)
    try:
        yield
    except ChatError:
        raise
    except NotData as error:
        raise ChatError(f"{_name_of(error.value, source, variables)} {error}.") from None
    except jinja2.TemplateSyntaxError as error:
        raise ChatError(f"Line {error.lineno} is not valid Jinja ({error.message}). {advice}.") from None
    except _UnknownName as error:
        raise unknown_name(error.args[0], variables) from None
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise ChatError(f"The template failed ({cause}). Fix the expression.") from None
    finally:
        in_prompt.reset(marker)


def _name_of(value: Any, source: str, variables: Mapping[str, Any]) -> str:
    name = next((name for name in sorted(names_in(source)) if variables.get(name) is value), None)
    if name is None and isinstance(own := getattr(value, "__name__", None), str):
        name = own
    return f"`{name}`" if name else f"A value of type {type(value).__name__} in the template"


def unknown_name(name: str, variables: Mapping[str, Any]) -> ChatError:
    public = [known for known in variables if not known.startswith("_")]
    return ChatError(f"There is no variable {name!r}.{did_you_mean(name, public) or ' Define it first.'}")


def single_brace_hint(source: str, variables: Mapping[str, Any]) -> str:
    """Advice for someone who wrote `{name}` as in an f-string. LaTeX's `x^{n}` and a shell's `${x}` get none."""
    for found in SINGLE_BRACES.finditer(source):
        if found[1] in variables:
            return f"{found[0]} was sent as typed. To insert the variable, write {{{{ {found[1]} }}}}."
    return ""
