"""The commands of the %chat line magic."""

import contextlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from mlx_notebook.api.session import Session, find_history, history_of, sessions, transcript, turn_count
from mlx_notebook.backends.recording.environment import MODES
from mlx_notebook.chat.files import session_file
from mlx_notebook.chat.files.saving import has_content
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.log.operations import Load, Reset, Undo
from mlx_notebook.chat.options.declarations import Group, Option
from mlx_notebook.chat.options.resolution import server_of
from mlx_notebook.chat.pending import PendingWork
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.templating.render import render
from mlx_notebook.chat.turn import unloaded_tools_note
from mlx_notebook.console import wording
from mlx_notebook.formatting import clip, inert, plural, size
from mlx_notebook.interrupts import uninterrupted
from mlx_notebook.notebook import line_grammar
from mlx_notebook.notebook.cells import marks
from mlx_notebook.notebook.cells.executions import Execution, stopping_on_interrupt
from mlx_notebook.notebook.cells.magic_place import MagicPlace
from mlx_notebook.notebook.magics.arguments import Variables, session_name
from mlx_notebook.notebook.views.html import Bundle
from mlx_notebook.notebook.views.inspector import inspection
from mlx_notebook.notebook.views.reply_output import history_bundle
from mlx_notebook.protocol.errors import ChatError, did_you_mean
from mlx_notebook.store.runs import kept
from mlx_notebook.sweeps.results import figures

RECORD_FLAGS = {"--mode": Option("mode", "MODE", "auto, replay or verify", group=Group.RECORDING, choices=MODES)}
LISTED_RUNS = 30
# People type these after `record` as if it were a switch. None of them is meant as a file's name.
NOT_FILE_NAMES = ("on", "start", "stop", "true", "false", "yes", "no", *MODES)


@dataclass(frozen=True)
class Returning:
    """The result of a command whose magic has a value."""

    value: Any
    shown: Bundle


Result = Bundle | str | Returning | None  # text is printed


@dataclass(frozen=True)
class Scope:
    """What a command acts on."""

    runtime: Runtime
    place: MagicPlace
    explain: Callable[[str], None]  # asks the named session about the last error


@dataclass(frozen=True)
class Command:
    usage: str
    help: str
    run: Callable[..., Result]  # takes a Scope, then the line's words


COMMANDS: dict[str, Command] = {}


def command(usage: str, help: str) -> Callable[[Callable[..., Result]], None]:
    return lambda run: COMMANDS.__setitem__(usage.split()[0], Command(usage, help, run))


def _remark(text: str) -> Bundle:
    """Text that nbval leaves out of its comparison, since it can differ from one run to the next."""
    return Bundle({"text/plain": inert(text)}, {"mlx_notebook": {"compared": False}})


def _holds(scope: Scope, history: History) -> str:
    return f"{history.name} now has {plural(scope.place.shown(history).turn_count, 'turn')}"


def _how_long(scope: Scope) -> str:
    return " This holds only while this cell does: deleting it restores the turns." * scope.place.holds_commands


@command("help", "these commands, and how to begin")
def _help(scope: Scope) -> Result:
    return _remark(overview())


@command("list", "the sessions, with their models and servers")
def _list(scope: Scope) -> Result:
    servers: dict[str, list[str]] = {}
    if not (histories := list(filter(scope.place.has, map(find_history, sessions)))):
        return "There are no sessions yet. A %%chat cell starts one."
    for history in histories:
        conversation = scope.place.shown(history)
        settings, last = conversation.settings(scope.runtime.defaults), conversation.last_turn
        model = wording.model_label(settings.get("model") or (last.model.name if last else "the default model"))
        print(inert(f"{history.name}: {plural(conversation.turn_count, 'turn')}, {model}"))
        if server := server_of(settings):
            servers.setdefault(server, []).append(str(history.name))
    # A server's address may differ in CI, so it is not compared.
    return _remark("\n".join(f"On {url}: {', '.join(names)}" for url, names in servers.items())) if servers else None


@command("history [S]", "one session's transcript")
def _history(scope: Scope, session: str = "default") -> Result:
    history = find_history(session)
    messages = transcript(scope.place.shown(history), scope.runtime.defaults)
    return history_bundle(session, messages, marks.describe_gaps(scope.place.gaps(history)))


