"""A %%chat line's values, rendered and converted with the notebook's variables."""

import ast
import builtins
import functools
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

from mlx_notebook.chat import options
from mlx_notebook.chat.sweeps.grid import Axis, named_axis, table_axis
from mlx_notebook.chat.templating.render import render, render_option, unknown_name
from mlx_notebook.console import flags
from mlx_notebook.notebook.line_grammar import Parsed, unescape
from mlx_notebook.protocol.errors import ChatError, one_line

Variables = Mapping[str, Any]
OPTION_FLAGS = (*flags.STICKY, *flags.GENERATION, *flags.CONSTRAINTS)
NOT_FOR_ROLES = (
    *flags.GENERATION,
    *flags.CONSTRAINTS,
    *flags.SWEEP,
    flags.BY_NAME["--once"],
    flags.BY_NAME["--out"],
)


class Arguments:
    def __init__(self, parsed: Parsed) -> None:
        self._parsed = parsed
        self.is_sweep = any(flag.key in self for flag in flags.SWEEP)
        if len(parsed.words) > 1:
            raise ChatError(
                f"{parsed.words[1]!r} is unexpected: the line takes one session name. "
                "Quote values that have spaces, and write the message below the line."
            )
        for flag in NOT_FOR_ROLES if "role" in self else ():
            if flag.key in self:
                raise ChatError(f"--role generates nothing, so {flag.names[-1]} has no use. Remove one of them.")
        if "before" in self and not (self.is_sweep or "once" in self or "from" in self):
            raise ChatError("--before branches from an earlier turn. Add --once, or --from in a new session.")

    def __contains__(self, key: str) -> bool:
        return key in self._parsed.values

    def is_templated(self, key: str) -> bool:
        return any("{{" in value or "{%" in value for value in self._parsed.values.get(key, []))

    def session(self, variables: Variables) -> str:
        words = self._parsed.words
        return identifier(render(words[0], variables), "A session's name") if words else "default"

    def texts(self, key: str, variables: Variables) -> list[str]:
        values = self._parsed.values.get(key, [])
        flag = flags.BY_NAME[f"--{key.replace('_', '-')}"]
        advice = f"Fix the value of {flag.names[-1]}"
        sources = [unescape(value) if key in flags.WITH_ESCAPES else value for value in values]
        if flag not in OPTION_FLAGS:
            return [render(source, variables, advice) for source in sources]
        return [text for source in sources for text in render_option(source, variables, flag.repeats, advice)]

    def text(self, key: str, variables: Variables) -> str | None:
        return next(iter(self.texts(key, variables)), None)

    def one_of(self, key: str, allowed: tuple[str, ...], variables: Variables) -> str | None:
        if (value := self.text(key, variables)) not in (None, *allowed):
            raise ChatError(f"--{key} must be {', '.join(allowed[:-1])} or {allowed[-1]}, not {value!r}.")
        return value

    def options(self, variables: Variables) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for flag in OPTION_FLAGS:
            if flag.key in self:
                texts = self.texts(flag.key, variables)
                if flag.value is None:
                    given[flag.key] = True
                elif texts:
                    given[flag.key] = texts if flag.repeats else texts[0]
                elif flag.key == "system":
                    given["system"] = ""  # no system prompt, rather than the session's
                elif flag.key == "choice":
                    raise ChatError("--choice was given an empty value. Give at least one text.")
        if "schema" in given:
            # So that a schema pasted as JSON reads too.
            json_words = {"true": True, "false": False, "null": None}
            given["schema"] = evaluate(given["schema"], {**json_words, **variables}, "--schema")
        for key, value in given.items():  # so that an error names the flag as it was typed
            options.check_value(f"--{key.replace('_', '-')}", value, options.CHECKS[key])
        return options.checked(given)

    def axes(self, variables: Variables) -> list[Axis]:
        axes = []
        for text in self.texts("each", variables):
            if named := re.fullmatch(r"\s*([^\W\d]\w*)\s*=(?!=)(.*)", text, re.DOTALL):
                axes.append(named_axis(named[1], evaluate(named[2], variables, "--each")))
            else:
                axes.append(table_axis(evaluate(text, variables, "--each")))
        return axes


def identifier(text: str, what: str) -> str:
    if not text.isidentifier():
        raise ChatError(f"{what} must be an identifier, such as my_chat, not {text!r}.")
    return text


@functools.lru_cache(maxsize=64)
def compile_expression(source: str, flag: str) -> CodeType:
    try:
        return compile(source.strip(), flag, "eval")
    except (SyntaxError, ValueError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else error
        raise ChatError(f"{flag} takes a Python expression, and {source!r} is not one ({problem}).") from None


def check_names(source: str, variables: Variables, flag: str) -> None:
    """Catch a misspelt name now, rather than once in each row."""
    compile_expression(source, flag)
    nodes = list(ast.walk(ast.parse(source.strip(), mode="eval")))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in names:
        if node.id not in bound and node.id not in variables and not hasattr(builtins, node.id):
            raise unknown_name(node.id, variables)


def evaluate(source: str, variables: Variables, flag: str) -> Any:
    code = compile_expression(source, flag)
    try:
        return eval(code, dict(variables))
    except ChatError:
        raise
    except Exception as error:
        if isinstance(error, NameError) and error.name:
            raise unknown_name(error.name, variables) from None
        raise ChatError(f"{flag} raised {type(error).__name__}: {one_line(error)}. Fix the expression.") from None
