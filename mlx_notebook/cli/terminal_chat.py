"""`mlx-notebook chat`: a prompt loop over one Session."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import platformdirs

from mlx_notebook.api.session import Session, history_of
from mlx_notebook.chat.files import session_file
from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.log.operations import Load
from mlx_notebook.chat.log.place import END
from mlx_notebook.chat.options.declarations import STICKY
from mlx_notebook.chat.options.resolution import checked, with_settings
from mlx_notebook.chat.replies.reply import feed_of
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.console import terminal
from mlx_notebook.protocol.errors import ChatError

COMMANDS = ("/undo", "/reset", "/save", "/help", "/exit")
HELP = "/undo [N], /reset, /save FILE, /exit. Ctrl-C stops a reply, Ctrl-D exits, Alt-Enter adds a line."


class TerminalChat:
    def __init__(self, options: dict[str, Any], load: str | None) -> None:
        self._options = checked(options)
        self._session = Session(**{key: value for key, value in self._options.items() if key in STICKY})
        if load:
            loaded = session_file.load(load)
            history = history_of(self._session)
            settings = with_settings(loaded.settings({}), history.conversation().base)
            turns = [entry for entry in loaded.entries if entry.messages]
            END.apply(history, Load(Conversation.of(settings, turns)))
        self._interactive = sys.stdin.isatty()
        default_runtime.notify = terminal.aside

    def run(self) -> int:
        for line in self._typed_lines() if self._interactive else self._piped_lines():
            if line.strip() == "/exit":
                break
            try:
                self._handle(line)
            except (ChatError, KeyboardInterrupt) as error:
                if not self._interactive:
                    raise  # A script must not go on as if it had been answered.
                if isinstance(error, ChatError):
                    terminal.aside(str(error))
        return 0

    def _handle(self, line: str) -> None:
        name, _, argument = line.strip().partition(" ")
        if not name:
            return
        if not re.fullmatch(r"/[a-z]+", name):
            reply = self._session.send(line, **self._options)
            terminal.stream(feed_of(reply))
            if self._options.get("seed") == "random":
                terminal.aside(f"seed {reply.seed}")
            if reply.error:
                raise reply.error
        elif name == "/undo":
            count: Any = argument or 1
            self._session.undo(count)
            terminal.aside("Undone.")
        elif name == "/reset":
            self._session.reset()
            terminal.aside("The conversation is empty.")
        elif name == "/save":
            if not argument.strip():
                raise ChatError("Say where: /save FILE.")
            self._session.save(argument.strip())
            terminal.aside(f"Saved. Continue it with --load {argument.strip()}.")
        elif name == "/help":
            terminal.aside(HELP)
        else:
            raise ChatError(f"There is no command {name}. {HELP}")

    def _piped_lines(self) -> Iterator[str]:
        for line in sys.stdin.buffer:
            yield line.decode("utf-8-sig", errors="surrogateescape").rstrip("\r\n")

    def _typed_lines(self) -> Iterator[str]:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import WordCompleter
        from prompt_toolkit.history import FileHistory, History, InMemoryHistory
        from prompt_toolkit.key_binding import KeyBindings

        history: History = InMemoryHistory()
        try:
            path = platformdirs.user_state_path("mlx_notebook", ensure_exists=True) / "history"
            path.touch(mode=0o600)
            history = FileHistory(path)
        except OSError:
            terminal.aside("Your input history cannot be saved, and lasts until you exit.")
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        completer = WordCompleter(list(COMMANDS), sentence=True)
        prompt: PromptSession[str] = PromptSession(
            "> ", history=history, key_bindings=keys, completer=completer, complete_while_typing=False
        )
        terminal.aside(HELP)
        while True:
            try:
                yield prompt.prompt()
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
