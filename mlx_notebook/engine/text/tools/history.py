"""Rewriting a conversation with tools so that its template shows all of it.

The wording here is part of the prompt, so a change to it makes recordings fail to verify.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

from mlx_notebook.engine.text.tools.format import ToolFormat
from mlx_notebook.engine.text.tools.syntax import as_json
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, Part, Text, ToolCall, ToolResult
from mlx_notebook.protocol.tools import ToolSpec, call_id

# Without this, a small model answers a result by making the same call again.
AFTER_RESULTS = "If that is enough, reply in plain words."
Marker = Callable[[str], str]  # spells a marker so that it becomes a control token, where the model has one


def for_template(
    messages: Sequence[Message], tools: Sequence[ToolSpec], format: ToolFormat, marker: Marker, takes_system: bool
) -> list[Message]:
    """The messages to render. The template is to be given the tools too, if it shows them."""
    rewritten = list(_renumbered(messages))
    if not format.shows_several_calls:
        rewritten = list(_one_call_each(rewritten))
    if not format.shows_text_before_call:
        rewritten = list(_text_after_calls(rewritten))
    if not format.shows_calls:
        rewritten = [_calls_as_text(message, format, marker) for message in rewritten]
    if not format.shows_tools:
        rewritten = list(_results_as_text(rewritten))
        if tools:
            rewritten = _with_description(rewritten, _description(tools, format, marker), takes_system)
    if not format.shows_system_after_result and rewritten[0].role == "system" and rewritten[-1].result:
        # Such a template puts the system prompt before the last question, but only if nothing follows that.
        system, *rewritten = rewritten
        at = max((at for at, message in enumerate(rewritten) if message.role == "user"), default=0)
        rewritten[at] = _preceded(rewritten[at], system.text)
    return rewritten


def _renumbered(messages: Sequence[Message]) -> Iterator[Message]:
    """Give calls ids that every template accepts. Results go in their calls' order, as many templates show no id."""
    numbers = count(1)
    unanswered: list[tuple[str, ToolCall]] = []  # the last step's calls, each with the id that it came with

    def answering(message: Message) -> tuple[str, Message]:
        if not (unanswered and message.result):
            raise ChatError("A tool's result follows no call. Put it straight after the message with its call.")
        # Some transcripts have no ids, and then only the order says which call is meant.
        at = next((at for at, (id, _) in enumerate(unanswered) if id == message.result.call_id), 0)
        _, call = unanswered.pop(at)
        return call.id, Message("tool", (ToolResult(call.id, call.name), Text(message.text)))

    for role, group in groupby(messages, key=lambda message: message.role):
        if role == "tool":
            yield from (message for _, message in sorted(map(answering, group)))
            continue
        for message in group:
            unanswered[:] = [(call.id, replace(call, id=call_id(next(numbers)))) for call in message.calls]
            yield Message(role, (*_without(ToolCall, message), *(call for _, call in unanswered)))


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Turn a step with several calls into a step for each, followed by its own result."""
    results = {message.result.call_id: message for message in messages if message.result}
    for message in messages:
        if message.calls:
            lead = _without(ToolCall, message)
            for call in message.calls:
                yield Message(message.role, (*lead, call))
                yield from filter(None, [results.pop(call.id, None)])
                lead = ()
        elif not message.result:
            yield message


def _text_after_calls(messages: list[Message]) -> Iterator[Message]:
    """Move what the model said before its calls to the start of its answer, where the template shows it."""
    said: list[str] = []
    for message in messages:
        if message.calls:
            said += filter(None, [message.text])
            message = Message(message.role, _without(Text, message))
        elif message.role == "assistant" and said:
            message, said = _preceded(message, "\n\n".join(said)), []
        yield message


def _calls_as_text(message: Message, format: ToolFormat, marker: Marker) -> Message:
    if not message.calls:
        return message
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in message.calls]
    text = "\n".join(filter(None, (message.text, format.syntax.write(calls, marker))))
    return Message.of(message.role, text, message.reasoning)


def _results_as_text(messages: list[Message]) -> Iterator[Message]:
    """Give a step's results as one message from the user, since many templates insist that roles alternate."""
    for role, group in groupby(messages, key=lambda message: message.role):
        if role == "tool":
            results = (f"The result of {each.result.name} is: {each.text}" for each in group if each.result)
            yield Message.of("user", "\n\n".join([*results, AFTER_RESULTS]))
        else:
            yield from group


def _description(tools: Sequence[ToolSpec], format: ToolFormat, marker: Marker) -> str:
    listed = "\n".join(as_json(tool.to_json()["function"]) for tool in tools)
    example = format.syntax.write([{"name": "the tool's name", "arguments": {"an argument": "its value"}}], marker)
    return (
        f"You have these tools:\n{listed}\n\nTo call a tool, write:\n{example}\n"
        "You will be given its result. Then answer the user in your own words."
    )


def _with_description(messages: list[Message], description: str, takes_system: bool) -> list[Message]:
    first, *rest = messages
    if first.role == "system":
        return [Message.of("system", f"{first.text}\n\n{description}"), *rest]
    return [Message.of("system", description), *messages] if takes_system else [_preceded(first, description), *rest]


def _preceded(message: Message, text: str) -> Message:
    return Message(message.role, (Text(f"{text}\n\n"), *message.parts))


def _without(kind: type, message: Message) -> tuple[Part, ...]:
    return tuple(part for part in message.parts if not isinstance(part, kind))