@command("undo [S] [N]", "drop the last N turns, 1 by default")
def _undo(scope: Scope, session: str = "default", count: Any = None) -> Result:
    if count is None and re.fullmatch(r"-?\d+", session):
        session, count = "default", session
    history, count = find_history(session), turn_count(1 if count is None else count)
    scope.place.apply(history, Undo(count))
    return _remark(f"Dropped {plural(count, 'turn')}. {_holds(scope, history)}.{_how_long(scope)}")


@command("reset [S]", "empty a session, which keeps its first model")
def _reset(scope: Scope, session: str = "default") -> Result:
    if session == "default" and session not in sessions:
        return _remark("default has no turns to drop.")
    history = find_history(session)
    dropped = scope.place.shown(history).turn_count
    scope.place.apply(history, Reset())
    return _remark(f"Dropped {plural(dropped, 'turn')}. {session} is empty.")


@command("stop [S]", "cancel pending replies, of every session without S")
def _stop(scope: Scope, session: str | None = None) -> None:
    _pending(scope, session).cancel()


@command("wait [S]", "wait for pending replies, of every session without S")
def _wait(scope: Scope, session: str | None = None) -> None:
    _pending(scope, session).wait()


def _pending(scope: Scope, session: str | None) -> PendingWork:
    return scope.runtime.pending if session is None else find_history(session).pending


@command("status", "the back end, models and their runners, requests, caches and recording")
def _status(scope: Scope) -> Result:
    router = scope.runtime.router
    return _remark(wording.status_report(router.status(start_engine=True), _recording(scope)))


def _recording(scope: Scope) -> str:
    recorder = scope.runtime.router.recorder
    return f"{recorder.path.name}, in {recorder.mode} mode" if recorder else "off"


@command("inspect [S]", "the last prompt's tokens, and the reply's probabilities")
def _inspect(scope: Scope, session: str = "default") -> Result:
    if (turn := scope.place.latest(find_history(session))) is None:
        raise ChatError(f"{session} has no reply to inspect. Run a %%chat cell in it first, above this one.")
    turn.wait()
    return inspection(scope.runtime, session, turn)


@command("explain [S]", "ask about the last error, with its cell and traceback")
def _explain(scope: Scope, session: str = "default") -> None:
    scope.explain(session_name(session))


@command("save S FILE", "write a session to a file")
def _save(scope: Scope, session: str, file: str) -> Result:
    history = find_history(session)
    conversation = scope.place.shown(history).settled()
    gaps = scope.place.gaps(history)
    if has_content(file) and (refusal := marks.refusal_to_save(gaps, file)):
        raise refusal
    before = session_file.save(conversation, scope.runtime.defaults, file)
    left_out = f" {marks.describe_gaps(gaps)}".rstrip()
    shrank = f", which had {before:,}" if before > conversation.turn_count else ""
    return _remark(f"Saved {plural(conversation.turn_count, 'turn')} of {session} to {file}{shrank}.{left_out}")


@command("load S FILE", "replace a session with a saved one, or with a list of messages")
def _load(scope: Scope, session: str, file: str) -> Result:
    notes: list[str] = []
    name, conversation = session_name(session), session_file.load(file, notes.append)
    with uninterrupted():
        if name not in sessions:
            sessions[name] = Session()
            scope.place.will_make(history_of(sessions[name]))
        scope.place.apply(find_history(name), Load(conversation))
    notes += [unloaded_tools_note(conversation.tool_names)] if conversation.tool_names else []
    text = "\n".join([f"Loaded {plural(conversation.turn_count, 'turn')} from {file} into {name}.", *notes])
    if "system" not in conversation.settings({}) and (default := scope.runtime.defaults.get("system")):
        text += (
            f"\nThe file has no system message, so the model will see the default one: {clip(default, 80)!r}. "
            'For none, give the next cell --system "".'
        )
    return _remark(text)


@command("record FILE [--mode MODE]", "keep replies in a file; `record off` stops")
def _record(scope: Scope, file: str, *, mode: str | None = None) -> Result:
    if file.lower() in NOT_FILE_NAMES:
        raise ChatError(
            f"`record` takes a file's name, and {file!r} does not look like one. Write `%chat record replies.jsonl`, "
            f"with --mode if you need it, or `%chat record off`. For a file that is called {file}, write ./{file}."
        )
    scope.runtime.record(None if file == "off" else file, mode)
    return _remark(f"The recording is {_recording(scope)}.")


