"""One step of a turn: a request to a back end, and the message that it gives."""

from collections.abc import Callable
from dataclasses import replace

from mlx_notebook.chat.feed import Feed
from mlx_notebook.protocol.backend import Backend
from mlx_notebook.protocol.events import Event, Finished, Notice
from mlx_notebook.protocol.messages import Message, Reasoning
from mlx_notebook.protocol.request import Request


class Step:
    """Writes a back end's events to its turn's feed."""

    def __init__(self, request: Request, feed: Feed) -> None:
        self.request = request
        self._feed = feed

    @property
    def message(self) -> Message:
        """What the model said. It is whole only when the step has finished."""
        feed = self._feed
        thinking, spacing = "".join(feed.thinking), feed.ending.spacing if isinstance(feed.ending, Finished) else ()
        reasoning = Reasoning(thinking, spacing) if thinking or spacing else None
        return Message.of("assistant", "".join(feed.text), reasoning)

    def send(self, backend: Backend, draft: tuple[int, ...], notify: Callable[[str], None]) -> None:
        """Submit the request. `draft` is a guess at the reply's tokens, and `notify` hears the back end's notices."""

        def receive(event: Event) -> None:
            self._feed.push(event)
            if isinstance(event, Notice):
                notify(event.text)

        self._feed.on_cancel(backend.submit(replace(self.request, draft=draft), receive))
