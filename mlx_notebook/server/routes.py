"""The routes, which run on the server's event loop."""

import asyncio
import json
import math
from contextlib import suppress
from typing import Any

from tornado.iostream import StreamClosedError

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.formatting import encodable
from mlx_notebook.protocol.events import Cancelled
from mlx_notebook.server.completions import Completion
from mlx_notebook.server.errors import HttpError, for_a_client
from mlx_notebook.server.gateway import Gateway
from mlx_notebook.server.guard import Guarded
from mlx_notebook.server.models import find_model, model_names
from mlx_notebook.server.parameters import Asked
from mlx_notebook.server.responses_answer import ResponsesAnswer
from mlx_notebook.server.responses_request import as_chat_completion, with_own_names

Answer = Completion | ResponsesAnswer


class Completions(Guarded):
    END_OF_STREAM = "data: [DONE]\n\n"

    def initialize(self, gateway: Gateway, is_chat: bool) -> None:
        self._gateway, self._is_chat = gateway, is_chat
        self._feeds: list[Feed] = []
        self._has_hung_up = False
        self._news = asyncio.Event()

    def read(self, body: dict[str, Any]) -> Asked:
        return self._gateway.read(body, self._is_chat)

    def answer_from(self, completion: Completion) -> Answer:
        return completion

    async def post(self) -> None:
        asked = await asyncio.to_thread(lambda: self.read(_parsed(self.body)))
        self.body.clear()
        if self._has_hung_up:
            return
        self._feeds = [Feed() for _ in range(asked.choices * len(asked.prompts))]
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The server may have closed by now.
                loop.call_soon_threadsafe(self._news.set)

        for feed in self._feeds:
            (feed.watch if asked.streams else feed.when_done)(wake)
        try:
            name = await asyncio.to_thread(self._gateway.send, asked, self._feeds)
            response = self.answer_from(Completion(asked, self._feeds, name))
            await (self._stream(response) if asked.streams else self._answer(response))
        finally:
            self._cancel()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._has_hung_up = True
        self._cancel()

    async def _answer(self, response: Answer) -> None:
        while not all(feed.finished for feed in self._feeds):
            await self._next_event()
        self.write_json(response.whole())

    async def _stream(self, response: Answer) -> None:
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
                self.write(self.END_OF_STREAM)
            except HttpError as error:
                self.log_failure(error)
                await self._send_events([response.failure(error)])

    async def _send_events(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            self.write(f"event: {event['type']}\n" if "type" in event else "")
            self.write(f"data: {json.dumps(encodable(event))}\n\n")
        await self.flush()

    async def _next_event(self) -> None:
        """Wait for news of any choice. Raises HttpError if one has failed or was stopped."""
        await self._news.wait()
        self._news.clear()
        for feed in self._feeds:
            if error := feed.error:
                # What fails before its prompt is read was refused, and would be again.
                raise HttpError(500 if feed.prompt_ids else 400, for_a_client(str(error)))
            if isinstance(feed.ending, Cancelled):
                # A client would retry a 503, and so load again the model that the user has just unloaded.
                raise HttpError(410, f"The reply was stopped: {feed.ending.note or 'it was cancelled'}.")

    def _cancel(self) -> None:
        for feed in self._feeds:
            feed.cancel()


class Responses(Completions):
    """A chat completion, translated on its way in and on its way out."""

    END_OF_STREAM = ""

    def read(self, body: dict[str, Any]) -> Asked:
        self._given = {name: value for name, value in body.items() if name != "input"}
        try:
            return super().read(as_chat_completion(body))
        except HttpError as error:
            raise error if error.param in body else with_own_names(error) from None

    def answer_from(self, completion: Completion) -> Answer:
        return ResponsesAnswer(completion, self._given)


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
        raise HttpError(
            404, "There is no such route. Under /v1 are chat/completions, responses, completions and models."
        )


def routes(gateway: Gateway) -> list[Any]:
    return [
        ("/v1/chat/completions", Completions, {"gateway": gateway, "is_chat": True}),
        ("/v1/responses", Responses, {"gateway": gateway, "is_chat": True}),
        ("/v1/completions", Completions, {"gateway": gateway, "is_chat": False}),
        ("/v1/models(?:/(.+))?", Models, {"gateway": gateway}),
        (".*", Unknown),
    ]


def _parsed(body: bytearray) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(body, parse_constant=_finite, parse_float=_finite), dict):
            return parsed
    raise HttpError(400, "The body must be a JSON object.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise HttpError(400, f"The body has {text:.20}, which is no number in JSON. Give a finite one, or null.")
    return number


def _described(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "mlx_notebook"}
