"""Running one %%chat cell."""

import re
from collections.abc import Callable
from typing import Any, cast

from mlx_notebook.api.session import Session, find_history, find_session, history_of, sessions
from mlx_notebook.api.sweep import Sweep
from mlx_notebook.chat.log.log import History
from mlx_notebook.chat.log.operations import Branch
from mlx_notebook.chat.messages import make_message
from mlx_notebook.chat.options.checks import check_value, number
from mlx_notebook.chat.options.resolution import with_key_tied
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.templating.render import is_template, single_brace_hint
from mlx_notebook.chat.turn import Turn
from mlx_notebook.chat.values.lookups import note_names
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.interrupts import uninterrupted
from mlx_notebook.notebook import line_grammar as grammar
from mlx_notebook.notebook.cells.executions import Execution
from mlx_notebook.notebook.magics.arguments import Arguments, Variables
from mlx_notebook.notebook.magics.showing import Showing, raise_failure
from mlx_notebook.notebook.magics.sweep_cell import grader_of, spec_of
from mlx_notebook.notebook.views.as_sent import AsSent, examples_text
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message
from mlx_notebook.store.memory import Memory
from mlx_notebook.sweeps.prompts.composer import Composed, Composer
from mlx_notebook.sweeps.prompts.examples import Examples
from mlx_notebook.sweeps.prompts.frozen import FrozenPrompt
from mlx_notebook.sweeps.running.planning import plan_sweep
from mlx_notebook.sweeps.running.run import SweepRun
from mlx_notebook.worker import Worker


