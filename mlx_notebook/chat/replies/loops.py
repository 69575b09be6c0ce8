"""Noticing that a reply has fallen into a loop. Only `protocol/loop_cut.py` ends one, and much later."""

import re
from collections.abc import Callable

from mlx_notebook.backends.recording.environment import warn_in_journal
from mlx_notebook.formatting import clip, inert
from mlx_notebook.protocol.events import Delta, Notice
from mlx_notebook.protocol.request import Request

MIN_REPEATS = 4
MIN_CHARACTERS = 800
# A list whose items differ only in their numbers may be just what was asked for, so it must go on for longer.
MIN_NUMBERED_CHARACTERS = 2_400
MIN_NUMBERED_LETTERS = 8
KEPT_CHARACTERS = 16_000
PIECES_BETWEEN_LOOKS = 32


class LoopWatch:
    """Reads one reply as it streams. A reply with `max_tokens` ends by itself, so that is never reported."""

    def __init__(self, request: Request, show: Callable[[Notice], None], log: Callable[[str], None]) -> None:
        self._request, self._show, self._log = request, show, log
        self._watching = request.options.max_tokens is None
        # A loop within a tool call is in the tokens alone. A server's tokens come too late to show it.
        self._reads_tokens = bool(request.tools) and not request.model.base_url
        self._tail = ""
        self._pieces: list[str] = []

    def read(self, delta: Delta) -> None:
        """Take more of the reply. The first time that it loops, show a notice in its view, and log that."""
        piece = delta.token.text if self._reads_tokens and delta.token else delta.thinking + delta.text
        if not (self._watching and piece):
            return
        self._pieces.append(piece)
        if len(self._pieces) < PIECES_BETWEEN_LOOKS:
            return
        self._tail, self._pieces = (self._tail + "".join(self._pieces))[-KEPT_CHARACTERS:], []
        if not (repeated := loop_at_end(self._tail)):
            return
        self._watching = False
        penalty = "" if self._request.model.base_url else "--repetition-penalty 1.1 or "
        text = (
            f"The reply seems to have fallen into a loop, repeating {clip(repeated, 50)!r}. To avoid that, set "
            f"--max-tokens, or try {penalty}a higher --temp."
        )
        opening = clip(" ".join(self._request.messages[-1].text.split()), 60)
        for_log = inert(f"At the prompt that begins {opening!r}: {text}")
        self._show(Notice(text))
        warn_in_journal(for_log)
        self._log(for_log)


def loop_at_end(text: str) -> str:
    """The passage that the end of the text keeps repeating, or nothing. If only its numbers change, they read N."""
    if exact := _repeated(text, MIN_CHARACTERS):
        return exact
    numbered = _repeated(re.sub(r"\d+", "0", text), MIN_NUMBERED_CHARACTERS)
    return numbered.replace("0", "N") if sum(map(str.isalpha, numbered)) >= MIN_NUMBERED_LETTERS else ""


def _repeated(text: str, min_characters: int) -> str:
    # In a loop, the distance back to where the same words last stood is the length of one round.
    ending = text[-(min_characters // 2) :]
    period = len(text) - len(ending) - text.rfind(ending, 0, len(text) - 1)
    span = max(min_characters, MIN_REPEATS * period)
    if span > len(text) or text[-span:-period] != text[period - span :]:
        return ""
    # A round reads best from the start of a line or a sentence.
    passage = text[-period:]
    start = boundary.end() if (boundary := re.search(r"\n+", passage) or re.search(r"\. ", passage)) else 0
    return passage[start:] + passage[:start]
