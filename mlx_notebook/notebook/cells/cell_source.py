"""What a cell would do to a conversation, read from its source because it has not run."""

import re
from dataclasses import dataclass

from mlx_notebook.chat.options.declarations import Group, in_groups
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.formatting import clip
from mlx_notebook.notebook import line_grammar
from mlx_notebook.protocol.errors import ChatError

QUOTE_CHARACTERS = 32
# Other cell magics, such as %%time, may stand above %%chat.
_CHAT_CELL = re.compile(r"\s*(?:%%(?!chat\b).*\n\s*)*%%chat(?!\S)(.*)\n?")
_COMMAND = re.compile(r"^%chat +(?:undo|reset|load)\b *([^\W\d]\w*|\{\{)?.*", re.MULTILINE)
_ONLY_READS = {"once", *in_groups(Group.SWEEP)}


@dataclass(frozen=True)
class Intent:
    session: str | None  # None if its name is a template, so that it could be any session
    is_turn: bool = False
    sets_system: bool = False


def is_chat_cell(source: str) -> bool:
    return _CHAT_CELL.match(source) is not None


def intents(source: str) -> list[Intent]:
    """The changes that running it would make. Cells that only read a session make none."""
    if not is_chat_cell(source):
        return [Intent(None if name == "{{" else name or "default") for name in _COMMAND.findall(source)]
    line = _line_and_body(source)[0]
    try:
        parsed = line_grammar.parse(line, BY_FLAG, "%%chat")
    except ChatError:
        # A mistake among its flags does not hide the session's name, which comes first.
        parsed = line_grammar.Parsed([word for word in line.split()[:1] if not word.startswith("-")])
    if _ONLY_READS & parsed.values.keys():
        return []
    name = parsed.words[0] if parsed.words else "default"
    is_system_message = parsed.values.get("role") == ["system"]
    sets_system = is_system_message or "system" in parsed.values
    return [Intent(name if name.isidentifier() else None, not is_system_message, sets_system)]


def chat_part(source: str) -> str:
    """The part that can change a conversation: all of a %%chat cell, or another cell's undo, reset and load lines."""
    return source.strip() if is_chat_cell(source) else "\n".join(line[0].strip() for line in _COMMAND.finditer(source))


def quote(source: str) -> str:
    """The first words of its message or code, by which a user can find it."""
    text = _line_and_body(source)[1] if is_chat_cell(source) else source
    return clip(" ".join(text[: 8 * QUOTE_CHARACTERS].split()), QUOTE_CHARACTERS)


def _line_and_body(source: str) -> tuple[str, str]:
    magic = _CHAT_CELL.match(source)
    return line_grammar.continue_line(magic[1], source[magic.end() :]) if magic else ("", source)
