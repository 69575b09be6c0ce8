"""What a cell would do to a conversation, read from its source because it has not run."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_notebook.chat.options.declarations import Group, in_groups
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.formatting import clip
from mlx_notebook.notebook import line_grammar
from mlx_notebook.protocol.errors import ChatError

QUOTE_CHARACTERS = 32
# Running one cell asks about every cell that has not run, so what their sources say is remembered.
REMEMBERED_SOURCES = 4096
_CELL_MAGIC = re.compile(r"\s*%%(\S+)[^\S\n]?(.*)\n?")
# These of IPython's cell magics never run their body in the kernel. People use them to turn a cell off.
_ONLY_TEXT = {"writefile", "file", "script", "bash", "sh", "python", "python3", "markdown", "html", "HTML", "latex"}
# These of IPython's magics take Python. Some tokenise it, which fails on prose, or obey a semicolon at its end.
TAKE_PYTHON = {"time", "timeit", "prun", "capture", "debug"}
_COMMAND = re.compile(r"^%chat +(undo|reset|load|explain)\b *([^\W\d]\w*|\{\{)?.*", re.MULTILINE)
_ONLY_READS = {"once", "using", *in_groups(Group.SWEEP)}


@dataclass(frozen=True)
class Intent:
    session: str | None  # None if its name is a template, so that it could be any session
    is_turn: bool = False
    sets_system: bool = False
    gives_tools: bool = False


@dataclass(frozen=True)
class CellMagic:
    name: str
    line: str
    body: str


def split_magics(source: str) -> list[CellMagic]:
    """The cell magics at the top of a cell, such as %%time, down to %%chat. Empty if they do not lead to one."""
    magics = []
    while match := _CELL_MAGIC.match(source):
        source = source[match.end() :]
        magics.append(CellMagic(match[1], match[2], source))
        if match[1] == "chat":
            return magics
    return []


def is_chat_cell(source: str) -> bool:
    magics = split_magics(source)
    return bool(magics) and not any(magic.name in _ONLY_TEXT for magic in magics)


@functools.lru_cache(maxsize=REMEMBERED_SOURCES)
def intents(source: str) -> Sequence[Intent]:
    """The changes that running it would make. Cells that only read a session make none."""
    if not is_chat_cell(source):
        return [
            Intent(None if name == "{{" else name or "default", is_turn=command == "explain")
            for command, name in _COMMAND.findall(source)
        ]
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
    return [Intent(name if name.isidentifier() else None, not is_system_message, sets_system, "tools" in parsed.values)]


def asks_about_error(source: str) -> bool:
    return any(command == "explain" for command, _ in _COMMAND.findall(source))


def chat_part(source: str) -> str:
    """The part that can change a conversation: all of a %%chat cell, or another cell's commands that do."""
    return source.strip() if is_chat_cell(source) else "\n".join(line[0].strip() for line in _COMMAND.finditer(source))


@functools.lru_cache(maxsize=REMEMBERED_SOURCES)
def quote(source: str) -> str:
    """The first words of its message or code, by which a user can find it."""
    text = _line_and_body(source)[1] if is_chat_cell(source) else source
    return clip(" ".join(text[: 8 * QUOTE_CHARACTERS].split()), QUOTE_CHARACTERS)


def _line_and_body(source: str) -> tuple[str, str]:
    chat = split_magics(source)[-1]
    return line_grammar.continue_line(chat.line, chat.body)
