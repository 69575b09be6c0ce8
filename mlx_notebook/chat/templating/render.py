"""Prompts as Jinja templates over the user's variables."""

import builtins
import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jinja2
import jinja2.nodes

from mlx_notebook.chat.reply import Reply, in_prompt
from mlx_notebook.chat.sweeps.sweep import Sweep
from mlx_notebook.chat.third_party_types import is_from
from mlx_notebook.protocol.errors import ChatError, did_you_mean, one_line


def _as_text(value: Any) -> Any:
    """Whole: these types print themselves with their middle left out."""
    if isinstance(value, Reply):
        return value.text
    if isinstance(value, Sweep) or type(value) is list:
        return [_as_text(item) for item in value]
    if type(value) is tuple:
        return tuple(map(_as_text, value))
    if type(value) is dict:
        return {key: _as_text(item) for key, item in value.items()}
    if is_from(value, "pandas", "DataFrame", "Series"):
        is_plain_index = value.index.name is None and list(value.index) == list(range(len(value)))
        has_header = value.ndim == 2 or value.name is not None
        return value.to_csv(index=not is_plain_index, header=has_header, lineterminator="\n").removesuffix("\n")
    if is_from(value, "polars", "DataFrame", "Series"):
        return (value.to_frame() if hasattr(value, "to_frame") else value).write_csv().removesuffix("\n")
    return value.tolist() if is_from(value, "numpy", "ndarray") else value


_environment = jinja2.Environment(
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
    finalize=_as_text,
    # Nothing that anyone types, so that `${#array}` is text.
    comment_start_string="\0comment",
    comment_end_string="comment\0",
)


def _of_whole_text(filter: Any) -> Any:
    @functools.wraps(filter)
    def wrapped(value: Any, *args: Any, **kwargs: Any) -> Any:
        return filter(str(_as_text(value)), *args, **kwargs)

    return wrapped


for _name in ("string", "indent", "trim", "upper", "lower"):
    _environment.filters[_name] = _of_whole_text(_environment.filters[_name])


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    tree = _environment.parse(source)
    for joined in list(tree.find_all(jinja2.nodes.Concat)):  # `a ~ b` would use str() too
        joined.nodes = [jinja2.nodes.Filter(part, "string", [], [], None, None) for part in joined.nodes]
    tree.set_environment(_environment)
    return _environment.from_string(tree), {name.name for name in tree.find_all(jinja2.nodes.Name)}


def _values(names: set[str], variables: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: vars(builtins)[name] for name in names if name in vars(builtins)}
    return values | {name: variables[name] for name in names if name in variables}


def render(source: str, variables: Mapping[str, Any], advice: str = "Fix it") -> str:
    """`advice` is what to do about a syntax error."""
    if "{{" not in source and "{%" not in source:
        return source
    with _explained(variables, advice):
        template, names = _compile(source)
        return template.render(_values(names, variables))


def render_option(source: str, variables: Mapping[str, Any], repeats: bool, advice: str = "Fix it") -> list[str]:
    """An option's values. A lone `{{ expression }}` gives none if it is empty, and a list's items if it repeats."""
    if not (lone := re.fullmatch(r"\{\{([^{}]*)\}\}", source)):
        return [render(source, variables, advice)]
    with _explained(variables, advice):
        template, names = _compile(f"{{% set value = {lone[1].strip('-')} %}}")
        value = vars(template.make_module(_values(names, variables)))["value"]
        if value is None or (isinstance(value, str) and not value):
            return []
        items = value if repeats and isinstance(value, list | tuple) else [value]
        return [str(_as_text(item)) for item in items]


@contextmanager
def _explained(variables: Mapping[str, Any], advice: str) -> Iterator[None]:
    marker = in_prompt.set(True)
    try:
        yield
    except ChatError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise ChatError(f"Line {error.lineno} is not valid Jinja ({error.message}). {advice}.") from None
    except Exception as error:
        if isinstance(error, jinja2.UndefinedError) and (unknown := re.fullmatch(r"'(\w+)' is undefined", str(error))):
            raise unknown_name(unknown[1], variables) from None
        cause = f"{type(error).__name__}: {one_line(error)}"
        raise ChatError(f"The template failed ({cause}). Fix the expression.") from None
    finally:
        in_prompt.reset(marker)


def unknown_name(name: str, variables: Mapping[str, Any]) -> ChatError:
    public = [known for known in variables if not known.startswith("_")]
    return ChatError(f"There is no variable {name!r}.{did_you_mean(name, public) or ' Define it first.'}")


def single_brace_hint(source: str, variables: Mapping[str, Any]) -> str:
    """For someone who wrote `{name}` as in an f-string. Not for `\\frac{a}{b}`, `x^{n}` or `${x}`."""
    for name in re.findall(r"(?<![\w{}$^\\])\{([^\W\d]\w*)\}(?!\})", source):
        if name in variables:
            return f"{{{name}}} was sent as typed. To insert the variable, write {{{{ {name} }}}}."
    return ""
