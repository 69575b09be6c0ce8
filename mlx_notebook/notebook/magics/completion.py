"""Tab completion of flags, commands, sessions and loaded models."""

from typing import Any

import IPython

from mlx_notebook.api.session import sessions
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.notebook.magics.commands import COMMANDS, RECORD_FLAGS


def make_matcher(runtime: Runtime, completer: Any) -> Any:
    """A matcher for IPython's completer."""
    if IPython.version_info < (8, 6):
        # Colab has IPython 7, where a matcher only lists words, and cannot hide those of the other matchers.
        return lambda _token: _matches(runtime, completer.text_until_cursor)[1]

    from IPython.core.completer import SimpleCompletion, context_matcher

    @context_matcher(priority=100)
    def complete_chat(context: Any) -> dict[str, Any]:
        typed, found = _matches(runtime, context.text_until_cursor)
        # The whole word is replaced, although IPython's own token would stop at a slash in a model's name.
        completions = [SimpleCompletion(name, type="keyword") for name in found]
        return {"completions": completions, "matched_fragment": typed, "suppress": bool(found)}

    return complete_chat


def _matches(runtime: Runtime, line: str) -> tuple[str, list[str]]:
    """The word that is being typed at the end of the line, and the words that it could become."""
    *before, typed = line.lstrip().split(" ")
    words = [word for word in before if word]
    return typed, sorted(name for name in _candidates(runtime, words, typed) if name.startswith(typed)) if words else []


def _candidates(runtime: Runtime, words: list[str], typed: str) -> list[str]:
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
        return list(RECORD_FLAGS) if len(words) > 2 else ["off"]
    if words[1:] == ["unload"]:
        return [model.name for model in runtime.router.status().models]
    takes_session = words[1] in COMMANDS and {"S", "[S]"} & set(COMMANDS[words[1]].usage.split())
    return list(sessions) if len(words) == 2 and takes_session else []