class ChatCell:
    """Everything is parsed, rendered and checked before any session changes."""

    def __init__(self, line: str, body: str, local_ns: Variables | None, execution: Execution, defaults: Any) -> None:
        line, body = grammar.continue_line(line, body.replace("\r\n", "\n"))
        self._arguments = arguments = Arguments(grammar.parse(line, BY_FLAG, "%%chat"))
        self._body = re.sub(r"\A(?:[ \t]*\n)+", "", body[: _end_of_last_line(body)])
        self._variables = variables = {**defaults.shell.user_ns, **(local_ns or {})}
        self._place, self._wrapping = execution.place, execution.wrapping
        self._branches: dict[tuple[History, int | None], Branch] = {}
        self._namespace = defaults.shell.user_ns
        self._reads = self._place.reading()
        # A function's own variables are not the notebook's.
        self._reads.hidden |= set(local_ns or ()) if local_ns is not self._namespace else set()
        with self._reads.listening():
            self._name = arguments.session(variables)
        self._session = find_session(self._name) if self._name in sessions else Session()
        self._history = history_of(self._session)
        if self._name not in sessions:
            self._history.rename(self._name)
            self._place.will_make(self._history)
        self._out = arguments.value("out", variables)
        self._tool_thread = Worker("tools", idle_seconds=0, paused=True)
        self._showing = Showing(
            execution,
            self._tool_thread,
            format=arguments.value("format", variables) or defaults.format,
            # An outer magic, such as %%time, is meant for the whole reply.
            wait="wait" in arguments or "min_pass" in arguments or defaults.wait or bool(self._wrapping.names),
            hint="" if "raw" in arguments else single_brace_hint(self._body, variables),
        )

    def run(self) -> None:
        try:
            with self._reads.listening():
                if self._arguments.is_sweep:
                    self._sweep()
                elif role := self._arguments.value("role", self._variables):
                    self._add(role)
                else:
                    self._ask()
        except BaseException:
            # A turn that was sent all the same must not wait for this cell for ever.
            self._tool_thread.resume()
            raise

    def _add(self, role: str) -> None:
        text, settings = self._text(self._variables), self._arguments.options.render(self._variables)
        message = make_message(role, text, settings.pop("images", ()))
        if role != "system" and not message.shown.strip():
            raise ChatError("The message is empty. Write it below the %%chat line.")
        fork = self._fork_point()
        if "api_key_env" in settings:
            above = fork.conversation if fork else self._place.conversation(self._history)
            settings = with_key_tied(settings, above.settings(self._history.runtime.defaults))
        with uninterrupted():
            call = self._place.add(self._history, message, settings, fork)
            self._keep(None)
            self._showing.added(call, self._name, message, self._as_sent(message, settings.get("system")))
        self._in_later_loops(lambda: None, was_reused=False)

    def _ask(self) -> None:
        variables, prompt = self._variables, self._arguments.prompt(self._body, self._variables)
        composed, once = self._compose(prompt), "once" in self._arguments or prompt is not None
        messages, given = composed.messages, composed.given | {"tool_thread": self._tool_thread}

        def start() -> Branch:
            return Branch(prompt.conversation) if prompt else self._branch(variables)

        if "timeit" in self._wrapping.names:
            start()  # Later loops need the conversation as it is before this turn joins it.
        if "fresh" in self._arguments:
            self._place.forget_replies()
        branch = start() if once else self._fork_point()
        # The model must not get a turn that has no output, so an interrupt is held until the cell waits or ends.
        with uninterrupted():
            if once and branch:
                call, turn = self._place.ask_once(self._history, messages, given, branch)
            else:
                call, turn = self._place.ask(self._history, messages, given, branch)
            self._keep(turn.reply)
            self._showing.reply(call, turn, once, self._as_sent(turn.messages[0], turn.system, turn.examples))

        def ask_again() -> None:
            again = start().conversation.plan_turn(self._history.runtime, messages, given, self._name)
            again.start()
            self._showing.block(again)
            if again.feed.error:
                raise again.feed.error

        self._in_later_loops(ask_again, was_reused=turn.feed.is_reused)

    def _compose(self, prompt: FrozenPrompt | None) -> Composed:
        arguments, variables = self._arguments, self._variables
        if prompt:  # Its fields are the notebook's variables.
            note_names(" ".join(map(str, prompt.fields)), map(str, prompt.fields))
            prompt.check_fields(variables, allows_others=True)
            return prompt.compose(variables, arguments.options.render(variables))
        examples = Examples(arguments.examples, variables, ()) if arguments.examples else None
        seed = self._history.runtime.defaults.get("seed", 0)
        return Composer(self._body, arguments.options, {}, variables, examples, seed).compose({})

    def _sweep(self) -> None:
        history = self._history
        run = self._plan_sweep(self._place.cell_memory())
        self._reads.swept_columns = run.table_columns_used
        for turn in filter(None, (row.turn for row in run.first_rows)):
            self._reads.turn(turn)
        with uninterrupted():
            call = self._place.sweep(history, tuple(self._branches.values()), run)
            self._keep(Sweep(run, history, has_view=True))
            first = cast(Turn, run.first.turn)
            self._showing.sweep(call, self._name, run, self._as_sent(first.messages[0], first.system, first.examples))

        def sweep_again() -> None:
            again = self._plan_sweep(None)
            history.start(again)
            self._showing.block(again)
            raise_failure(again)

        self._in_later_loops(sweep_again, was_reused=run.reused > 0)

    def _plan_sweep(self, memory: Memory | None) -> SweepRun:
        spec = spec_of(self._arguments, self._body, self._variables)
        self._reads.hidden |= {*spec.grid.variables(dict.fromkeys(spec.grid.columns)), *spec.grid.renamed}
        grader = grader_of(self._arguments, spec.grid, self._variables)
        parent = None if "then" in self._arguments else lambda row: self._branch(row).conversation
        return plan_sweep(spec, grader, self._history, parent, memory, self._tool_thread)

    def _in_later_loops(self, repeat: Callable[[], None], was_reused: bool) -> None:
        """Under %%timeit, have every loop generate what the first asked for, while only the first is kept and shown."""
        if "timeit" in self._wrapping.names:
            self._wrapping.repeat = repeat
            if was_reused:
                repeat()

    def _as_sent(self, message: Message, system: str | None, examples: tuple[Message, ...] = ()) -> AsSent:
        """The texts that the cell does not show, because they were rendered from templates."""
        is_frozen = "using" in self._arguments
        is_rendered = is_frozen or (is_template(self._body) and "raw" not in self._arguments)
        has_rendered_system = is_frozen or any(map(is_template, self._arguments.written.get("system", ())))
        shown = examples_text([each.shown for each in examples]) or None
        return AsSent(message.shown if is_rendered else None, (has_rendered_system and system) or None, shown)

    def _text(self, variables: Variables) -> str:
        return self._arguments.options.message(self._body, variables)

    def _fork_point(self) -> Branch | None:
        if "from" not in self._arguments:
            return None
        if self._parent(self._variables) is self._history:
            raise ChatError(f"{self._name} cannot be a fork of itself. Name a new session, or add --once.")
        return self._branch(self._variables)

    def _parent(self, variables: Variables) -> History:
        name = self._arguments.value("from", variables)
        return self._history if name is None else find_history(name)

    def _branch(self, variables: Variables) -> Branch:
        """The conversation that --from and --before choose. A sweep asks for every row, so each is found once."""
        parent, before = key = self._parent(variables), self._arguments.value("before", variables)
        if key not in self._branches:
            if parent is not self._history and not self._place.has(parent):
                raise ChatError(f"{parent.name} begins below this cell, so --from finds nothing. Move the cell down.")
            conversation = self._place.conversation(parent)
            if before is not None:
                conversation = conversation.before(
                    check_value("--before", before, number(1, conversation.answer_count + 1, whole=True))
                )
            self._branches[key] = Branch(conversation, parent, before)
        return self._branches[key]

    def _keep(self, result: Reply | Sweep | None) -> None:
        sessions[self._name] = self._session
        if self._out:
            self._namespace[self._out] = result


def _end_of_last_line(body: str) -> int:
    """Where the last line that is not blank ends, after its own trailing spaces."""
    end = body.find("\n", len(body.rstrip()))
    return len(body) if end < 0 else end
