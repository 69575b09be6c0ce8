"""A turn with tools: a step, its calls, and the next step, until the model answers."""

import contextvars
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mlx_notebook.chat.replies.feed import Feed, awaiting_this_tool
from mlx_notebook.chat.replies.tool_use import ToolUse
from mlx_notebook.chat.step import Step
from mlx_notebook.chat.tools.running import run_call
from mlx_notebook.interrupts import uninterrupted
from mlx_notebook.protocol.errors import as_chat_error
from mlx_notebook.protocol.events import Called, Delta, Ending, Event, Failed, Finished, Progress
from mlx_notebook.protocol.messages import Message, Text, ToolCall, ToolResult
from mlx_notebook.worker import Worker

if TYPE_CHECKING:
    from mlx_notebook.chat.schemas.functions import Tool

DEFAULT_MAX_STEPS = 8


class StepFeed(Feed):
    """One step's own feed, which passes what the model says on to the feed of the whole turn."""

    def __init__(self, whole: Feed) -> None:
        super().__init__(whole.is_remote)
        self._whole = whole

    def push(self, event: Event | ToolUse) -> None:
        if not (self.ending or isinstance(event, Ending | Called)):
            self._whole.push(self._as_new_paragraph(event) if isinstance(event, Delta) else event)
        super().push(event)

    def _as_new_paragraph(self, delta: Delta) -> Delta:
        if delta.text and self._whole.text and not self.text:
            delta = replace(delta, text=f"\n\n{delta.text}")
        if delta.thinking and self._whole.thinking and not self.thinking:
            delta = replace(delta, thinking=f"\n\n{delta.thinking}")
        return delta


class Rounds:
    """Follows each step of one turn, and ends the turn's feed when there is no further step."""

    def __init__(
        self, tools: Sequence["Tool"], limit: int, thread: Worker, feed: Feed, send_next_step: Callable[[], None]
    ) -> None:
        self._tools = {tool.spec.name: tool for tool in tools}
        self._rounds_left, self._runs_calls = limit, limit > 0
        self._thread, self._feed, self._send_next_step = thread, feed, send_next_step
        # ipykernel finds the cell that a tool's prints belong to in a context variable.
        self._context = contextvars.copy_context()
        self._context.run(awaiting_this_tool.set, (*awaiting_this_tool.get(), feed))

    def follow(self, step: Step) -> None:
        """Call it before the step is sent."""
        self._feed.when_done(step.feed.cancel)
        step.feed.when_done(lambda: self._step_ended(step))

    def _step_ended(self, step: Step) -> None:
        ending = step.feed.wait()
        if not (isinstance(ending, Finished) and step.feed.calls):
            self._feed.push(ending)
        elif not self._runs_calls or any(map(self._is_only_a_schema, step.feed.calls)):
            for call in step.feed.calls:
                self._feed.push(ToolUse(call.name, json.loads(call.arguments)))
            self._feed.push(replace(ending, cause="calls"))
        elif not self._rounds_left:
            self._feed.push(replace(ending, cause="max_steps"))
        else:
            self._rounds_left -= 1
            self._thread.post(lambda: self._context.copy().run(self._run_round, step))
            # This also wakes a terminal, which waits on the feed and has to run the job.
            self._feed.push(Progress("tool", step.feed.calls[0].name))

    def _is_only_a_schema(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].function is None

    def _run_round(self, step: Step) -> None:
        try:
            for call in step.feed.calls:
                if self._feed.ending:
                    return
                use = ToolUse(call.name, json.loads(call.arguments))
                self._report(Progress("tool", call.name), use)
                use = run_call(use, call.arguments, self._tools, self._feed)
                step.results.append(Message("tool", (ToolResult(call.id, call.name), Text(use.result or ""))))
                self._report(use)
            with uninterrupted():
                if not self._feed.ending:
                    self._send_next_step()
        except KeyboardInterrupt:
            self._feed.cancel()
            if threading.current_thread() is threading.main_thread():
                raise
        except Exception as error:
            self._report(Failed(as_chat_error(error, "Sending the tools' results")))

    @uninterrupted()
    def _report(self, *events: Event | ToolUse) -> None:
        for event in events:
            self._feed.push(event)
