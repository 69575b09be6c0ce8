"""One request to a server, from its body to its last event."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from mlx_notebook.backends.remote import shortening
from mlx_notebook.backends.remote.amendments import amendment_for
from mlx_notebook.backends.remote.body import body_of, logprob_fields, path_of
from mlx_notebook.backends.remote.connection import RefusedError
from mlx_notebook.backends.remote.constraint_check import Check, check_for
from mlx_notebook.backends.remote.dialects import Json
from mlx_notebook.backends.remote.peer import Peer, ServerFacts
from mlx_notebook.backends.remote.stream_reader import StreamReader
from mlx_notebook.protocol.backend import Emit
from mlx_notebook.protocol.errors import ChatError, FaultError
from mlx_notebook.protocol.events import Called, Counted, Delta, Finished, Progress, Usage
from mlx_notebook.protocol.request import Request


class Exchange:
    def __init__(self, peer: Peer, request: Request, emit: Emit) -> None:
        self._peer, self._request, self._emit = peer, request, emit
        self._connection = peer.connection
        self._unsent_prefill = request.options.prefill

    async def run(self) -> Finished:
        """Emit every event after `Started` but the ending, which is returned. Raises ChatError for a failure."""
        request, options = self._request, self._request.options
        self._connection.key.check()
        check = await self._constraint_check()
        facts = await self._peer.facts(self._on_busy)
        body = body_of(request, facts.dialect)
        other_model = self._other_model(facts)
        self._emit(Progress("queue", "the server"))
        if options.task == "count":
            reader = await self._read(request, body, facts, lambda _: None)
            if reader.usage.prompt_tokens is None:
                raise ChatError("The server does not report a prompt's size. Count with --base-url local.")
            await self._check_prompt_was_whole(facts, reader)
            self._emit(Counted(reader.usage))
            return Finished("end")
        reader = await self._read(request, body | logprob_fields(request, facts.dialect), facts, self._emit_delta)
        await self._check_prompt_was_whole(facts, reader)
        if self._unsent_prefill:
            self._emit_delta(Delta())
        for delta in reader.last_deltas():
            self._emit_delta(delta)
        self._emit(Counted(reader.usage))
        cause = reader.cause()
        if calls := reader.calls() if cause == "end" else ():
            facts.showing_tools.add(request.model.name)
            self._emit(Called(calls))
            return Finished(cause, other_model=other_model)
        await self._check_tools_were_shown(facts, reader)
        if request.requires_call and cause == "end":
            raise ChatError("The server ignored --require-tool: the reply has no call. Use a server that enforces it.")
        if check:
            check(reader.answer, cause == "end")
        return Finished(cause, scores=reader.scores(), other_model=other_model)

    async def _constraint_check(self) -> Check | None:
        options = self._request.options
        if options.among or not options.constrained:
            return None
        schema = options.enforced_schema or options.schema
        return await asyncio.to_thread(check_for, schema, options.regex, options.choice)

    def _emit_delta(self, delta: Delta) -> None:
        """The prefill waits for the first delta, since it would otherwise be timed as the first token."""
        prefill, self._unsent_prefill = self._unsent_prefill, ""
        self._emit(replace(delta, text=prefill + delta.text) if prefill else delta)

    async def _read(
        self, request: Request, body: Json, facts: ServerFacts, emit: Callable[[Delta], None]
    ) -> StreamReader:
        """Ask, and ask again for as long as the server refuses something that can be mended."""
        learned = facts.amendments[request.model.name, bool(request.tools), request.options.schema]
        while True:
            for known in dict.fromkeys(learned):
                body = known.apply(body)
            try:
                return await self._read_once(request, body, facts, emit)
            except RefusedError as error:
                if not (amendment := amendment_for(error.words, body)):
                    if "temperature" in error.words and body.get("temperature") == 0:
                        raise error.with_remedy("The default temperature is 0. Give --temp 1 for this model.") from None
                    raise
                learned.append(amendment)

    async def _read_once(
        self, request: Request, body: Json, facts: ServerFacts, emit: Callable[[Delta], None]
    ) -> StreamReader:
        reader = StreamReader(request, facts.dialect)

        def take(chunk: Json) -> bool:
            for delta in reader.read(chunk):
                emit(delta)
            return reader.is_cut

        try:
            await self._connection.stream(path_of(request), body, self._on_busy, take)
        except (TypeError, LookupError, AttributeError):
            raise FaultError(
                f"The server at {self._connection.url} does not answer in OpenAI's shape. Check --base-url."
            ) from None
        if not reader.has_ended:
            raise await self._connection.explain_cut("cut the reply off before its end, or does not stream")
        return reader

    async def _count(self, request: Request, facts: ServerFacts) -> Usage:
        """What the server reports for this prompt and a reply of one token."""
        options = replace(request.options, stop=(), max_tokens=1)
        options = options if options.task == "continue" else replace(options, task="count")
        request = replace(request, options=options, requires_call=False)
        return (await self._read(request, body_of(request, facts.dialect), facts, lambda _: None)).usage

    async def _check_prompt_was_whole(self, facts: ServerFacts, reader: StreamReader) -> None:
        usage = reader.usage
        if reader.fingerprint == shortening.OLLAMA_FINGERPRINT:
            # A reply that was cut here has no counts.
            usage = usage if usage.prompt_tokens else await self._count(self._request, facts)
            await shortening.check_ollama(self._peer, self._request, facts.dialect, usage, self._on_busy)
        shortening.check_prompt_count(self._request, usage)

    async def _check_tools_were_shown(self, facts: ServerFacts, reader: StreamReader) -> None:
        """After a reply with no call, raise ChatError if the prompt is no shorter without its tools."""
        request, name = self._request, self._request.model.name
        if not (request.tools and facts.dialect.may_drop_tools) or name in facts.showing_tools:
            return
        with_tools = reader.usage.prompt_tokens or (await self._count(request, facts)).prompt_tokens
        if with_tools is None:
            return
        if with_tools == (await self._count(replace(request, tools=()), facts)).prompt_tokens:
            raise FaultError(
                f"--tool cannot be used here: {facts.dialect.name} left the tools out of the prompt, since the chat "
                f"template of {name} ignores them. Use another model or template, or --base-url local."
            )
        facts.showing_tools.add(name)

    def _other_model(self, facts: ServerFacts) -> str | None:
        """The model that will answer, where the server takes any name and has no model of the one that was asked."""
        if facts.dialect.answers_to_any_name and self._request.model.name not in facts.model_names:
            return facts.model_names[0]
        return None

    def _on_busy(self) -> None:
        self._emit(Progress("queue", "the server, which is busy"))
