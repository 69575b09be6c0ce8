"""A %%chat line's values, rendered and converted with the notebook's variables."""

import functools
import os
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

from mlx_notebook.chat.options.checks import check_value, identifier
from mlx_notebook.chat.options.declarations import OPTIONS, TURN_OPTIONS, Group, Option, in_groups
from mlx_notebook.chat.options.resolution import checked
from mlx_notebook.chat.templating.render import (
    is_template,
    render,
    render_message,
    render_object,
    render_option,
    unknown_name,
)
from mlx_notebook.notebook.line_grammar import Parsed, unescape
from mlx_notebook.protocol.errors import ChatError, one_line

Variables = Mapping[str, Any]
SWEEP_OPTIONS = in_groups(Group.SWEEP)
NOT_FOR_ROLES = (
    *in_groups(Group.GENERATION, Group.CONSTRAINT, Group.SWEEP),
    "once",
    "out",
    "require_tool",
    "max_steps",
)


class Arguments:
    def __init__(self, parsed: Parsed) -> None:
        self._parsed = parsed
        self.written = parsed.values  # by option, before any rendering
        self.is_sweep = any(name in self for name in SWEEP_OPTIONS)
        if len(parsed.words) > 1:
            raise ChatError(
                f"{parsed.words[1]!r} is unexpected: the line takes one session name. "
                "Quote values that have spaces, and write the message below the line."
            )
        for name in NOT_FOR_ROLES if "role" in self else ():
            if name in self:
                raise ChatError(f"--role generates nothing, so {OPTIONS[name].flag} has no use. Remove one of them.")
        if "before" in self and not (self.is_sweep or "once" in self or "from" in self):
            raise ChatError("--before branches from an earlier turn. Add --once, or --from in a new session.")

    def __contains__(self, key: str) -> bool:
        return key in self.written

    def session(self, variables: Variables) -> str:
        words = self._parsed.words
        return session_name(render(words[0], variables)) if words else "default"

    def texts(self, name: str, variables: Variables) -> list[str]:
        """Each value that the option was given, rendered."""
        option, values = OPTIONS[name], self.written.get(name, [])
        advice = f"Fix the value of {option.flag}"
        sources = [unescape(value) if option.escapes else value for value in values]
        if name not in TURN_OPTIONS:
            return [render(source, variables, advice) for source in sources]
        return [text for source in sources for text in render_option(source, variables, option.repeats, advice)]

    def value(self, name: str, variables: Variables) -> Any:
        """The checked value of an option that takes one, or None if it was not given."""
        texts = self.texts(name, variables)
        return check_value(OPTIONS[name].flag, texts[0], OPTIONS[name].check) if texts else None

    def options(self, variables: Variables) -> dict[str, Any]:
        """The options of the turn, checked, as `Session.send` takes them."""
        given: dict[str, Any] = {}
        for name, option in TURN_OPTIONS.items():
            if name in self and option.item:
                given[name] = [_object(source, variables, option) for source in self.written[name]]
            elif name in self:
                texts = self.texts(name, variables)
                if option.placeholder is None:
                    given[name] = True
                elif texts:
                    given[name] = texts if option.repeats else texts[0]
                elif name == "system":
                    given["system"] = ""  # An empty value means no system prompt, and not the session's.
                elif name in ("choice", "among"):
                    raise ChatError(f"{option.flag} was given an empty value. Give at least one text.")
        if "schema" in given:
            # With these names, a schema that was pasted as JSON is valid Python too.
            json_words = {"true": True, "false": False, "null": None}
            given["schema"] = evaluate(given["schema"], {**json_words, **variables}, "--schema")
        # Checking here first makes an error name the flag, and not the Python keyword.
        for name, value in given.items():
            converted = check_value(OPTIONS[name].flag, value, OPTIONS[name].check)
            given[name] = converted if OPTIONS[name].item else value  # An image is slow to read a second time.
        if "images" in given and not given["images"]:
            raise ChatError("--image was given an empty list. Give at least one image.")
        return checked(given)

    def message(self, body: str, variables: Variables) -> str:
        """The cell's body as the model gets it."""
        return body if "raw" in self else render_message(body, variables, "To send {{ or {% as text, add --raw")


def _object(source: str, variables: Variables, option: Option) -> Any:
    """The value of a flag that takes Python objects: an expression or, for an image, a file's name."""
    # What a template gives is never run as code, since it may come from a table or from a model.
    if is_template(source):
        return render_object(source, variables, f"Fix the value of {option.flag}")
    if option.name == "images" and _is_file_name(source, variables):
        return source
    return evaluate(source, variables, option.flag)


def _is_file_name(text: str, variables: Variables) -> bool:
    if text in variables:
        return False
    # A missing file should be reported as that, and `photo.jpg` would also parse as Python.
    is_named_like_one = re.search(r"^(data:|\w+://)|\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)$", text, re.I)
    return bool(is_named_like_one) or os.path.isfile(os.path.expanduser(text))


def session_name(text: str) -> str:
    return str(check_value("A session's name", text, identifier))


@functools.lru_cache(maxsize=64)
def compile_expression(source: str, flag: str, compiler_flags: int = 0) -> CodeType:
    try:
        code: CodeType = compile(source.strip(), flag, "eval", compiler_flags)
        return code
    except (SyntaxError, ValueError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else error
        raise ChatError(f"{flag} takes a Python expression, and {source!r} is not one ({problem}).") from None


def evaluate(source: str, variables: Variables, flag: str) -> Any:
    return evaluate_code(compile_expression(source, flag), variables, flag)


def evaluate_code(code: CodeType, variables: Variables, flag: str) -> Any:
    try:
        return eval(code, dict(variables))
    except ChatError:
        raise
    except Exception as error:
        if isinstance(error, NameError) and error.name:
            raise unknown_name(error.name, variables) from None
        raise ChatError(f"{flag} raised {type(error).__name__}: {one_line(error)}. Fix the expression.") from None
