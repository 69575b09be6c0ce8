"""The routes, which run on the server's event loop."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from tornado.iostream import StreamClosedError

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.formatting import encodable
from mlx_notebook.protocol.events import Cancelled
from mlx_notebook.server.errors import HttpError
from mlx_notebook.server.gateway import Gateway
from mlx_notebook.server.guard import Guarded
from mlx_notebook.server.models import find_model, model_names
from mlx_notebook.server.responses import Response


class Completions(Guarded):
    def initialize(self, gateway: Gateway, is_chat: bool) -> None:
        self._gateway, self._is_chat = gateway, is_chat
        self._feeds: list[Feed] = []
        self._has_hung_up = False
        self._news = asyncio.Event()

    async def post(self) -> None:
        asked = await asyncio.to_thread(lambda: self._gateway.read(_parsed(self.body), self._is_chat))
        self.body.clear()
        if self._has_hung_up:
            return
        self._feeds = [Feed() for _ in range(asked.choices)]
        response, loop = Response(asked, self._feeds), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The server may have closed by now.
                loop.call_soon_threadsafe(self._news.set)

        for feed in self._feeds:
            (feed.watch if asked.streams else feed.when_done)(wake)
        try:
            await asyncio.to_thread(self._gateway.send, asked, self._feeds)
            await (self._stream(response) if asked.streams else self._answer(response))
        finally:
            self._cancel()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._has_hung_up = True
        self._cancel()

    async def _answer(self, response: Response) -> None:
        while not all(feed.finished for feed in self._feeds):
            await self._next_event()
        self.write_json(response.whole())

    async def _stream(self, response: Response) -> None:
        # The status goes out with the first chunk, so a request that fails before that still gets its own.
        chunks = response.new_chunks()
        while not chunks:
            await self._next_event()
            chunks = response.new_chunks()
        self.set_header("Content-Type", "text/event-stream")
        self.set_header("Cache-Control", "no-cache")
        with suppress(StreamClosedError):
            try:
                await self._send_events(chunks)
                while not response.is_all_sent:
                    await self._next_event()
                    await self._send_events(response.new_chunks())
                self.write("data: [DONE]\n\n")
            except HttpError as error:
                await self._send_events([error.to_json()])

    async def _send_events(self, events: list[dict[str, Any]]) -> None:
        self.write("".join(f"data: {json.dumps(encodable(event))}\n\n" for event in events))
        await self.flush()

    async def _next_event(self) -> None:
        """Wait for news of any choice. Raises HttpError if one has failed or was stopped."""
        await self._news.wait()
        self._news.clear()
        for feed in self._feeds:
            if error := feed.error:
                # What fails before its prompt is read was refused, and would be again.
                raise HttpError(500 if feed.prompt_ids else 400, str(error))
            if isinstance(feed.ending, Cancelled):
                # A client would retry a 503, and so load again the model that the user has just unloaded.
                raise HttpError(410, f"The reply was stopped: {feed.ending.note or 'it was cancelled'}.")

    def _cancel(self) -> None:
        for feed in self._feeds:
            feed.cancel()


class Models(Guarded):
    def initialize(self, gateway: Gateway) -> None:
        self._runtime = gateway.runtime

    async def get(self, name: str | None) -> None:
        if name:
            self.write_json(_described((await asyncio.to_thread(find_model, self._runtime, name)).name))
        else:
            names = await asyncio.to_thread(model_names, self._runtime)
            self.write_json({"object": "list", "data": list(map(_described, names))})


class Unknown(Guarded):
    def prepare(self) -> None:
        super().prepare()
        raise HttpError(404, "There is no such route. There are /v1/chat/completions, /v1/completions and /v1/models.")


def routes(gateway: Gateway) -> list[Any]:
    return [
        ("/v1/chat/completions", Completions, {"gateway": gateway, "is_chat": True}),
        ("/v1/completions", Completions, {"gateway": gateway, "is_chat": False}),
        ("/v1/models(?:/(.+))?", Models, {"gateway": gateway}),
        (".*", Unknown),
    ]


def _parsed(body: bytearray) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(body), dict):
            return parsed
    raise HttpError(400, "The body must be a JSON object.")


def _described(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "mlx_notebook"}
