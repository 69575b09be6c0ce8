"""The %%chat cell that asks a turn's question again, with another start for its reply."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from mlx_notebook.chat.options.declarations import OPTIONS
from mlx_notebook.chat.turn import Turn
from mlx_notebook.notebook.line_grammar import escape
from mlx_notebook.protocol.request import Options


def branch_cell(session: str, turn: Turn, defaults: Mapping[str, Any]) -> tuple[str, str]:
    """The text before and after the escaped tokens that the reply should start with."""
    words = ["%%chat", session, "--once"]
    if turn.past.session not in (None, session):  # A --once turn may have read another session.
        words += ["--from", str(turn.past.session)]
    words += ["--before", str(turn.reply.turn)]
    for key, value in _options(turn, defaults):
        text = str(value) if isinstance(value, int | float) else f'"{escape(value, OPTIONS[key].escapes)}"'
        words += [OPTIONS[key].flag, text]
    body = turn.messages[0].text
    words += ["--raw"] * ("{{" in body or "{%" in body)
    return f'{" ".join(words)} --prefill "{escape(turn.feed.lead)}', f'"\n{body}'


def obstacle_to_branching(turn: Turn) -> str:
    """Why no cell's text can ask this question again, or "" if one can."""
    if "tools" in turn.sticky or turn.requires_call or any(step.feed.calls for step in turn.steps):
        return "a turn with tools cannot be branched"
    return "a message with an image cannot be branched" if any(message.images for message in turn.messages) else ""


def _options(turn: Turn, defaults: Mapping[str, Any]) -> Iterator[tuple[str, str | float]]:
    yield from ((key, value) for key, value in turn.sticky.items() if key != "tools")
    # With --among, the user's defaults do not apply, so no flag is needed to undo one.
    defaults = asdict(Options()) | ({} if turn.options.among else dict(defaults))
    for key, value in asdict(turn.options).items():
        if key == "template_args":
            yield from (("template_arg", f"{name}={json.dumps(item)}") for name, item in value.items())
        elif key == "schema" and value:
            yield key, turn.options.enforced_schema or value
        elif key not in ("prefill", "enforced_schema") and value != defaults[key]:
            yield from ((key, item) for item in (value if isinstance(value, tuple) else [value]))
