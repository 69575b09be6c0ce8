"""A turn's options as the user wrote them. Their texts are templates, so each row of a sweep can have its own."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mlx_notebook.chat.options.checks import check_value
from mlx_notebook.chat.options.declarations import OPTIONS, Option
from mlx_notebook.chat.options.resolution import checked, main_name
from mlx_notebook.chat.templating.expressions import Variables, evaluate
from mlx_notebook.chat.templating.render import is_template, names_in, render_message, render_object, render_option
from mlx_notebook.protocol.errors import ChatError

# With these names, a schema that was pasted as JSON is valid Python too.
_JSON_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class OptionTemplates:
    values: Mapping[str, Any]  # by Python's keyword
    are_flags: bool = False  # A cell has only text, so there a schema, a tool or an image is a Python expression.
    is_raw: bool = False  # whether the message is no template

    def message(self, body: str, variables: Variables) -> str:
        """The message as the model gets it."""
        advice = "To send {{ or {% as text, add --raw" if self.are_flags else "Fix it"
        return body if self.is_raw else render_message(body, variables, advice)

    @property
    def texts(self) -> list[str]:
        return [text for value in self.values.values() for text in _texts_in(value)]

    @property
    def names(self) -> set[str]:
        """The variables that they may read."""
        return set().union(*map(self._names_in, self.values))

    def split(self, names: Collection[str], calls_vary: bool = True) -> tuple["OptionTemplates", "OptionTemplates"]:
        """The options that may differ as these variables do, or from one call to the next, and the others."""

        def varies(key: str) -> bool:
            calls = calls_vary and any("(" in text for text in _texts_in(self.values[key]))
            return bool(read := self._names_in(key)) and (calls or not read.isdisjoint(names))

        varying = {key: value for key, value in self.values.items() if varies(key)}
        constant = {key: value for key, value in self.values.items() if key not in varying}
        return replace(self, values=varying), replace(self, values=constant)

    def _names_in(self, key: str) -> set[str]:
        is_code = self.are_flags and (key == "schema" or OPTIONS[key].item)
        found = (
            names_in(text) if is_template(text) else words_in(text) if is_code else ()
            for text in _texts_in(self.values[key])
        )
        return set().union(*found)

    def render(self, variables: Variables) -> dict[str, Any]:
        """The options, checked, as `Session.send` takes them."""
        given = {key: self._render(OPTIONS[main_name(key)], value, variables) for key, value in self.values.items()}
        return checked(_from_flags(given, variables) if self.are_flags else given)

    def _render(self, option: Option, value: Any, variables: Variables) -> Any:
        advice = f"Fix the value of {option.flag}" if self.are_flags else "Fix it"
        items = value if isinstance(value, list | tuple) else [value]
        if option.item and value is not None:
            return [self._object(option, item, variables, advice) if isinstance(item, str) else item for item in items]
        if option.repeats and isinstance(value, str | list | tuple):
            rendered = (
                render_option(item, variables, True, advice) if isinstance(item, str) else [item] for item in items
            )
            return [text for texts in rendered for text in texts]
        if isinstance(value, str):
            # An empty system prompt means none, and not the session's.
            return next(iter(render_option(value, variables, False, advice)), "" if option.name == "system" else None)
        return value

    def _object(self, option: Option, source: str, variables: Variables, advice: str) -> Any:
        # What a template gives is never run as code, since it may come from a table or from a model.
        if is_template(source):
            return render_object(source, variables, advice)
        if not self.are_flags or (option.name == "images" and _is_file_name(source, variables)):
            return source
        return evaluate(source, variables, option.flag)


def _texts_in(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, str)]


def words_in(code: str) -> list[str]:
    """Those of its words that may be variables."""
    return re.findall(r"(?<![\w.\"'])[^\W\d]\w*", code)


def _from_flags(rendered: dict[str, Any], variables: Variables) -> dict[str, Any]:
    given = {}
    for name, value in rendered.items():
        option = OPTIONS[name]
        if not option.item and value in (None, []):
            if name in ("choice", "among"):
                raise ChatError(f"{option.flag} was given an empty value. Give at least one text.")
            continue
        if name == "schema":
            value = evaluate(value, {**_JSON_WORDS, **variables}, "--schema")
        # Checking here first makes an error name the flag, and not the Python keyword.
        converted = check_value(option.flag, value, option.check)
        given[name] = converted if option.item else value  # An image is slow to read a second time.
    if "images" in given and not given["images"]:
        raise ChatError("--image was given an empty list. Give at least one image.")
    return given


def _is_file_name(text: str, variables: Variables) -> bool:
    if text in variables:
        return False
    # A missing file should be reported as that, and `photo.jpg` would also parse as Python.
    is_named_like_one = re.search(r"^(data:|\w+://)|\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)$", text, re.I)
    return bool(is_named_like_one) or os.path.isfile(os.path.expanduser(text))
