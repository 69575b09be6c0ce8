"""Argument parsing. Each command imports its own code, so that `--help` is instant."""

import argparse
import sys

from mlx_notebook.chat.options.declarations import Group, in_groups
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.protocol.errors import ChatError

CHAT_OPTIONS = tuple(in_groups(Group.STICKY, Group.GENERATION).values())


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mlx-notebook", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Chat in the terminal. Piped input is read as one message or command a line."
    chat = commands.add_parser("chat", help="chat in the terminal", description=about, allow_abbrev=False)
    for option in CHAT_OPTIONS:
        if option.placeholder is None:
            chat.add_argument(*option.flags, dest=option.name, action="store_true", default=None, help=option.help)
        else:
            action = "append" if option.repeats else "store"
            chat.add_argument(
                *option.flags, dest=option.name, action=action, metavar=option.placeholder, help=option.help
            )
    chat.add_argument("--load", metavar="FILE", help="continue a saved session")

    about = "Run a notebook headless. If it succeeds, rewrite its outputs and its recording, less unused entries."
    refresh = commands.add_parser(
        "refresh", help="bring a notebook and its recording up to date", description=about, allow_abbrev=False
    )
    refresh.add_argument("notebook", metavar="NOTEBOOK")
    refresh.add_argument("--regenerate", action="store_true", help="generate every reply anew")

    about = "Replay a notebook as it is and as it was, and say in Markdown what changed. It runs the notebook's code."
    diff = commands.add_parser(
        "diff", help="say what a change did to a notebook's replies and scores", description=about, allow_abbrev=False
    )
    diff.add_argument("revision", metavar="REV", help="a git revision, such as HEAD or origin/main")
    diff.add_argument("notebook", metavar="NOTEBOOK")

    about = "Answer OpenAI's clients on loopback. The key is MLX_NOTEBOOK_API_KEY, or else a new one, which is printed."
    serve = commands.add_parser(
        "serve", help="run an OpenAI-compatible endpoint", description=about, allow_abbrev=False
    )
    serve.add_argument("--port", metavar="N", default=0, help="by default, any that is free")
    serve.add_argument("-m", "--model", metavar="ID", help="a model or a folder to offer, beside those downloaded")

    about = "Check the engine on this machine, and print its versions and speeds. Nothing is sent anywhere."
    report = commands.add_parser("report", help="check this machine", description=about, allow_abbrev=False)
    report.add_argument("-m", "--model", metavar="ID", help="by default, this device's default model")
    return parser


def _as_the_magic_reads(words: list[str]) -> list[str]:
    """Rewrite the words so that argparse follows %%chat: a value may start with a dash, and may hold escapes."""
    result, rest = [], iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        option = BY_FLAG.get(name)
        if (
            option
            and option.placeholder
            and option in CHAT_OPTIONS
            and (given := value if equals else next(rest, None)) is not None
        ):
            if option.escapes:
                given = given.replace("\\n", "\n").replace("\\t", "\t")
            word = f"{option.flag}={given}"
        result.append(word)
    return result


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(_as_the_magic_reads(sys.argv[1:] if argv is None else argv))
    try:
        if arguments.command == "refresh":
            from mlx_notebook.cli.refresh import refresh

            print(refresh(arguments.notebook, arguments.regenerate))
            return 0
        if arguments.command == "diff":
            from mlx_notebook.cli.diff.command import diff

            print(diff(arguments.revision, arguments.notebook))
            return 0
        if arguments.command == "serve":
            from mlx_notebook.cli.serve import serve

            serve(arguments.port, arguments.model)
            return 0
        if arguments.command == "report":
            from mlx_notebook.cli.report import report

            return report(arguments.model)
        from mlx_notebook.cli.terminal_chat import TerminalChat

        return TerminalChat(
            {option.name: getattr(arguments, option.name) for option in CHAT_OPTIONS}, arguments.load
        ).run()
    except ChatError as error:
        print(f"mlx-notebook: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stdout = None  # Otherwise Python reports the broken pipe again when it flushes at exit.
        return 141
