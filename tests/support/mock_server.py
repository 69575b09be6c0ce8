"""An OpenAI-compatible server on loopback that does as a test says. As a program, it answers after 100 ms."""

import asyncio
import json
import threading
import time

from aiohttp import web


def chunk(finish_reason=None, logprobs=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}]}


def usage(prompt=7, completion=2, cached=None):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **details}}


def says(*pieces, finish="stop"):
    return [*(chunk(content=piece) for piece in pieces), chunk(finish), "[DONE]"]


def calls(name, arguments):
    first = {"index": 0, "id": "random", "function": {"name": name, "arguments": arguments[:3]}}
    rest = {"index": 0, "function": {"arguments": arguments[3:]}}
    return [chunk(tool_calls=[first]), chunk(tool_calls=[rest]), chunk("tool_calls"), "[DONE]"]


def error(status, message="no", **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def busy(status=429):
    return error(status, **{"retry-after-ms": "10"})


def echo(body):
    return says(str(body["messages"][-1]["content"]))


CUT, HANG = object(), object()


class MockServer:
    """`answer` takes a request's body, and gives a response or the items of a stream.

    An item is a chunk, raw text, a number of seconds to wait, CUT to drop the connection, or HANG to keep it open.
    """

    def __init__(self, answer=echo, owner="someone", tls=None):
        self.answer, self.owner, self._tls = answer, owner, tls
        self.bodies, self.headers = [], []  # The headers are those of every request, also for the list of models.
        self.open = self.most_open = 0
        self.is_frozen = False
        self.list_models = lambda path: (
            web.json_response({"data": [{"id": "m", "owned_by": self.owner}]}) if self.owner else error(404)
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = 0  # After the first start it stays the same, so a killed server can come back.
        self.start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def kill(self):
        """Stop listening and drop every connection, as a process that dies does. Any thread may call it."""

        def kill():
            self._listener.close()
            for connection in self._server.connections:
                if connection.transport:
                    connection.transport.abort()

        self._loop.call_soon_threadsafe(kill)

    def close(self):
        self.kill()
        asyncio.run_coroutine_threadsafe(self._server.shutdown(1), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        self._server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._listener = await self._loop.create_server(
            self._server, "127.0.0.1", self.port, backlog=1024, ssl=self._tls
        )
        self.port = self._listener.sockets[0].getsockname()[1]

    async def _handle(self, request):
        self.headers.append(request.headers)
        if self.is_frozen:
            await asyncio.Future()
        if request.method == "GET":
            return self.list_models(request.path)
        self.bodies.append(body := json.loads(await request.content.read()))
        if isinstance(items := self.answer(body), web.Response):
            return items
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._stream(request, items)
        finally:
            self.open -= 1

    async def _stream(self, request, items):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for item in items:
            if item is CUT:
                request.transport.close()
            elif item is HANG:
                await asyncio.Future()
            elif isinstance(item, float):
                await asyncio.sleep(item)
            else:
                await response.write(f"data: {item if isinstance(item, str) else json.dumps(item)}\n\n".encode())
        return response


if __name__ == "__main__":
    reply = [0.1, *says("It ", "is ", "fine.")[:-1], usage(completion=4), "[DONE]"]
    seen = {"requests": 0}

    def answer(body):
        server.bodies.clear()
        server.headers.clear()
        seen.setdefault("first_at", time.time())
        seen["requests"] += 1
        return reply

    print((server := MockServer(answer)).url, flush=True)
    input()
    print(json.dumps(seen | {"most_open": server.most_open}), flush=True)
