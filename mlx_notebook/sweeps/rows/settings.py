"""What a row was asked with, as the options that would ask for it again."""

from typing import Any

from mlx_notebook.chat.options.declarations import STICKY, TURN_OPTIONS
from mlx_notebook.chat.options.resolution import server_of
from mlx_notebook.chat.replies.reply import resolved_of
from mlx_notebook.chat.schemas.reading import ReadSchema
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import NO_REASONING, Options
from mlx_notebook.sweeps.rows.row import SweepRow

_DEFAULTS = vars(Options())


def settings_of(row: SweepRow) -> dict[str, Any]:
    """Its model, its system prompt and each option that is not at its default, by Python's keyword."""
    asked_with, resolved = row.conversation.settings({}) | row.asked_with, resolved_of(row.reply)
    asked_with["base_url"], options = server_of(asked_with), resolved.options
    settings = {name: asked_with[name] for name in STICKY if asked_with.get(name)}
    settings |= {key: each for key, each in vars(options).items() if key in TURN_OPTIONS and each != _DEFAULTS[key]}
    if options.schema is not None:
        settings["schema"] = ReadSchema(options.schema, options.enforced_schema, resolved.parser)
    arguments = dict(options.template_args)
    for think in (True, False):
        if all(arguments.get(name) is think for name in NO_REASONING):
            settings["think"] = think
            arguments = {name: value for name, value in arguments.items() if name not in NO_REASONING}
    return settings | ({"template_arg": arguments} if arguments else {})


def earlier_messages(row: SweepRow) -> tuple[Message, ...]:
    """The conversation that it continued."""
    messages = row.conversation.messages(None)
    return tuple(messages[: max((at for at, each in enumerate(messages) if each.role == "user"), default=0)])
