"""Prompts as Jinja templates over the user's variables."""

import builtins
import functools
import re
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.nodes

from ..values.errors import ChatError, did_you_mean, one_line
from .reply import Reply, in_prompt


def is_from(value: Any, package: str, *classes: str) -> bool:
    """Recognises pandas, polars and NumPy objects without importing them."""
    return any(c.__module__.partition(".")[0] == package and c.__name__ in classes for c in type(value).__mro__)


def _as_text(value: Any) -> Any:
    """Whole: these types print themselves with their middle left out."""
    if isinstance(value, Reply):
        return value.text
    if is_from(value, "pandas", "DataFrame", "Series"):
        is_plain_index = value.index.name is None and value.index.dtype.kind == "i"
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


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    tree = _environment.parse(source)
    return _environment.from_string(tree), {name.name for name in tree.find_all(jinja2.nodes.Name)}


def render(source: str, variables: Mapping[str, Any], advice: str = "Fix it") -> str:
    """`advice` is what to do about a syntax error."""
    if "{{" not in source and "{%" not in source:
        return source
    marker = in_prompt.set(True)
    try:
        template, names = _compile(source)
        values = {name: vars(builtins)[name] for name in names if name in vars(builtins)}
        return template.render(values | {name: variables[name] for name in names if name in variables})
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
