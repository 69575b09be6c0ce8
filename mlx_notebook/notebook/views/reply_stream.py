"""The messages that bring a live view of one reply up to date. js/src/reply-view.js reads them."""

import time
from collections.abc import Callable
from html import escape
from typing import Any

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.tool_use import ToolUse
from mlx_notebook.console import wording
from mlx_notebook.console.tool_wording import calls_among_text
from mlx_notebook.notebook.views import html
from mlx_notebook.notebook.views.changes import changes_panel
from mlx_notebook.notebook.views.html_stream import HtmlStream
from mlx_notebook.notebook.views.reply_output import ReplyOutput, thinking_panel, tone_of
from mlx_notebook.notebook.views.thumbnails import thumbnails
from mlx_notebook.notebook.views.tool_panels import calls_html

STATISTICS_SECONDS = 0.5


class TextStream:
    """One reply's reasoning, tool calls and answer."""

    def __init__(self, feed: Feed, render: Callable[[str], str]) -> None:
        self._feed = feed
        self._render = render
        self._answer = HtmlStream(render)
        self._thought = self._said = 0
        self._calls: list[tuple[str, ToolUse]] = []

    @staticmethod
    def skeleton() -> str:
        return f'<div hidden>{thinking_panel("")}</div><div class="mlxn-calls"></div><div class="mlxn-answer"></div>'

    def delta(self, last: bool) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        calls, start = calls_among_text(self._feed)
        if calls != self._calls or (last and calls):
            # What was said before a call moves up among the calls, so the answer starts again.
            self._calls, self._said, self._answer = calls, start, HtmlStream(self._render)
            delta |= {"calls": self._calls_html(), "answer": self._answer.whole()}
        thinking, text = self._feed.thinking[self._thought :], self._feed.text[self._said :]
        self._thought += len(thinking)
        self._said += len(text)
        delta |= {"thinking": "".join(thinking)} if thinking else {}
        if text or (last and self._said):
            delta["answer"] = self._answer.append("".join(text), last)
        return delta

    def whole(self) -> dict[str, Any]:
        calls = {"calls": self._calls_html()} if self._calls else {}
        return {"thinking": "".join(self._feed.thinking[: self._thought]), "answer": self._answer.whole(), **calls}

    def _calls_html(self) -> str:
        return calls_html(self._calls, self._render, is_running=not self._feed.ending)


def status_of(feed: Feed) -> dict[str, Any]:
    if progress := feed.progress:
        share = {"share": round(progress.done / progress.total, 3)} if progress.total else {}
        return {"phase": progress.stage, "label": wording.waiting(progress), **share}
    return {"phase": "writing" if feed.timed_deltas else "load", "label": wording.statistics(feed) or "Starting"}


class ReplyStream:
    kind = "reply"

    def __init__(self, final: ReplyOutput, hint: str) -> None:
        self._final = final
        self._hint = hint
        self.work, self._feed = final.turn, final.turn.feed
        self._text = TextStream(self._feed, final.render)
        self._status: dict[str, Any] = {}
        self._status_at = 0.0
        self.heading = final.heading

    def watch(self, callback: Callable[[], None]) -> None:
        self._feed.watch(callback)

    def setup(self) -> dict[str, Any]:
        body = self._final.sent + thumbnails(self._final.images) + TextStream.skeleton()
        return {"html": html.frame(self.heading, body), "hint": self._hint}

    def delta(self, last: bool) -> dict[str, Any]:
        delta, status = self._text.delta(last), status_of(self._feed)
        is_routine = status["phase"] == self._status.get("phase") == "writing"
        if status != self._status and not (is_routine and time.monotonic() - self._status_at < STATISTICS_SECONDS):
            self._status, self._status_at = status, time.monotonic()
            delta["status"] = status | {"notice": self._feed.notice}
        return delta

    def whole(self) -> dict[str, Any]:
        return self._text.whole() | {"status": status_of(self._feed) | {"notice": self._feed.notice}}

    def ending(self) -> dict[str, Any]:
        feed = self._feed
        lines = filter(None, (wording.statistics(feed), self._hint, feed.notice))
        footer = "".join(f'<div style="{html.MUTED}">{escape(line)}</div>' for line in lines)
        changes = changes_panel(self._final.turn.reply) if feed.finished else ""
        return {"note": html.note(self._final.note(), tone_of(feed)), "footer": footer + changes}
