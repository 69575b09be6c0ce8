"""The saved outputs of a conversation: a reply, an added message, a transcript."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from html import escape
from typing import Any

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.turn import Turn
from mlx_notebook.console import wording
from mlx_notebook.console.tool_wording import call_text, calls_among_text, use_text
from mlx_notebook.formatting import inert, plural
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.as_sent import AsSent
from mlx_notebook.notebook.views.code import render_code
from mlx_notebook.notebook.views.markdown import render_markdown
from mlx_notebook.notebook.views.thumbnails import thumbnails
from mlx_notebook.notebook.views.tool_panels import calls_html
from mlx_notebook.protocol.events import Finished
from mlx_notebook.protocol.messages import Message, to_json
from mlx_notebook.protocol.request import Options


def _render_json(text: str) -> str:
    return render_code(text, "json")


def renderer(options: Options, format: str) -> Callable[[str], str]:
    if options.schema is not None and format != "text":
        return _render_json
    return html.plain if format == "text" or options.constrained else render_markdown


def final_text(feed: Feed, render: Callable[[str], str]) -> str:
    """What the model said after its last tool call, or all that it said if it made none."""
    _, start = calls_among_text(feed)
    text = "".join(feed.text[start:]).removeprefix("\n\n" if start else "")
    if render is _render_json:
        with suppress(ValueError):  # A reply that was cut short is not valid JSON, and shows as it is.
            return json.dumps(json.loads(text), indent=2, ensure_ascii=False)
    return text


def tone_of(feed: Feed) -> str:
    if feed.lost:
        return "failed" if feed.error else "stopped"
    if isinstance(feed.ending, Finished) and feed.ending.other_model:
        return "notice"
    return "cut" if wording.ending(feed) else "plain"


def thinking_panel(thinking: str) -> str:
    style = f"{html.MUTED};font-size:13px;white-space:pre-wrap;padding:4px 0 0 14px"
    return html.panel("Reasoning", f'<div style="{style}">{escape(thinking, quote=False)}</div>', "thinking")


class ReplyOutput:
    def __init__(self, turn: Turn, format: str, once: bool, sent: AsSent) -> None:
        self.turn = turn
        self.once = once
        self.sent = sent.as_html()
        self.heading = wording.heading(turn, once)
        self.images = [image for message in turn.messages for image in message.images]
        self.render = renderer(turn.options, format)
        self.raises = False  # whether the cell blocks, and so shows a failure as its own error

    def note(self) -> str:
        feed = self.turn.feed
        if feed.error and self.raises:
            return "Failed."
        if feed.tool_uses and not feed.text[calls_among_text(feed)[1] :]:
            return wording.ending(feed) or "The model said nothing after its last call."
        return wording.ending(feed) or ("" if feed.text or feed.thinking else "The reply is empty.")

    def bundle(self) -> html.Bundle:
        feed, reply = self.turn.feed, self.turn.reply
        thinking, text = "".join(feed.thinking), final_text(feed, self.render)
        tone, note = tone_of(feed), self.note()
        answer = f'<div class="mlxn-answer">\n{self.render(text) if text else ""}</div>\n'
        calls, _ = calls_among_text(feed)
        body = self.sent + thumbnails(self.images) + (thinking and thinking_panel(thinking))
        body += calls_html(calls, self.render) + answer + html.note(note, tone)
        parts = [self.heading, *map(str, self.images), thinking and f"[Reasoning]\n{thinking}\n[Answer]"]
        parts += [*(each for said, use in calls for each in (said, use_text(use))), text, note and f"[{note}]"]
        rare: dict[str, Any] = {"notice": feed.notice, "ran_tools": self.turn.runs_tools}
        timing = {key: value and round(value, 3) for key, value in asdict(reply.timing).items()}
        return html.bundle(
            "\n".join(filter(None, parts)),
            html.frame(self.heading, body, tone),
            finish_reason=reply.finish_reason,
            usage=asdict(reply.usage),
            timing=timing,
            **{key: value for key, value in rare.items() if value},
        )


def added_bundle(session: str, message: Message, sent: AsSent) -> html.Bundle:
    what = "system prompt set" if message.role == "system" else f"{message.role} message added"
    heading = f"{session} · {what} · {plural(len(message.text), 'character')}"
    heading += f" · {plural(len(message.images), 'image')}" if message.images else ""
    return html.bundle(heading, html.frame(heading, sent.as_html() + thumbnails(message.images)))


def question_bundle(question: str) -> html.Bundle:
    """A question that a command wrote for the user."""
    panel = html.panel("What the model is asked", html.plain(question), "question")
    return html.bundle(question, f'<div class="{html.NOT_MATHS}">{panel}</div>')


def history_bundle(session: str, messages: list[Message], caveat: str = "") -> html.Bundle:
    """`caveat` says which turns are left out or stale. It depends on the order of runs, so nbval ignores it."""
    heading = f"{session} · {plural(len(messages), 'message')}"
    lines, reasoning, body = [heading], [], ""
    for number, message in enumerate(messages, 1):
        calls = "\n".join(f"[Call] {call_text(call.name, json.loads(call.arguments))}" for call in message.calls)
        lines.append(f"{message.role}: " + "\n".join(filter(None, (message.shown, calls))))
        body += f'<div style="{html.MUTED};font-weight:600">{message.role}</div>\n'
        if (thinking := to_json(message).get("thinking")) is not None:
            body += thinking_panel(thinking)
            reasoning.append(f"[Reasoning of message {number}]\n{thinking}")
        body += render_markdown(message.text) if message.role == "assistant" else html.plain(message.shown)
        body += (calls and html.plain(calls)) + thumbnails(message.images)
    aside = {"aside": f"\n[{inert(caveat)}]"} if caveat else {}
    text = "\n".join(lines + reasoning) + aside.get("aside", "")
    return html.bundle(text, html.frame(heading, html.note(caveat, "notice") + body), **aside)
