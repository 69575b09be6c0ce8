"""Finding the code in a reply, where a model may have put a fence on the same line as other text."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

# Only blocks are read. With HTML on, a fence on the line after a tag such as <answer> would be taken for more HTML.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).disable("inline")
_LATE_OPENING = re.compile(r"(?:(?!```).)*[^\s`>][ \t]*(```[\w+#-]*[ \t]*)")


def first_code_block(text: str) -> str | None:
    """The code in the first fenced block, without its last line break. A block that never closes runs to the end."""
    lines = re.split(r"\r\n?|\n", text)
    block = _first_fence(lines)
    # Markdown takes "Here it is: ```python" for prose, and then the closing fence for an opening one.
    for at, line in enumerate(lines[: block.map[0] if block and block.map else None]):
        if "```" in line and (late := _LATE_OPENING.fullmatch(line)):
            block = _first_fence([late[1], *lines[at + 1 :]])
            break
    if block is None or block.map is None:
        return None
    is_closed = block.map[1] - block.map[0] - 2 == block.content.count("\n") and block.content[-1:] in ("", "\n")
    code = block.content.removesuffix("\n")
    # Nor does Markdown see a closing fence that follows the last line of code.
    return code if is_closed else re.split(f"{block.markup}[ \t]*$", code, maxsplit=1, flags=re.MULTILINE)[0]


def _first_fence(lines: list[str]) -> Token | None:
    return next((block for block in _MARKDOWN.parse("\n".join(lines)) if block.type == "fence"), None)
