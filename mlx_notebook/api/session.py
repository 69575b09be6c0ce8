"""A conversation, as users hold it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from mlx_notebook.api.from_python import start_sweep
from mlx_notebook.api.prompt import frozen_of
from mlx_notebook.api.sweep import Sweep, axes_from, earlier_axis, sweep_of_prompt
from mlx_notebook.chat.files import session_file
from mlx_notebook.chat.log.conversation import Conversation
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.log.operations import Branch, Load, Reset, Undo
from mlx_notebook.chat.log.place import END
from mlx_notebook.chat.messages import make_message, question
from mlx_notebook.chat.options.checks import check_value, number
from mlx_notebook.chat.options.resolution import checked, with_key_tied
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.runtime import default_runtime
from mlx_notebook.chat.templating.render import render
from mlx_notebook.formatting import plural
from mlx_notebook.protocol.errors import ChatError, did_you_mean
from mlx_notebook.protocol.messages import Message, to_openai
from mlx_notebook.store.memory import Memory
from mlx_notebook.sweeps.running.grading import RowFunction

Path = str | os.PathLike[str]


class Session:
    """A chain of turns. Calls take effect in the order that they are made, and only reading waits."""

    def __init__(
        self,
        model: Path | None = None,
        system: str | None = None,
        *,
        revision: str | None = None,
        adapter_path: Path | None = None,
        base_url: str | None = None,
        api_key_env: str | None = None,
    ) -> None:
        given = {"model": model, "system": system, "revision": revision, "adapter_path": adapter_path}
        given = checked(given | {"base_url": base_url, "api_key_env": api_key_env})
        self._history = History(default_runtime, Conversation.of(with_key_tied(given, default_runtime.defaults)))
        self._row_memory = Memory()

    @property
    def name(self) -> str | None:
        """Its key in `sessions`, if the magics know it."""
        return self._history.name

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The committed conversation, in OpenAI's shapes. An answer that came with reasoning also has `thinking`."""
        messages = map(to_openai, transcript(self._history.conversation(), self._history.runtime.defaults))
        return [{key: value for key, value in message.items() if key != "spacing"} for message in messages]

    def send(self, text: str, *, once: bool = False, **options: Any) -> Reply:
        """Ask, and return at once. Options are the flags of %%chat, with underscores."""
        given = checked(options)
        history, messages = self._history, question(text, given)
        if once:
            return END.ask_once(history, messages, given, Branch(history.conversation()))[1].reply
        return END.ask(history, messages, given)[1].reply

    def count_tokens(self, text: str = "") -> int:
        """The prompt's size if `text` were sent now, even where that is too long. It waits for pending turns."""
        history = self._history
        # Nothing is sampled, so a random seed among the defaults is no reason for a recording to refuse.
        given = {"task": "count", "seed": 0}
        turn = history.conversation().settled().plan_turn(history.runtime, (make_message("user", text),), given)
        turn.start()
        turn.wait()
        if turn.feed.lost:
            raise turn.feed.error or ChatError("The count was stopped. Ask for it again.")
        return cast(int, turn.reply.usage.prompt_tokens)

    def add(self, role: str, content: str) -> None:
        """Add a message and generate nothing. A system message replaces the one before it."""
        END.add(self._history, make_message(role, content), {})

    def fork(self) -> "Session":
        """A session with the same past, pending turns included, and its own future."""
        return _session_at(self._history.conversation())

    def undo(self, n: int = 1) -> None:
        """Drop the last `n` turns. A question with its reply is one turn, and so is an added message."""
        END.apply(self._history, Undo(turn_count(n)))

    def reset(self) -> None:
        """Drop every turn. It keeps the model that it started with, and a system prompt given to `Session()`."""
        END.apply(self._history, Reset())

    def save(self, path: Path) -> None:
        session_file.save(self._history.conversation(), self._history.runtime.defaults, path)

    @staticmethod
    def load(path: Path) -> "Session":
        """Open a saved session, or a list of role/content messages as JSON or JSON Lines."""
        return _session_at(session_file.load(path))

    def sweep(
        self,
        template: str | Mapping[Any, str] | Sequence[str] = "",
        each: Any = None,
        *,
        samples: int = 1,
        expect: RowFunction | None = None,
        score: Mapping[str, RowFunction] | None = None,
        min_pass: float | None = None,
        calibrate: bool = False,
        fresh: bool = False,
        **options: Any,
    ) -> Sweep:
        """Send a Jinja template once for each row, and leave the session unchanged.

        A dict or a list of templates compares them. `each` maps names to their values, or is a DataFrame, a list
        of dicts or an earlier Sweep. Text options are templates too, and `from_` names another session to branch from.
        """
        if (using := options.pop("using", None)) is not None:
            options |= {"template": template, "calibrate": calibrate, "fresh": fresh, "min_pass": min_pass}
            options |= {"samples": samples, "expect": expect, "score": score}
            return sweep_of_prompt(frozen_of(using), self._history, self._row_memory, each, options)
        from_, then = options.pop("from_", None), options.pop("then", None)
        if from_ and then is not None:
            raise ChatError("then and from_ contradict each other. Remove one of them.")

        def parent(variables: Mapping[str, Any]) -> Conversation:
            session = from_ or self
            if not isinstance(session, Session):
                session = find_session(render(session, variables))
            return history_of(session).conversation()

        axes = axes_from(each) if then is None else [earlier_axis(then), *axes_from(each)]
        options |= {"samples": samples, "expect": expect, "score": score, "min_pass": min_pass, "calibrate": calibrate}
        base = parent if then is None else None
        run = start_sweep(self._history, self._row_memory, base, template, axes, each, from_, fresh=fresh, **options)
        return Sweep(run, self._history)

    def __repr__(self) -> str:
        conversation = self._history.conversation()
        turns = plural(conversation.turn_count, "turn")
        model = conversation.settings(self._history.runtime.defaults).get("model", "the default model")
        return f"<Session {f'{self.name}, ' if self.name else ''}{turns}, {model}>"


sessions: dict[str, Session] = {}


def find_session(name: str) -> Session:
    if name not in sessions:
        advice = did_you_mean(name, sessions) or " `%chat list` shows those that exist."
        raise ChatError(f"There is no session {name!r}.{advice}")
    sessions[name]._history.rename(name)  # A user may have put it in `sessions` under this name by hand.
    return sessions[name]


def turn_count(value: Any) -> int:
    return int(check_value("The number of turns", value, number(0, whole=True)))


def transcript(conversation: Conversation, defaults: Mapping[str, Any]) -> list[Message]:
    """A conversation's messages, once its pending turns have ended. A default system prompt is the one last sent."""
    conversation = conversation.settled()
    if turn := conversation.last_turn:
        defaults = {"system": turn.system}
    return conversation.messages(conversation.settings(defaults).get("system"))


def history_of(session: Session) -> History:
    """The state behind a session. It is a function so that it stays out of Session's public members."""
    return session._history


def find_history(name: str) -> History:
    return history_of(find_session(name))


def _session_at(conversation: Conversation) -> Session:
    session = Session()
    END.apply(session._history, Load(conversation))
    return session
