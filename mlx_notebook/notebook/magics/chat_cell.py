"""Running one %%chat cell."""

import inspect
import re
from collections import ChainMap
from typing import Any

from mlx_notebook.chat.context import Context
from mlx_notebook.chat.history import History
from mlx_notebook.chat.messages import make_message, question
from mlx_notebook.chat.options.checks import check_value, number
from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.session import Session, find_history, find_session, history_of, sessions
from mlx_notebook.chat.sweeps.grid import Grid
from mlx_notebook.chat.sweeps.run import Expect, plan_sweep
from mlx_notebook.chat.sweeps.sweep import Sweep
from mlx_notebook.chat.templating.render import render, single_brace_hint
from mlx_notebook.console.flags import BY_FLAG
from mlx_notebook.notebook import line_grammar as grammar
from mlx_notebook.notebook.cells.executions import Execution
from mlx_notebook.notebook.magics.arguments import Arguments, Variables, check_names, evaluate
from mlx_notebook.notebook.magics.showing import Showing
from mlx_notebook.protocol.errors import ChatError


class ChatCell:
    """Everything is parsed, rendered and checked before any session changes."""

    def __init__(self, line: str, body: str, variables: dict[str, Any], execution: Execution, defaults: Any) -> None:
        line, body = grammar.continue_line(line, body.replace("\r\n", "\n"))
        self._arguments = arguments = Arguments(grammar.parse(line, BY_FLAG, "%%chat"))
        self._body = re.sub(r"\A(?:[ \t]*\n)+", "", body[: _end_of_last_line(body)])
        self._variables = variables
        self._execution = execution
        self._namespace = defaults.shell.user_ns
        self._name = arguments.session(variables)
        self._session = find_session(self._name) if self._name in sessions else Session()
        self._history = history_of(self._session)
        self._history.name = self._name
        self._out = arguments.value("out", variables)
        self._showing = Showing(
            execution,
            format=arguments.value("format", variables) or defaults.format,
            wait="wait" in arguments or "min_pass" in arguments or defaults.wait,
            hint="" if "raw" in arguments else single_brace_hint(self._body, variables),
        )

    def run(self) -> None:
        if self._arguments.is_sweep:
            self._sweep()
        elif role := self._arguments.value("role", self._variables):
            self._add(role)
        else:
            self._ask()

    def _add(self, role: str) -> None:
        message = make_message(role, self._text(self._variables))
        if role != "system" and not message.text.strip():
            raise ChatError("The message is empty. Write it below the %%chat line.")
        settings = self._arguments.options(self._variables)
        entry = self._execution.cell.add(self._history, self._fork_point(), message, settings)
        self._keep(None)
        self._showing.added(self._name, message, entry)

    def _ask(self) -> None:
        cell, variables = self._execution.cell, self._variables
        messages, given = question(self._text(variables)), self._arguments.options(variables)
        entry = None
        if "once" in self._arguments:
            turn = cell.ask_once(self._history, self._branch(variables), messages, given)
        else:
            turn, entry = cell.ask(self._history, self._fork_point(), messages, given)
        self._keep(turn.reply)
        self._showing.reply(turn, entry)

    def _sweep(self) -> None:
        arguments, variables = self._arguments, self._variables

        def plan(row: dict[str, Any]) -> tuple[Context, str, dict[str, Any]]:
            names = ChainMap(row, variables)
            return self._branch(names), self._text(names), arguments.options(names)

        grid = Grid(arguments.axes(variables), arguments.value("samples", variables) or 1)
        run = plan_sweep(
            self._history.runtime,
            grid,
            plan,
            self._name,
            self._expectation(grid),
            arguments.value("min_pass", variables),
        )
        self._execution.cell.start_sweep(self._history, run)
        self._keep(Sweep(run))
        self._showing.sweep(self._name, run)

    def _expectation(self, grid: Grid) -> Expect | None:
        if "expect" not in self._arguments:
            return None
        arguments, variables = self._arguments, dict(self._variables)  # as they are now
        if not arguments.is_templated("expect"):
            known = {**variables, **grid.variables(dict.fromkeys(grid.columns)), "reply": None}
            check_names(arguments.value("expect", variables) or "", known, "--expect")

        def expect(reply: Reply, row: dict[Any, Any]) -> object:
            names = ChainMap({"reply": reply}, grid.variables(row), variables)
            verdict = evaluate(arguments.value("expect", names) or "", names, "--expect")
            return verdict(reply, row) if inspect.isfunction(verdict) else verdict

        return expect

    def _text(self, variables: Variables) -> str:
        if "raw" in self._arguments:
            return self._body
        return render(self._body, variables, "To send {{ or {% as text, add --raw")

    def _fork_point(self) -> Context | None:
        if "from" not in self._arguments:
            return None
        if self._parent(self._variables) is self._history:
            raise ChatError(f"{self._name} cannot be a fork of itself. Name a new session, or add --once.")
        return self._branch(self._variables)

    def _parent(self, variables: Variables) -> History:
        name = self._arguments.value("from", variables)
        return self._history if name is None else find_history(name)

    def _branch(self, variables: Variables) -> Context:
        context = self._execution.cell.branch_from(self._parent(variables))
        if (turn := self._arguments.value("before", variables)) is None:
            return context
        return context.before(check_value("--before", turn, number(1, context.answer_count + 1, whole=True)))

    def _keep(self, result: Reply | Sweep | None) -> None:
        sessions[self._name] = self._session
        if self._out:
            self._namespace[self._out] = result


def _end_of_last_line(body: str) -> int:
    """Where the last line that is not blank ends, after its own trailing spaces."""
    end = body.find("\n", len(body.rstrip()))
    return len(body) if end < 0 else end
