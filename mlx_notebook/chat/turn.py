"""One reply's life: planned with the settings of the moment, started when its parent commits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlx_notebook.chat.context import Context, with_settings
from mlx_notebook.chat.feed import Feed
from mlx_notebook.chat.options import STICKY, resolve
from mlx_notebook.chat.reply import Reply
from mlx_notebook.chat.runtime import runtime
from mlx_notebook.protocol.errors import ChatError, as_chat_error
from mlx_notebook.protocol.events import Event, Failed, Finished, Notice, Progress
from mlx_notebook.protocol.request import MAX_PROMPT_CHARACTERS, Message, ModelSpec, Request
from mlx_notebook.storage.model_folders import signature

EARLIER_REPLIES = 10


class Turn:
    """Making one checks it and changes nothing. `start` sends it."""

    def __init__(
        self,
        context: Context,
        messages: tuple[Message, ...],
        given: Mapping[str, Any],
        session: str | None = None,
        background: bool = False,
    ) -> None:
        settings = with_settings(context.settings(runtime.defaults), given)
        resolved = resolve(settings)
        self._recorder = runtime.recorder
        if self._recorder:
            self._recorder.check(settings.get("model"), resolved.random_seed)
        name = settings.get("model") or runtime.engine().default_model
        self.model = ModelSpec(name, settings.get("revision"), settings.get("adapter_path"))
        self.options, self.random_seed = resolved.options, resolved.random_seed
        self.messages = messages
        self.sticky = {key: given[key] for key in STICKY if key in given}
        self.system: str | None = settings.get("system")
        self.context = context
        self.feed = Feed()
        self.reply = Reply(self.feed, session, context.answer_count + 1, name, resolved)
        self.request: Request | None = None
        self._today = runtime.today
        self._background = background
        self._previous: Turn | None = None
        # What else decides whether an earlier reply still stands. A sweep's rows are never reused.
        self._circumstances = None if background else (self._recorder, signature(self.model))
        if not context.pending:
            self._build_request()

    @property
    def answer(self) -> Message:
        message: Message = {"role": "assistant", "content": "".join(self.feed.text)}
        if self.feed.thinking:
            message["thinking"] = "".join(self.feed.thinking)
        if isinstance(self.feed.ending, Finished) and self.feed.ending.spacing:
            message["spacing"] = list(self.feed.ending.spacing)
        return message

    def repeats(self, other: "Turn") -> bool:
        """Whether `other` finished, on the very request that this one makes."""
        mine = (self.request, self._circumstances, self.reply._resolved.schema_class)
        theirs = (other.request, other._circumstances, other.reply._resolved.schema_class)
        return other.feed.finished and self.request is not None and mine == theirs

    def succeed(self, previous: "Turn", last_finished: "Turn | None") -> None:
        """Take over from the last run of the same cell, whose reply is reused or serves as a draft."""
        self._previous = last_finished or previous
        earlier = (previous.reply, *previous.reply.earlier) if previous.feed.text else previous.reply.earlier
        self.reply.earlier, previous.reply.earlier = earlier[:EARLIER_REPLIES], ()

    def start(self) -> None:
        """Raises only if the engine refuses the request here and now."""
        if parent := self.context.pending:
            place = f"{parent.reply.session or 'the session'} turn {parent.reply.turn}"
            self.feed.push(Progress("turn", place))
            parent.feed.when_done(lambda: self._follow(parent, place))
        else:
            self._submit()
        runtime.unfinished.add(self.feed)

    def _follow(self, parent: "Turn", place: str) -> None:
        if parent.feed.lost:
            self._previous = None
            self.feed.cancel(f"{place}, which it follows, {'failed' if parent.feed.error else 'was cancelled'}")
        elif not self.feed.ending:
            try:
                self._submit()
            except Exception as error:
                self.feed.push(Failed(as_chat_error(error, "Sending the request")))

    def _build_request(self) -> Request:
        messages = (*self.context.messages(self.system), *self.messages)
        check_size(sum(len(message["content"]) for message in messages))
        self.request = Request(self.model, messages, self.options, self._today, background=self._background)
        return self.request

    def _submit(self) -> None:
        request = self.request or self._build_request()
        previous, self._previous = self._previous, None
        self.feed.restart_clock()
        if previous and self.repeats(previous):
            self.reply.earlier = tuple(reply for reply in self.reply.earlier if reply is not previous.reply)
            self.feed.repeat(previous.feed)
            return
        if previous and previous.model == self.model:
            request = replace(request, draft=tuple(token.id for token in previous.feed.tokens))
        self.feed.on_cancel((self._recorder or runtime.engine()).submit(request, self._receive))

    def _receive(self, event: Event) -> None:
        self.feed.push(event)
        if isinstance(event, Notice):
            runtime.notify(event.text)


def check_size(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise ChatError(
            f"The prompt has {characters:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. Shorten it."
        )
