"""A question and its answer. It takes its settings when made, and is sent once the previous turn has finished."""

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlx_notebook.chat.options.declarations import LASTING
from mlx_notebook.chat.options.resolution import (
    Resolved,
    defaults_overridden,
    for_turn,
    is_remote,
    resolve,
    server_of,
    with_key_tied,
)
from mlx_notebook.chat.replies.calibrated import hold_back, release
from mlx_notebook.chat.replies.check_log import current_check
from mlx_notebook.chat.replies.feed import WAITS_FOR_ITSELF, Feed, awaiting_this_tool
from mlx_notebook.chat.replies.reply import Reply
from mlx_notebook.chat.runtime import Runtime
from mlx_notebook.chat.step import Step
from mlx_notebook.chat.tools.rounds import DEFAULT_MAX_STEPS, Rounds, StepFeed
from mlx_notebook.filesystem.model_folders import is_named
from mlx_notebook.interrupts import uninterrupted
from mlx_notebook.protocol.backend import Backend, Feature
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.events import Failed, Notice, Progress
from mlx_notebook.protocol.messages import Message, check_prompt_size
from mlx_notebook.protocol.request import ModelSpec, Request
from mlx_notebook.store.store import Store
from mlx_notebook.worker import Worker

EARLIER_REPLIES = 10
SAVED_FROM_A_SERVER = (
    "This conversation's model was on a server, and a file never chooses where prompts go. "
    "Give --base-url with the server's address, or --base-url local to run that model here."
)


def unloaded_tools_note(names: Sequence[str]) -> str:
    return (
        f"The conversation was saved with the tools {', '.join(names)}, and a file holds no code, so the model cannot "
        "call them now. Give them again with --tool or tools=, or give [] for none."
    )


def _needs(model: ModelSpec, resolved: Resolved) -> list[Feature]:
    uses = {
        Feature.RANDOM_SEED: resolved.random_seed,
        Feature.SCORES: resolved.options.among,
        Feature.REVISION: model.revision,
        Feature.ADAPTER: model.adapter_path,
        Feature.DROP_OLDEST: resolved.options.overflow == "drop-oldest",
    }
    return [feature for feature, is_used in uses.items() if is_used]


@dataclass(frozen=True)
class Past:
    """What a turn needs to know of the conversation that it continues."""

    session: str | None
    settings: Mapping[str, Any]
    answer_count: int
    own_settings: Collection[str]  # the names of those that are not defaults
    pending: "Turn | None"  # its last turn, if that has yet to finish
    messages: Callable[[str | None], list[Message]]  # given the system prompt; whole once `pending` has finished


