"""One request to a server, from its body to its last event."""

import asyncio
from dataclasses import replace

from mlx_notebook.backends.remote.api_key import check_api_key
from mlx_notebook.backends.remote.body import body_of, logprob_fields, path_of
from mlx_notebook.backends.remote.constraint_check import Check, check_for
from mlx_notebook.backends.remote.dialects import Json, Profile
from mlx_notebook.backends.remote.reading import Reading
from mlx_notebook.backends.remote.server import RefusedError, Server
from mlx_notebook.protocol.backend import Emit
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Called, Counted, Delta, Finished, Progress
from mlx_notebook.protocol.request import Request


class Exchange:
    def __init__(self, server: Server, request: Request, emit: Emit) -> None:
        self._server, self._request, self._emit = server, request, emit

    async def run(self) -> Finished:
        """Emit every event after `Started` but the ending, which is returned. Raises ChatError for a failure."""
        request, options = self._request, self._request.options
        check_api_key()
        check = await self._constraint_check()
        profile = await self._server.profile(self._on_busy)
        body = body_of(request, profile.dialect)
        other_model = self._other_model(profile)
        self._emit(Progress("queue", "the server"))
        if options.task == "count":
            if (usage := (await self._read(request, body, profile, lambda _: None)).usage).prompt_tokens is None:
                raise ChatError("The server does not report a prompt's size. Count with --base-url local.")
            self._emit(Counted(usage))
            return Finished("end")
        if options.prefill:
            self._emit(Delta(options.prefill))
        reading = await self._generate(body, profile)
        for delta in reading.last_deltas():
            self._emit(delta)
        self._emit(Counted(reading.usage))
        cause = reading.cause()
        if calls := reading.calls() if cause == "end" else ():
            profile.showing_tools.add(request.model.name)
            self._emit(Called(calls))
            return Finished(cause, other_model=other_model)
        await self._check_tools_were_shown(profile, reading)
        if request.requires_call and cause == "end":
            raise ChatError("The server ignored --require-tool: the reply has no call. Use a server that enforces it.")
        if check:
            check(reading.answer, cause == "end")
        return Finished(cause, other_model=other_model)

    async def _constraint_check(self) -> Check | None:
        options = self._request.options
        if not options.constrained:
            return None
        async with self._server.compiling:  # The rows of a sweep would otherwise all compile their one constraint.
            return await asyncio.to_thread(
                check_for, options.enforced_schema or options.schema, options.regex, options.choice
            )

    async def _generate(self, body: Json, profile: Profile) -> Reading:
        """Ask with log probabilities, and again without if the server refuses those, as nobody asked for them."""
        request = self._request
        kind = request.model.name, bool(request.tools)
        if profile.dialect.streams_logprobs and kind not in profile.without_logprobs:
            try:
                return await self._read(request, body | logprob_fields(request), profile, self._emit)
            except RefusedError as error:
                if "logprobs" not in str(error):
                    raise
                profile.without_logprobs.add(kind)
        return await self._read(request, body, profile, self._emit)

    async def _read(self, request: Request, body: Json, profile: Profile, emit: Emit) -> Reading:
        reading = Reading(request, profile.dialect)
        try:
            async with self._server.stream(path_of(request), body, self._on_busy) as chunks:
                async for chunk in chunks:
                    for delta in reading.read(chunk):
                        emit(delta)
                    if reading.met_stop_string:
                        break
        except (TypeError, LookupError, AttributeError):
            raise ChatError(
                f"The server at {self._server.url} does not answer in OpenAI's shape. Check --base-url."
            ) from None
        if not reading.has_ended:
            raise await self._server.explain_cut("cut the reply off before its end")
        return reading

    async def _check_tools_were_shown(self, profile: Profile, reading: Reading) -> None:
        """After a reply with no call, raise ChatError if the prompt is no shorter without its tools."""
        request, name = self._request, self._request.model.name
        if not (request.tools and profile.dialect.may_drop_tools) or name in profile.showing_tools:
            return

        async def prompt_size(request: Request) -> int | None:
            request = replace(request, options=replace(request.options, task="count", stop=()), requires_call=False)
            counted = await self._read(request, body_of(request, profile.dialect), profile, lambda _: None)
            return counted.usage.prompt_tokens

        with_tools = reading.usage.prompt_tokens or await prompt_size(request)
        if with_tools is not None and with_tools == await prompt_size(replace(request, tools=())):
            raise ChatError(
                f"--tool cannot be used here: {profile.dialect.name} left the tools out of the prompt, since the chat "
                f"template of {name} ignores them. Use another model or template, or --base-url local."
            )
        profile.showing_tools.add(name)

    def _other_model(self, profile: Profile) -> str | None:
        """The model that will answer, where the server takes any name and has no model of the one that was asked."""
        if profile.dialect.answers_to_any_name and self._request.model.name not in profile.model_names:
            return profile.model_names[0]
        return None

    def _on_busy(self) -> None:
        self._emit(Progress("queue", "the server, which is busy"))
