"""Tab completion of flags, commands and session names."""

from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

from mlx_notebook.chat.session import sessions
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.notebook.magics.commands import COMMANDS, RECORD_FLAGS


@context_matcher(priority=100)
def complete_chat(context: Any) -> dict[str, Any]:
    *before, typed = context.text_until_cursor.lstrip().split(" ")
    words = [word for word in before if word]
    found = sorted(name for name in _candidates(words, typed) if name.startswith(typed)) if words else []
    return {
        "completions": [SimpleCompletion(name, type="keyword") for name in found],
        "suppress": bool(found),
    }


def _candidates(words: list[str], typed: str) -> list[str]:
    if words[0] not in ("%chat", "%%chat"):
        return []
    if words[-1] in RECORD_FLAGS:
        return list(RECORD_FLAGS[words[-1]].choices)
    if words[0] == "%%chat":
        if words[-1] in BY_FLAG and BY_FLAG[words[-1]].placeholder:
            return list(sessions if words[-1] == "--from" else BY_FLAG[words[-1]].choices)
        return list(sessions if len(words) == 1 and not typed.startswith("-") else BY_FLAG)
    if len(words) == 1:
        return list(COMMANDS)
    if words[1] == "record":
        return list(RECORD_FLAGS) if len(words) > 2 else []
    takes_session = words[1] in COMMANDS and {"S", "[S]"} & set(COMMANDS[words[1]].usage.split())
    return list(sessions) if len(words) == 2 and takes_session else []