class Turn:
    """A turn is checked when it is made, and changes nothing until `start` sends its first step.

    Beside the user's options, `given` may have the request's `task`, the `tool_thread` that runs its tools,
    the `example_messages` that go before its question but never join the history, and a calibration's `offsets`.
    The settings of a conversation that was loaded may have `unloaded_tools`, the names of the tools that it had,
    and `was_remote`.
    """

    def __init__(
        self,
        runtime: Runtime,
        past: Past,
        messages: tuple[Message, ...],
        given: Mapping[str, Any],
        session: str | None = None,
        memory: Store | None = None,
        background: bool = False,
    ) -> None:
        given = with_key_tied(given, past.settings)
        settings = for_turn(past.settings, given)
        self.resolved = resolved = resolve(settings)
        if resolved.options.schema == "{}":
            runtime.notify("The schema is {}, which constrains nothing: the reply can be any JSON. Give it a type.")
        if not (server := server_of(settings)) and is_remote(settings):
            raise ChatError(SAVED_FROM_A_SERVER)
        name = settings.get("model") or runtime.router.default_model(server)
        revision, adapter_path, key = (settings.get(each) for each in ("revision", "adapter_path", "api_key_env"))
        self.model = ModelSpec(name, revision, adapter_path, server, key)
        self._backend: Backend | None = runtime.router.route(_needs(self.model, resolved), server, memory)
        self.options, self.random_seed = resolved.options, resolved.random_seed
        self.messages = messages
        self.examples: tuple[Message, ...] = given.get("example_messages", ())
        self.overrides = defaults_overridden({*past.own_settings, *given})
        self.sticky = {key: given[key] for key in LASTING if key in given}
        self.tools = tuple(tool.spec for tool in settings.get("tools", ()))
        self.functions = {tool.spec.name: tool.function for tool in settings.get("tools", ())}
        self.requires_call = bool(settings.get("require_tool"))
        self.system: str | None = settings.get("system")
        self.past = past
        self.steps: list[Step] = []
        self._whole_messages: tuple[Message, ...] = ()
        # If it fails, this is called before a turn that was waiting for it is cancelled, and may end that turn first.
        self.on_failure: Callable[[], object] = lambda: None
        self.feed = Feed(is_remote=bool(server))
        # The back end writes to this one. It differs only for a calibrated reply, which is derived from it.
        self.raw_feed = self.feed
        if offsets := given.get("offsets"):
            self.raw_feed = raw = hold_back(self.feed)
            raw.when_done(functools.partial(release, raw, self.feed, self.options.among, offsets))
        self.reply = Reply(self.feed, session, past.answer_count + 1, name, resolved)
        self._runtime = runtime
        # The back end may hold the results of earlier runs, which a turn that has ended must not keep alive.
        self.feed.when_done(lambda: setattr(self, "_backend", None))
        self._today, self._planned_at = runtime.router.today, time.monotonic()
        self.is_background = background
        self._drafts: list[tuple[int, ...]] = []  # for each step, a guess at its tokens
        self._unloaded_tools = () if "tools" in settings else settings.get("unloaded_tools", ())
        self._rounds: Rounds | None = None
        # A reply that is scored or only counted is shown the tools, but cannot call them.
        if self.tools and self.options.task == "chat" and not self.options.among:
            limit = settings.get("max_steps", DEFAULT_MAX_STEPS)
            thread = given.get("tool_thread") or Worker("tools", idle_seconds=0)
            self._rounds = Rounds(settings["tools"], limit, thread, self.feed, self._send_next_step)
        self._refuse_if_it_waits_for_this_tool()
        if not past.pending:
            self._plan_step()

    @property
    def runs_tools(self) -> bool:
        return self._rounds is not None

    @property
    def all_messages(self) -> tuple[Message, ...]:
        """Its question, and the messages that its steps add. Every later turn reads these, so they are joined once."""
        if self._whole_messages:
            return self._whole_messages
        is_whole = self.feed.finished
        messages = sum((step.messages for step in self.steps), self.messages)
        self._whole_messages = messages if is_whole else ()
        return messages

    @property
    def done(self) -> bool:
        return self.feed.ending is not None

    @property
    def lost(self) -> bool:
        """Whether it was stopped or failed, or is about to go with the turn before it, which was."""
        if self.feed.ending:
            return self.feed.lost
        return self.past.pending is not None and self.past.pending.feed.lost

    def same_as(self, other: "Turn") -> bool:
        """Whether both have finished, on the same request and with the same answer."""
        if not (self.feed.finished and other.feed.finished):
            return False
        return self.all_messages == other.all_messages and self.steps[-1].key == other.steps[-1].key

    def replace_previous(self, previous: "Turn") -> None:
        """Take the place of the same cell's last turn, whose reply then serves as a draft."""
        earlier = (previous.reply, *previous.reply.earlier) if previous.feed.text else previous.reply.earlier
        self.reply.earlier, previous.reply.earlier = earlier[:EARLIER_REPLIES], ()
        if previous.model == self.model:
            written = [tuple(token.id for token in step.feed.tokens if token.id is not None) for step in previous.steps]
            self._drafts = written if previous.feed.finished else previous._drafts or written

    @uninterrupted()
    def start(self) -> None:
        """Send it now, or when the turn before it finishes. Raises only if the back end refuses it on the spot."""
        if check := current_check.get():
            check.add_request(self.raw_feed)
        if self.done:
            return
        if self._unloaded_tools:
            self.feed.push(Notice(note := unloaded_tools_note(self._unloaded_tools)))
            self._runtime.notify(note)
        if parent := self.past.pending:
            self.feed.push(Progress("turn", parent.label))
            parent.when_done(lambda: self._follow(parent))
        else:
            self._send()
        self._runtime.pending.add(self)

    def cancel(self, note: str = "") -> None:
        self.raw_feed.cancel(note)

    @uninterrupted()
    def fail(self, error: ChatError) -> None:
        self.raw_feed.push(Failed(error))

    def cancel_unsent(self, model: str | None, note: str) -> None:
        # A turn with tools may have further steps to send.
        if (self.runs_tools or not self.steps) and is_named(self.model, model):
            self.cancel(note)

    def wait(self) -> object:
        return self.feed.wait()

    def when_done(self, callback: Callable[[], None]) -> None:
        self.feed.when_done(callback)

    @property
    def label(self) -> str:
        """Where it is, in words."""
        return f"{self.reply.session or 'the session'} turn {self.reply.turn}"

    def _refuse_if_it_waits_for_this_tool(self) -> None:
        earlier = self.past.pending if awaiting_this_tool.get() else None
        while earlier and not earlier.done:
            if earlier.feed in awaiting_this_tool.get():
                raise ChatError(WAITS_FOR_ITSELF)
            earlier = earlier.past.pending

    def _follow(self, parent: "Turn") -> None:
        if parent.feed.error and not self.done:
            parent.on_failure()
        if parent.feed.lost:
            self.cancel(f"{parent.label}, which it follows, {'failed' if parent.feed.error else 'was cancelled'}")
        elif not self.done:
            try:
                self._plan_step()
                self._send()
            except Exception as error:
                self.feed.push(Failed(as_chat_error(error, "Sending the request")))

    def _plan_step(self) -> None:
        past, system, is_first = self.past, self.system, not self.steps
        own = Request(
            self.model,
            self.examples + self.all_messages,
            self.options if is_first else replace(self.options, prefill=""),
            self._today,
            tools=self.tools,
            requires_call=self.requires_call and is_first,
            background=self.is_background,
            planned_at=self._planned_at,
        )
        feed = StepFeed(self.feed) if self._rounds else self.feed
        step = Step(lambda: replace(own, messages=(*past.messages(system), *own.messages)), feed)
        check_prompt_size(sum([len(message.text) for message in step.request.messages]))
        self.steps.append(step)

    def _send_next_step(self) -> None:
        self._plan_step()
        self._send()

    def _send(self) -> None:
        index, step = len(self.steps) - 1, self.steps[-1]
        if not index:
            self.raw_feed.restart_clock()
        if self._rounds:
            self._rounds.follow(step)
        draft = self._drafts[index] if index < len(self._drafts) else ()
        if backend := self._backend:
            step.send(backend, step.feed if self._rounds else self.raw_feed, draft, self._runtime.notify)
