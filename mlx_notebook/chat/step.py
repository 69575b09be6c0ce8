"""One step of a turn: a request to a back end, and the message that it gives."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.chat.replies.loops import LoopWatch
from mlx_notebook.protocol.backend import Backend
from mlx_notebook.protocol.events import Delta, Event, Finished, Notice
from mlx_notebook.protocol.key import request_key
from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.request import Request


def dropped_messages_note(count: int) -> str:
    messages = "the oldest message" if count == 1 else f"the {count:,} oldest messages"
    return f"The model did not see {messages}, which --overflow left out to fit its context."


def other_model_note(name: str) -> str:
    return f"The server has no model of that name, and answered with {PurePath(name).name}. Correct --model."


class Step:
    """Sends its request, and reads what the model said from its feed. With no tools, that is the turn's feed."""

    def __init__(self, make_request: Callable[[], Request], feed: Feed) -> None:
        self._make_request = make_request
        self.feed = feed
        self.results: list[Message] = []  # of its calls, as they come

    @property
    def request(self) -> Request:
        """Made afresh each time, since keeping it would keep a list of the whole history for each turn."""
        return self._make_request()

    @functools.cached_property
    def key(self) -> str:
        return request_key(self.request)

    @property
    def messages(self) -> tuple[Message, ...]:
        """What it adds to the history, once its turn has finished. Calls that were never run are left out."""
        said = self._said
        return (Message(said.role, (*said.parts, *self.feed.calls)), *self.results) if self.results else (said,)

    @property
    def _said(self) -> Message:
        feed = self.feed
        spacing = feed.ending.spacing if isinstance(feed.ending, Finished) else ()
        return Message.answer("".join(feed.text), "".join(feed.thinking), spacing)

    def send(self, backend: Backend, feed: Feed, draft: tuple[int, ...], notify: Callable[[str], None]) -> None:
        """Submit the request, with `draft` as a guess at its reply. `feed` gets the events, and `notify` notices."""
        request = replace(self.request, draft=draft)
        loops = LoopWatch(request, feed.push, notify)

        def receive(event: Event) -> None:
            try:
                # The warning goes first, so that a script that ends with the reply still prints it.
                if isinstance(event, Finished) and event.source != "reused":
                    if event.dropped_messages:
                        notify(dropped_messages_note(event.dropped_messages))
                    if event.other_model and not request.background:
                        notify(other_model_note(event.other_model))
            finally:
                feed.push(event)
            if isinstance(event, Notice):
                notify(event.text)
            elif isinstance(event, Delta):
                loops.read(event)

        feed.on_cancel(backend.submit(request, receive))
