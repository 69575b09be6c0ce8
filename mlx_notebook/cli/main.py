"""Argument parsing. Each command imports its own code, so that `--help` is instant."""

import argparse
import sys

from mlx_notebook.console import flags
from mlx_notebook.protocol.errors import ChatError

CHAT_FLAGS = (*flags.STICKY, *flags.GENERATION)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mlx-notebook", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Chat in the terminal. Piped input is read as one message or command a line."
    chat = commands.add_parser("chat", help="chat in the terminal", description=about, allow_abbrev=False)
    for flag in CHAT_FLAGS:
        if flag.value is None:
            chat.add_argument(*flag.names, dest=flag.key, action="store_true", default=None, help=flag.help)
        else:
            action = "append" if flag.repeats else "store"
            chat.add_argument(*flag.names, dest=flag.key, action=action, metavar=flag.value, help=flag.help)
    chat.add_argument("--load", metavar="FILE", help="continue a saved session")

    about = "Run a notebook headless. If it succeeds, rewrite its outputs and its recording, less unused entries."
    refresh = commands.add_parser(
        "refresh", help="bring a notebook and its recording up to date", description=about, allow_abbrev=False
    )
    refresh.add_argument("notebook", metavar="NOTEBOOK")
    refresh.add_argument("--regenerate", action="store_true", help="generate every reply anew")
    return parser


def _as_the_magic_reads(words: list[str]) -> list[str]:
    """An option takes the next word even if it starts with a dash, and some have escapes."""
    result, rest = [], iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        flag = flags.BY_NAME.get(name)
        if flag and flag.value and flag in CHAT_FLAGS and (given := value if equals else next(rest, None)) is not None:
            if flag.key in flags.WITH_ESCAPES:
                given = given.replace("\\n", "\n").replace("\\t", "\t")
            word = f"{flag.names[-1]}={given}"
        result.append(word)
    return result


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(_as_the_magic_reads(sys.argv[1:] if argv is None else argv))
    try:
        if arguments.command == "refresh":
            from mlx_notebook.cli.refresh import refresh

            print(refresh(arguments.notebook, arguments.regenerate))
            return 0
        from mlx_notebook.cli.terminal_chat import TerminalChat

        return TerminalChat({flag.key: getattr(arguments, flag.key) for flag in CHAT_FLAGS}, arguments.load).run()
    except ChatError as error:
        print(f"mlx-notebook: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        sys.stdout = None  # or Python complains again as it flushes at exit
        return 141
