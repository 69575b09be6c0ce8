"""A turn's tool calls in words, each in its place among what the model said."""

import json

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.tool_use import ToolUse


def call_text(name: str, arguments: dict[str, object]) -> str:
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{name}({', '.join(pairs)})"


def use_text(use: ToolUse) -> str:
    result = "[No result]" if use.result is None else f"[Result] {use.result}"
    return f"[Call] {call_text(use.name, use.arguments)}\n{result}"


def calls_among_text(feed: Feed) -> tuple[list[tuple[str, ToolUse]], int]:
    """Each call so far, with what the model said before it, and the index of the first piece of text after them."""
    calls, start = [], 0
    for end, use in list(feed.tool_uses):
        calls.append(("".join(feed.text[start:end]).strip(), use))
        start = end
    return calls, start
