"""Streaming a reply as text. The answer goes to standard output, and all else to standard error."""

import shutil
import sys

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.console import wording
from mlx_notebook.console.tool_wording import use_text
from mlx_notebook.formatting import clip, inert
from mlx_notebook.worker import Worker


def aside(text: str, end: str = "\n") -> None:
    """Print something that is not the answer: dimmed, on standard error."""
    text = inert(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr, flush=True)


def stream(feed: Feed, tools: Worker | None = None) -> None:
    """Print until the reply ends, and run its tools. An interrupt cancels it, and is raised again."""
    thinking_shown = text_shown = calls_shown = 0
    progress = None

    def has_news() -> bool:
        is_new = (len(feed.thinking), len(feed.text), feed.progress) != (thinking_shown, text_shown, progress)
        return is_new or bool(tools and tools.has_calls)

    def end_line() -> None:
        if thinking_shown or text_shown:
            print(flush=True)
        else:
            _show_status("")

    try:
        while True:
            feed.wait_until(has_news)
            # These are read in the reverse of the order that they arrive in, so that nothing earlier is missed.
            is_due = tools and tools.has_calls
            ended, text, thinking = feed.ending, feed.text[text_shown:], feed.thinking[thinking_shown:]
            progress = feed.progress
            if not thinking_shown and not text_shown:
                _show_status(wording.waiting(progress) if progress and not (thinking or text) else "")
            if thinking:
                aside("".join(thinking), end="")
            if text and not text_shown and (thinking_shown or thinking):
                aside("")
            print(inert("".join(text)), end="", flush=True)
            thinking_shown, text_shown = thinking_shown + len(thinking), text_shown + len(text)
            if ended:
                break
            if tools and is_due:
                end_line()
                tools.run_next()
                for _, use in feed.tool_uses[calls_shown:]:
                    aside(use_text(use))
                    calls_shown += 1
    except KeyboardInterrupt:
        feed.cancel()
        raise KeyboardInterrupt from None
    finally:
        end_line()
        if not feed.error and (note := wording.ending(feed)):
            aside(note)


def _show_status(text: str) -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr)
        aside(clip(text, shutil.get_terminal_size().columns - 1), end="")
