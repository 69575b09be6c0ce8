"""The grammar of a magic's line. Splitting comes first: nothing here is rendered or converted."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlx_notebook.chat.options.declarations import Option
from mlx_notebook.protocol.errors import ChatError, did_you_mean

MAX_LINE = 20_000
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_EXPRESSION = _FLAT = rf"""(?:{_STRING}|[^'"{{}}])"""
# A dict's braces do not end a Jinja tag, so allow for dicts nested up to six deep.
for _ in range(6):
    _EXPRESSION = rf"(?:{_FLAT}|\{{{_EXPRESSION}*\}})"
_TAG = re.compile(rf"""\{{\{{{_EXPRESSION}*\}}\}}|\{{%(?:{_STRING}|[^'"])*?%\}}""", re.DOTALL)
_IN_BRACKETS = re.compile(rf"{_STRING}|\\.|.", re.DOTALL)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass
class Parsed:
    words: list[str] = field(default_factory=list)
    values: dict[str, list[str]] = field(default_factory=dict)  # by option name; a switch has an empty list


def split(line: str) -> list[str]:
    """Cut a line at white space that is outside quotes, brackets and Jinja tags, and remove the quotes."""
    if len(line) > MAX_LINE:
        raise ChatError(
            f"The line is over {MAX_LINE:,} characters. Put long text in a variable, and write {{{{ it }}}}."
        )
    units: list[str] = []
    pieces: list[str] = []
    quote, at = "", 0
    unclosed: set[int] = set()
    last_tag_end = max(line.rfind("}}"), line.rfind("%}"))
    while at < len(line):
        char, end = line[at], at + 1
        if tag := char == "{" and at < last_tag_end and _TAG.match(line, at):
            end = tag.end()
            pieces.append(tag[0])
        elif quote and line.startswith('\\"', at):
            end = at + 2
            pieces.append('"')
        elif char == quote or (not quote and char in "'\""):
            quote = "" if quote else char
            pieces.append("")
        elif not quote and char.isspace():
            units += ["".join(pieces)] if pieces else []
            pieces = []
        else:
            if not quote and char in _CLOSERS and line[at - 1 : at] != "\\" and at not in unclosed:
                end = _after_brackets(line, at, unclosed) or end
            pieces.append(line[at:end])
        at = end
    if quote:
        other = "'" if quote == '"' else '"'
        raise ChatError(f"A quote ({quote}) is never closed. Close it, or put the whole value in {other}quotes{other}.")
    return [*units, "".join(pieces)] if pieces else units


def _after_brackets(line: str, start: int, unclosed: set[int]) -> int | None:
    """The position after the bracket that closes the one at `start`, or None if there is none.

    A bracket that never closes is an ordinary character. It is added to `unclosed`, so that it is scanned only once.
    """
    opened = []
    for piece in _IN_BRACKETS.finditer(line, start):
        if piece[0] in _CLOSERS:
            opened.append(piece.start())
        elif piece[0] == _CLOSERS[line[opened[-1]]]:
            opened.pop()
            if not opened:
                return piece.end()
    unclosed.update(opened)
    return None


def parse(line: str, flags: Mapping[str, Option], help_name: str) -> Parsed:
    """Sort a line into words and flags' values. `help_name` is the magic whose help an error points to."""
    parsed = Parsed()
    units = deque(split(line))
    while units:
        unit = units.popleft()
        if not re.match(r"--|-[^\W\d]", unit):
            parsed.words.append(unit)
            continue
        name, equals, value = unit.partition("=")
        if name not in flags:
            near = did_you_mean(name, flags) or f" `{help_name}?` lists the options."
            raise ChatError(f"There is no option {name if name.isprintable() else repr(name)}.{near}")
        flag = flags[name]
        if flag.name in parsed.values and not flag.repeats:
            raise ChatError(f"{name} is given twice. Keep one.")
        values = parsed.values.setdefault(flag.name, [])
        if flag.placeholder is not None or (flag.may_vary and (equals or (units and units[0].startswith("{{")))):
            if not (equals or units):
                raise ChatError(f"{name} needs a value: {name} {flag.placeholder}.")
            values.append(value if equals else units.popleft())
        elif equals:
            raise ChatError(f"{name} takes no value. Remove ={value}.")
    return parsed


def continue_line(line: str, body: str) -> tuple[str, str]:
    """Move the lines after a trailing backslash from the body to the line."""
    while line.rstrip().endswith("\\") and body:
        following, _, body = body.partition("\n")
        line = f"{line.rstrip()[:-1].rstrip()} {following.strip()}"
    return line, body


def unescape(value: str) -> str:
    """Turn `\\n` and `\\t` into what they stand for, but not inside Jinja, which has its own."""
    return re.sub(rf"{_TAG.pattern}|\\[nt]", lambda m: {"\\n": "\n", "\\t": "\t"}.get(m[0], m[0]), value)


def escape(text: str, with_escapes: bool = True) -> str:
    """What to put between double quotes to get `text`. Escaped pieces can be joined."""

    def spell(match: re.Match[str]) -> str:
        char = match[0]
        if char == '"':
            return '\\"'
        if with_escapes and char in "\n\t":
            return "\\n" if char == "\n" else "\\t"
        return char if char.isprintable() and char not in "{\\" else f"{{{{ {char!r} }}}}"

    return re.sub(r'["\\]|\{(?![\w ])|[^ -~]', spell, text)
