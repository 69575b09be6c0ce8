"""Tab completion of flags, commands, sessions and loaded models."""

from typing import Any

from IPython.core.completer import SimpleCompletion, context_matcher

from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.session import sessions
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.notebook.magics.commands import COMMANDS, RECORD_FLAGS


def make_matcher(runtime: Runtime) -> Any:
    """A matcher for IPython's completer."""

    @context_matcher(priority=100)
    def complete_chat(context: Any) -> dict[str, Any]:
        *before, typed = context.text_until_cursor.lstrip().split(" ")
        words = [word for word in before if word]
        found = sorted(name for name in _candidates(runtime, words, typed) if name.startswith(typed)) if words else []
        # The whole word is replaced, although IPython's own token would stop at a slash in a model's name.
        completions = [SimpleCompletion(name, type="keyword") for name in found]
        return {"completions": completions, "matched_fragment": typed, "suppress": bool(found)}

    return complete_chat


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
