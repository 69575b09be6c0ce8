"""The declared options as flags on a command line."""

from mlx_notebook.chat.options.declarations import OPTIONS, Option

BY_FLAG = {flag: option for option in OPTIONS.values() if option.is_flag for flag in option.flags}


def reference() -> str:
    """The help for every flag, in a section for each group."""
    sections: dict[str, list[str]] = {}
    for option in OPTIONS.values():
        if option.is_flag:
            sections.setdefault(option.group.value, []).append(_help_line(option))
    return "\n\n".join("\n".join([f"{title}:", *lines]) for title, lines in sections.items())


def _help_line(option: Option) -> str:
    return f"  {option.usage:<28} {option.help}{' (repeatable)' if option.repeats else ''}"