@command("unload [MODEL]", "wait for the replies above, then free a model, or every model")
def _unload(scope: Scope, model: str | None = None) -> Result:
    runtime = scope.runtime
    _wait_for_work_above(scope)
    before = [each.name for each in runtime.router.status().models]
    runtime.unload(model)
    left = [each.name for each in runtime.router.status().models]
    freed = [wording.model_label(name) for name in before if name not in left]
    return _remark(f"Unloaded {', '.join(freed)}." if freed else "No model was loaded.")


@command("runs", "this folder's kept runs of sweeps, newest first")
def _runs(scope: Scope) -> Result:
    lines = []
    for run in (runs := kept.list_runs(kept.folder_here()))[:LISTED_RUNS]:
        rows = plural(run["rows"], "row") if run["ended"] else f"unfinished, {run['ran']:,} of {run['rows']:,} rows"
        rate = "" if run["pass_rate"] is None else f", {figures.percent(run['pass_rate'])} passed"
        about = f"{wording.model_label(run['model'])} · {rows}{rate} · {run['prompt']}"
        lines.append(f"{run['number']:>4}  {run['when']:%Y-%m-%d %H:%M} · {about}")
    more = [f"mn.runs() has the {len(runs) - LISTED_RUNS:,} earlier ones too."] * (len(runs) > LISTED_RUNS)
    ending = "mn.Sweep.load(NUMBER) opens one." if runs else "This folder has no kept runs. A sweep makes one."
    return _remark("\n".join([*lines, *more, ending]))


@command("forget", "wait for the replies above, then delete the cached prompts and this folder's kept runs")
def _forget(scope: Scope) -> Result:
    _wait_for_work_above(scope)
    runs, prompts = kept.forget(kept.folder_here()), scope.runtime.router.engine().forget()
    return _remark(f"Deleted {size(prompts)} of cached prompts from the disk, and {size(runs)} of kept runs.")


def _wait_for_work_above(scope: Scope) -> None:
    for work in scope.place.work_above(scope.runtime.pending):
        work.wait()


@command("serve [PORT]", "answer OpenAI's clients from this kernel, and return the server")
def _serve(scope: Scope, port: Any = 0) -> Result:
    from mlx_notebook.server.server import start_once

    server = start_once(scope.runtime, port)
    key = f"import mlx_notebook as mn; mn.serve({urlsplit(server.base_url).port}).api_key"
    return Returning(server, _remark(f"Listening at {server.base_url}. For its key, run `{key}`."))


def overview() -> str:
    """The text of `%chat help` and `%chat?`."""
    commands = "\n".join(f"  {each.usage:<28} {each.help}" for each in COMMANDS.values())
    return f"""Manage sessions and models: %chat COMMAND

{commands}

S is a session's name, `default` if omitted.

To chat, start a cell with %%chat and write your message below it. `%%chat?` lists its options.

To set the model and the system prompt for every session:
  %config ChatMagics.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
  %config ChatMagics.system = "Be brief."
For one session, from that cell on:
  %%chat SESSION --model NAME --system "Be brief."
"""


def run(runtime: Runtime, execution: Execution, line: str, variables: Variables, explain: Callable[[str], None]) -> Any:
    """Run one line of %chat, show what it gives, and return the magic's value."""
    name, _, rest = line.strip().partition(" ")
    name = "help" if name in ("", "-h", "--help") else name
    if name not in COMMANDS:
        advice = did_you_mean(name, COMMANDS) or f" The commands are {', '.join(COMMANDS)}. To chat, use %%chat."
        raise ChatError(f"%chat has no command {name!r}.{advice}")
    chosen, scope = COMMANDS[name], Scope(runtime, execution.place, explain)
    parsed = line_grammar.parse(rest, RECORD_FLAGS if name == "record" else {}, "%chat")
    words = [render(word, variables) for word in parsed.words]
    named = {key: render(values[0], variables) for key, values in parsed.values.items()}
    try:
        inspect.signature(chosen.run).bind(scope, *words, **named)
    except TypeError:
        raise ChatError(f"Write it as `%chat {chosen.usage}`.") from None
    # Only a wait that the user asked for ends without stopping the replies.
    with contextlib.nullcontext() if name == "wait" else stopping_on_interrupt():
        result = chosen.run(scope, *words, **named)
    value, result = (result.value, result.shown) if isinstance(result, Returning) else (None, result)
    if isinstance(result, str):
        print(inert(result))
    elif result:
        execution.shell.display_pub.publish(result.data, result.metadata)
    return value
