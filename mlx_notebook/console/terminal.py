"""Streaming a reply as text. The answer goes to standard output, and all else to standard error."""

import shutil
import sys

from mlx_notebook.chat.feed import Feed
from mlx_notebook.console import wording
from mlx_notebook.formatting import clip, inert


def aside(text: str, end: str = "\n") -> None:
    text = inert(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr, flush=True)


def stream(feed: Feed) -> None:
    """Print until the reply ends. An interrupt cancels it, and is raised again."""
    thought = said = 0
    shown = None
    try:
        while True:
            with feed.changed:
                while (len(feed.thinking), len(feed.text), feed.progress, feed.ending) == (
                    thought,
                    said,
                    shown,
                    None,
                ):
                    feed.changed.wait()
                thinking, text, ended = feed.thinking[thought:], feed.text[said:], feed.ending
                shown = feed.progress
            if not thought and not said:
                _show_status(wording.waiting(shown) if shown and not (thinking or text) else "")
            if thinking:
                aside("".join(thinking), end="")
            if text and not said and (thought or thinking):
                aside("")
            print(inert("".join(text)), end="", flush=True)
            thought, said = thought + len(thinking), said + len(text)
            if ended:
                break
    except KeyboardInterrupt:
        feed.cancel()
        raise
    finally:
        if thought or said:
            print(flush=True)
        else:
            _show_status("")
        if not feed.error and (note := wording.ending(feed)):
            aside(note)


def _show_status(text: str) -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr)
        aside(clip(text, shutil.get_terminal_size().columns - 1), end="")
