"""Saying how a request differs from the nearest recorded one."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from os.path import commonprefix

from mlx_notebook.protocol.messages import ROLES
from mlx_notebook.protocol.result import Json

MAX_CHANGES = 8
CONTEXT_WORDS = 4
MAX_WIDTH = 200
MAX_COMPARED_WORDS = 5000  # Matching takes quadratic time, so a longer stretch is shown as one change.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
WORD = re.compile(r"[^\s\u2e80-\u9fff]{1,30} ?|.", re.DOTALL)
INHERITED = "Its own message is as recorded, so this only follows from a change in the system prompt or a cell above."
OTHER_PIXELS = "An image has other pixels. A figure that is drawn on another machine may, so commit it as a PNG file."

Field = tuple[str, str]  # These are a label, such as "user" or "temp", and its text.


def diff_with_nearest(wanted: Json, recorded: Iterable[Json]) -> str:
    """Each change as a `-` line and a `+` line, with a few words on either side."""
    new = _fields(wanted)
    new_words = _vocabulary(new)

    def likeness(fields: list[Field]) -> float:
        words = _vocabulary(fields)
        return len(words & new_words) / len(words | new_words)

    # A count of a prompt's tokens reads just like the request that sends it, but could never have answered that.
    alike = (each for each in recorded if each["options"].get("task") == wanted["options"].get("task"))
    old = max(map(_fields, alike), key=likeness, default=None)
    if old is None:
        return "The recording is empty, or has no request of this kind."
    changes = list(_changes(old, new))
    more = [f"… and {len(changes) - MAX_CHANGES} more"] if len(changes) > MAX_CHANGES else []
    is_inherited = _own_messages(old) == _own_messages(new) and _own_fields(old) == _own_fields(new)
    lead = [INHERITED] if is_inherited else []
    if any(change.startswith("-user's images") for change in changes):
        lead.append(OTHER_PIXELS)
    return "\n".join([*lead, "--- nearest recorded request", "+++ this request", *changes[:MAX_CHANGES], *more])


def _own_messages(fields: list[Field]) -> list[Field]:
    """The last question with its images, and any calls and results that have followed it."""
    start = max((at for at, (label, _) in enumerate(fields) if label == "user"), default=len(fields) - 1)
    has_images = fields[start - 1][0] == "user's images"
    return fields[start - has_images :]


def _own_fields(fields: list[Field]) -> list[Field]:
    """The model and the options, without the messages."""
    return [field for field in fields if not field[0].startswith((*ROLES, "tool's"))]


def _fields(request: Json) -> list[Field]:
    fields = [(key, str(value)) for key, value in sorted(request.items()) if key not in ("options", "messages")]
    fields += [(key, json.dumps(value, ensure_ascii=False)) for key, value in sorted(request["options"].items())]
    for message in request["messages"]:
        role = message["role"]
        fields += [(f"{role}'s {key}", str(value)) for key, value in message.items() if key not in ("role", "content")]
        fields.append(("tool's result" if role == "tool" else role, message["content"]))
    return fields


def _vocabulary(fields: list[Field]) -> set[tuple[str, str]]:
    return {(label, word.rstrip()) for label, text in fields for word in set(WORD.findall(text))}


def _changes(old: list[Field], new: list[Field]) -> Iterator[str]:
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        removed, added = old[old_start:old_end], new[new_start:new_end]
        for label in dict.fromkeys(label for label, _ in removed + added):
            texts = ([text for other, text in side if other == label] for side in (removed, added))
            for before, after in zip_longest(*texts):
                if before is None or after is None:
                    yield f"+{label}: {_shown(after)}" if before is None else f"-{label}: {_shown(before)}"
                else:
                    yield from (f"-{label}: {was}\n+{label}: {now}" for was, now in _excerpts(before, after))


def _excerpts(before: str, after: str) -> Iterator[tuple[str, str]]:
    """For each run of changed words, how it reads in each text."""
    old, new = WORD.findall(before), WORD.findall(after)
    head = len(commonprefix([old, new]))
    tail = len(commonprefix([old[head:][::-1], new[head:][::-1]]))
    head, tail = max(head - CONTEXT_WORDS, 0), max(tail - CONTEXT_WORDS, 0)
    old_middle, new_middle = old[head : len(old) - tail], new[head : len(new) - tail]
    spans = [(0, len(old_middle), 0, len(new_middle))]
    if max(len(old_middle), len(new_middle)) <= MAX_COMPARED_WORDS:
        groups = SequenceMatcher(None, old_middle, new_middle).get_grouped_opcodes(CONTEXT_WORDS)
        spans = [(group[0][1], group[-1][2], group[0][3], group[-1][4]) for group in groups]
    for old_start, old_end, new_start, new_end in spans:
        was, now = _excerpt(old, head + old_start, head + old_end), _excerpt(new, head + new_start, head + new_end)
        if was.split() == now.split():
            was, now = was.replace(" ", "␣"), now.replace(" ", "␣")
        yield _shown(was), _shown(now)


def _excerpt(words: list[str], start: int, end: int) -> str:
    return f"{'…' if start else ''}{''.join(words[start:end])}{'…' if end < len(words) else ''}"


def _shown(text: str) -> str:
    """The text on one line of limited width, with its line breaks and invisible characters spelled out."""
    if len(text) > MAX_WIDTH:
        text = f"{text[: MAX_WIDTH // 2]} … {text[-MAX_WIDTH // 2 :]}"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
