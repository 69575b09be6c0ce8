"""The commands of the %chat line magic."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_notebook.backends.recording.environment import MODES
from mlx_notebook.chat.options.declarations import Group, Option
from mlx_notebook.chat.pending import PendingWork
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.session import Session, find_history, find_session, history_of, sessions
from mlx_notebook.chat.templating.render import render
from mlx_notebook.console import terminal, wording
from mlx_notebook.formatting import plural
from mlx_notebook.notebook import line_grammar as grammar
from mlx_notebook.notebook.magics.arguments import Variables, session_name
from mlx_notebook.notebook.views.html import Bundle
from mlx_notebook.notebook.views.inspector import inspection
from mlx_notebook.notebook.views.reply_output import history_bundle
from mlx_notebook.protocol.errors import ChatError, did_you_mean

RECORD_FLAGS = {"--mode": Option("mode", "MODE", "auto, replay or verify", group=Group.RECORDING, choices=MODES)}
Result = Bundle | str | None


@dataclass(frozen=True)
class Command:
    usage: str
    help: str
    run: Callable[..., Result]


COMMANDS: dict[str, Command] = {}


def command(usage: str, help: str) -> Callable[[Callable[..., Result]], None]:
    return lambda run: COMMANDS.__setitem__(usage.split()[0], Command(usage, help, run))


@command("list", "the sessions")
def _list(runtime: Runtime) -> Result:
    lines = []
    for name, session in sessions.items():
        context = history_of(session).context()
        last = context.last_turn
        model = context.settings(runtime.defaults).get("model") or (last.model.name if last else "the default model")
        turns = plural(sum(bool(entry.messages) for entry in context.entries), "turn")
        lines.append(f"{name}: {turns}, {wording.model_label(model)}")
    return "\n".join(lines) or "There are no sessions yet. A %%chat cell starts one."


@command("history [S]", "one session's transcript")
def _history(runtime: Runtime, session: str = "default") -> Result:
    return history_bundle(session, find_session(session).messages)


@command("undo [S] [N]", "drop the last N turns, 1 by default")
def _undo(runtime: Runtime, session: str = "default", count: Any = None) -> None:
    if count is None and re.fullmatch(r"-?\d+", session):
        session, count = "default", session
    find_session(session).undo(1 if count is None else count)


@command("reset [S]", "empty a session, which keeps its first model")
def _reset(runtime: Runtime, session: str = "default") -> None:
    if session != "default" or session in sessions:
        find_session(session).reset()


@command("stop [S]", "cancel pending replies, of every session without S")
def _stop(runtime: Runtime, session: str | None = None) -> None:
    _unfinished(runtime, session).cancel()


@command("wait [S]", "wait for pending replies, of every session without S")
def _wait(runtime: Runtime, session: str | None = None) -> None:
    _unfinished(runtime, session).wait()


def _unfinished(runtime: Runtime, session: str | None) -> PendingWork:
    return runtime.pending if session is None else find_history(session).pending


@command("status", "the back end, models, requests and cache")
def _status(runtime: Runtime) -> Result:
    return wording.status_report(runtime.router.status(start_engine=True))


@command("inspect [S]", "the last prompt's tokens, and the reply's probabilities")
def _inspect(runtime: Runtime, session: str = "default") -> Result:
    history = find_history(session)
    if (turn := history.latest or history.context().last_turn) is None:
        raise ChatError(f"{session} has no reply to inspect. Run a %%chat cell in it first.")
    turn.feed.wait()
    return inspection(runtime, session, turn)


@command("save S FILE", "write a session to a file")
def _save(runtime: Runtime, session: str, file: str) -> None:
    find_session(session).save(file)


@command("load S FILE", "replace a session with a saved one, or with a list of messages")
def _load(runtime: Runtime, session: str, file: str) -> None:
    session_name(session)
    loaded = history_of(Session.load(file)).context()
    sessions.setdefault(session, Session())
    find_history(session).become(loaded)


@command("record FILE [--mode MODE]", "keep replies in a file; `record off` stops")
def _record(runtime: Runtime, file: str, *, mode: str | None = None) -> None:
    runtime.record(None if file == "off" else file, mode)


@command("unload [MODEL]", "cancel a model's requests and free it, or every model")
def _unload(runtime: Runtime, model: str | None = None) -> None:
    runtime.unload(model)


def reference() -> str:
    return "\n".join(f"  {each.usage:<28} {each.help}" for each in COMMANDS.values())


def run(runtime: Runtime, line: str, variables: Variables, shell: Any) -> None:
    name, _, rest = line.strip().partition(" ")
    if name not in COMMANDS:
        advice = did_you_mean(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}. To chat, use %%chat."
        raise ChatError(f"%chat has no command {name!r}.{advice}" if name else f"%chat needs a command.{advice}")
    chosen = COMMANDS[name]
    parsed = grammar.parse(rest, RECORD_FLAGS if name == "record" else {}, "%chat")
    words = [render(word, variables) for word in parsed.words]
    named = {key: render(values[0], variables) for key, values in parsed.values.items()}
    try:
        inspect.signature(chosen.run).bind(runtime, *words, **named)
    except TypeError:
        raise ChatError(f"Write it as `%chat {chosen.usage}`.") from None
    result = chosen.run(runtime, *words, **named)
    if isinstance(result, str):
        print(terminal.inert(result))
    elif result:
        shell.display_pub.publish(result.data, result.metadata)
