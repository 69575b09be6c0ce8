"""The %%chat cell that asks a turn's question again, with another start for its reply."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from mlx_notebook.chat.runtime import runtime
from mlx_notebook.chat.session import sessions
from mlx_notebook.chat.turn import Turn
from mlx_notebook.console.flags import WITH_ESCAPES
from mlx_notebook.notebook.line_grammar import escape
from mlx_notebook.protocol.request import Options


def branch_cell(session: str, turn: Turn) -> tuple[str, str]:
    """The text before and after the escaped tokens that the reply should start with."""
    words = ["%%chat", session, "--once"]
    entries = turn.context.entries
    # A --once turn may have read another session.
    readers = (
        name for name in (session, *sessions) if sessions[name]._history.context().entries[: len(entries)] == entries
    )
    if (source := next(readers, session)) != session:
        words += ["--from", source]
    words += ["--before", str(turn.reply.turn)]
    for key, value in _options(turn):
        text = str(value) if isinstance(value, int | float) else f'"{escape(value, key in WITH_ESCAPES)}"'
        words += [f"--{key.replace('_', '-')}", text]
    body = turn.messages[0]["content"]
    words += ["--raw"] * ("{{" in body or "{%" in body)
    return f'{" ".join(words)} --prefill "{escape(turn.feed.lead)}', f'"\n{body}'


def _options(turn: Turn) -> Iterator[tuple[str, str | float]]:
    yield from turn.sticky.items()
    defaults = asdict(Options()) | runtime.defaults
    for key, value in asdict(turn.options).items():
        if key == "template_args":
            yield from (("template_arg", f"{name}={json.dumps(item)}") for name, item in value.items())
        elif key != "prefill" and value != defaults[key]:
            yield from ((key, item) for item in (value if isinstance(value, tuple) else [value]))
