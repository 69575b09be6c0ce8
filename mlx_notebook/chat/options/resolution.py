"""From the options that a user gave to the ones that a back end takes."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from mlx_notebook.chat.options.checks import LOCAL, check_value
from mlx_notebook.chat.options.declarations import OPTIONS, SETTINGS, TURN_OPTIONS, Group, Option, in_groups
from mlx_notebook.chat.schemas.reading import read_schema
from mlx_notebook.formatting import find_surrogate
from mlx_notebook.protocol.errors import ChatError, did_you_mean
from mlx_notebook.protocol.request import NO_REASONING, PENALTIES, Options

_NAME_OF_ALIAS = {alias: name for name, option in OPTIONS.items() for alias in (option.alias, option.item) if alias}
_CONSTRAINTS = in_groups(Group.CONSTRAINT)
_FOR_TEMPLATES = in_groups(Group.EXAMPLES)
# `among` samples nothing, cuts nothing and leaves no place for reasoning. These are the values that ask for none.
_UNUSED_BY_AMONG = {
    name: getattr(Options(), name)
    for name in ("temp", "top_p", "top_k", "min_p", *PENALTIES, "seed", "max_tokens", "stop")
} | {"think": False}


def main_name(name: str) -> str:
    return _NAME_OF_ALIAS.get(name, name)


def checked_value(name: str, value: Any) -> Any:
    """One option's value, converted. Raises ChatError if it is not allowed."""
    converted = check_value(name, value, OPTIONS[name].check)
    # A stop string is never encoded, and a chat template may leave its argument unused.
    if name in ("stop", "template_arg") or OPTIONS[name].item:
        return converted
    if found := find_surrogate(value if isinstance(value, str) else converted):
        raise ChatError(f"{name} is not valid Unicode: it has a lone surrogate, at the end of {found!r}. Remove that.")
    return converted


def checked(given: Mapping[str, Any], allowed: Mapping[str, Option] = TURN_OPTIONS) -> dict[str, Any]:
    """The options that are not None, converted and under their main names. Raises ChatError for a bad one."""
    result = {}
    for name, value in given.items():
        name = main_name(name)
        if name in _FOR_TEMPLATES and allowed is TURN_OPTIONS:
            raise ChatError(f"{name} needs a template, and this text is none. Use sweep(), or call a Prompt.")
        if name not in allowed:
            advice = did_you_mean(name, allowed) or f" The options are {', '.join(allowed)}."
            raise ChatError(f"There is no option {name!r}.{advice}")
        if value is not None:
            result[name] = checked_value(name, value)
    if result.pop("no_think", False):
        if result.get("think"):
            raise ChatError("think and no_think contradict each other. Keep one.")
        result["think"] = False
    return result


def with_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply changes. A new model drops what belonged to the old one, and a new server the old one's key."""
    if "model" in changes and changes["model"] != settings.get("model", changes["model"]):
        of_the_old = ("revision", "adapter_path", "was_remote")
        settings = {key: value for key, value in settings.items() if key not in of_the_old}
    if "base_url" in changes and origin(changes["base_url"]) != origin(settings.get("base_url")):
        settings = {key: value for key, value in settings.items() if key != "api_key_env"}
    return {**settings, **changes}


def origin(base_url: str | None) -> tuple[str, str | None, int] | None:
    """The scheme, host and port, which say who would get a key."""
    if base_url in (None, LOCAL):
        return None
    parts = urlsplit(base_url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def with_key_tied(given: Mapping[str, Any], in_force: Mapping[str, Any]) -> dict[str, Any]:
    """Options in which a key is beside its address, so that a later change of the default cannot send it elsewhere."""
    if "api_key_env" not in given:
        return dict(given)
    if not (server := server_of({**in_force, **given})):
        raise ChatError("api_key_env is the key of a server, and there is none. Give base_url with it.")
    return {**given, "base_url": server}


def server_of(settings: Mapping[str, Any]) -> str | None:
    """The URL that requests go to, or None for the local engine."""
    return None if settings.get("base_url") == LOCAL else settings.get("base_url")


def is_remote(settings: Mapping[str, Any]) -> bool:
    """Whether the model is a server's. A file says only that much, as `was_remote`, and never which server."""
    return bool(server_of(settings) if "base_url" in settings else settings.get("was_remote"))


def for_turn(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A turn's settings. With `among`, a default that cannot apply is left out, and such an option is refused."""
    if "among" in given:
        if unused := [name for name, neutral in _UNUSED_BY_AMONG.items() if given.get(name, neutral) != neutral]:
            raise ChatError(
                f"among scores each text whole and takes the likeliest, so {' and '.join(unused)} would have no "
                f"effect. Remove {'it' if len(unused) == 1 else 'them'}, or use choice."
            )
        defaults = {name: value for name, value in defaults.items() if _UNUSED_BY_AMONG.get(name, value) == value}
    settings = with_settings(defaults, given)
    _check_tool_options(settings, given)
    return settings


def defaults_overridden(given: set[str]) -> tuple[str, ...]:
    """The defaults that do not apply to a turn whose session or options have these settings."""
    return tuple(given.union(_UNUSED_BY_AMONG if "among" in given else ()).intersection(SETTINGS))


def _check_tool_options(settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    # In a sweep over tools some rows may have none, and a limit on their steps is then harmless.
    for name in ("require_tool",) if "tools" in given else ("require_tool", "max_steps"):
        if given.get(name, False) is not False and not settings.get("tools"):
            raise ChatError(f"{name} needs a tool. Give a function with --tool, or tools= in Python.")
    if "among" in given and (given.get("tools") or given.get("require_tool")):
        raise ChatError("among only scores its texts, so no tool could be called. Use choice in its place.")
    if given.get("require_tool") and given.get("prefill"):
        raise ChatError("require_tool and prefill both say how the reply begins. Keep one.")


@dataclass(frozen=True)
class Resolved:
    options: Options
    random_seed: bool
    parser: Any  # has `model_validate_json`, if the schema was given as a type


def resolve(given: Mapping[str, Any]) -> Resolved:
    """Turn checked options into a back end's. A random seed is drawn here."""
    if len(constraints := [name for name in _CONSTRAINTS if name in given]) > 1:
        raise ChatError(f"{' and '.join(constraints)} cannot both constrain one reply. Keep one.")
    values = {field.name: given[field.name] for field in fields(Options) if field.name in given}
    thinking = dict.fromkeys(NO_REASONING, given["think"]) if given.get("think") is not None else {}
    values["template_args"] = {**thinking, **given.get("template_arg", {})}
    if random_seed := given.get("seed") == "random":
        values["seed"] = secrets.randbelow(2**31)
    if given.get("schema") is None:
        return Resolved(Options(**values), random_seed, None)
    schema = read_schema(given["schema"])
    values |= {"schema": schema.text, "enforced_schema": schema.enforced}
    return Resolved(Options(**values), random_seed, schema.parser)
