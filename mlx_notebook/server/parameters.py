"""Reading a request's body. A parameter that would change the reply is honoured, or else refused by name."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from mlx_notebook.chat.files.foreign_messages import read_foreign
from mlx_notebook.chat.options import checks
from mlx_notebook.chat.options.resolution import checked_value, resolve
from mlx_notebook.chat.schemas.reading import read_schema
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, check_prompt_size, checked_message
from mlx_notebook.protocol.request import ModelSpec, Request
from mlx_notebook.protocol.schema_tree import walk
from mlx_notebook.protocol.tools import ToolSpec
from mlx_notebook.server.errors import HttpError, bad_parameter

MAX_CHOICES = 16
MAX_TOP_LOGPROBS = 5  # The engine keeps this many.
COMPLETION_TOKENS = 16  # This is the protocol's default for a plain completion.

# Each of these is one of our options, under the name on the right.
_OPTIONS = {
    "temperature": "temp",
    "max_completion_tokens": "max_tokens",
    "chat_template_kwargs": "template_arg",
    **{name: name for name in ("top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "stop", "seed")},
}
# These are not implemented, so each is accepted only with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
}
_NO_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prediction"}
_OF_BOTH = {"model", "n", "stream", "stream_options", "logprobs", "structured_outputs"}
_OF_BOTH |= {*_OPTIONS, *_NEUTRAL, *_NO_EFFECT} - {"chat_template_kwargs"}
_OF_CHAT = {
    "chat_template_kwargs",
    "messages",
    "continue_final_message",
    "add_generation_prompt",
    "response_format",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "top_logprobs",
}


@dataclass(frozen=True)
class Asked:
    """What one HTTP request wants."""

    request: Request  # for its first choice
    choices: int
    has_seed: bool
    streams: bool
    streams_usage: bool
    top_logprobs: int | None  # None if it wants no log probabilities at all
    allows_several_calls: bool

    @property
    def is_chat(self) -> bool:
        return self.request.options.task == "chat"

    def requests(self, first_seed: int) -> list[Request]:
        seeds = range(first_seed, first_seed + self.choices)
        return [replace(self.request, options=replace(self.request.options, seed=seed)) for seed in seeds]


def read_parameters(body: Mapping[str, Any], is_chat: bool, model: ModelSpec, today: date) -> Asked:
    """Raises HttpError, with the parameter at fault."""
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        if name not in _OF_BOTH | (_OF_CHAT if is_chat else {"prompt"}):
            raise bad_parameter(name, "is not supported. Leave it out")
        if value != _NEUTRAL.get(name, value):
            raise bad_parameter(name, f"is not supported, except as {json.dumps(_NEUTRAL[name])}. Leave it out")
    given: dict[str, Any] = {} if is_chat else {"task": "continue", "max_tokens": COMPLETION_TOKENS}
    for name in (name for name in _OPTIONS if name in body):
        with _blaming(name):
            if name == "seed" and not isinstance(body[name], int):
                raise ChatError("Give a whole number.")  # Our own option also takes "random".
            given[_OPTIONS[name]] = checked_value(_OPTIONS[name], body[name])
    with _blaming("messages" if is_chat else "prompt"):
        messages = _messages(body.get("messages")) if is_chat else _prompt(body.get("prompt"))
    if _continues_last_message(body, messages):
        messages, given["prefill"] = messages[:-1], messages[-1].text
    with _blaming("structured_outputs"):
        given |= _structured(body.get("structured_outputs", {}))
    with _blaming("response_format"):
        options = resolve(given | _schema(body.get("response_format", {"type": "text"}))).options
    if len({body[name] for name in ("max_tokens", "max_completion_tokens") if name in body}) > 1:
        raise bad_parameter("max_tokens", "differs from max_completion_tokens. Keep one")
    if options.stop and options.schema:
        raise bad_parameter("stop", "could cut the JSON that response_format asks for. Leave it out")
    with _blaming("tools"):
        tools = _tools(body.get("tools", []))
    tools, requires_call = _chosen_tools(body.get("tool_choice", "auto"), tools)
    if requires_call and options.prefill:
        raise bad_parameter("tool_choice", "and continue_final_message both say how the reply begins. Keep one")
    stream_options = body.get("stream_options", {})
    if not (isinstance(stream_options, dict) and stream_options.keys() <= {"include_usage", "include_obfuscation"}):
        raise bad_parameter("stream_options", "takes only include_usage")
    return Asked(
        # A client is treated as a sweep is, so that the notebook's own cells go first.
        Request(model, messages, options, today, tools=tools, requires_call=requires_call, background=True),
        choices=_checked(body, "n", checks.number(1, MAX_CHOICES, whole=True), 1),
        has_seed="seed" in body,
        streams=_checked(body, "stream", checks.switch, False),
        streams_usage=bool(stream_options.get("include_usage")),
        top_logprobs=_top_logprobs(body, is_chat),
        allows_several_calls=_checked(body, "parallel_tool_calls", checks.switch, True),
    )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ChatError as error:
        raise HttpError(400, f"{name} cannot be used. {error}", name) from None


def _checked(body: Mapping[str, Any], name: str, check: checks.Check, default: Any) -> Any:
    with _blaming(name):
        return checks.check_value("It", body[name], check) if name in body else default


def _top_logprobs(body: Mapping[str, Any], is_chat: bool) -> int | None:
    count = checks.number(0, MAX_TOP_LOGPROBS, whole=True)
    if not is_chat:
        return _checked(body, "logprobs", count, None)
    if _checked(body, "logprobs", checks.switch, False):
        return _checked(body, "top_logprobs", count, 0)
    if body.get("top_logprobs"):
        raise bad_parameter("top_logprobs", "needs logprobs. Set that to true")
    return None


def _messages(listed: Any) -> tuple[Message, ...]:
    def refuse(note: str) -> None:
        raise ChatError(f"The model would not see all of them. {note}")

    if not (isinstance(listed, list) and listed):
        raise ChatError("Give a list of at least one message.")
    messages = tuple(read_foreign(each, refuse) for each in listed)
    check_prompt_size(sum(len(message.text) for message in messages))
    return messages


def _prompt(prompt: Any) -> tuple[Message]:
    (text, *others) = prompt if isinstance(prompt, list) and prompt else [prompt]
    if others or not (isinstance(text, str) and text):
        raise ChatError("Give one text that is not empty.")
    return (checked_message("user", text),)


def _schema(response_format: Any) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"schema": checked_value("schema", schema)}
    raise ChatError('Its type must be "text", "json_object", or "json_schema" with a schema.')


def _structured(outputs: Any) -> dict[str, Any]:
    """The constraints that OpenAI's protocol lacks, as vLLM spells them."""
    if not (isinstance(outputs, dict) and outputs.keys() <= {"regex", "choice"} and len(outputs) < 2):
        raise ChatError('Give one "regex" or one "choice".')
    return {name: checked_value(name, value) for name, value in outputs.items()}


def _continues_last_message(body: Mapping[str, Any], messages: tuple[Message, ...]) -> bool:
    continues = _checked(body, "continue_final_message", checks.switch, False)
    if _checked(body, "add_generation_prompt", checks.switch, not continues) == continues:
        raise bad_parameter("add_generation_prompt", "must be the opposite of continue_final_message. Leave it out")
    if continues and not (len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].calls):
        raise bad_parameter("continue_final_message", "needs a question, and then the start of the assistant's text")
    return bool(continues)


def _tools(listed: Any) -> tuple[ToolSpec, ...]:
    if not isinstance(listed, list) or len(listed) > checks.MAX_TOOLS:
        raise ChatError(f"Give a list of at most {checks.MAX_TOOLS}.")
    tools = tuple(map(_tool, listed))
    if len({tool.name for tool in tools}) < len(tools):
        raise ChatError("Two have the same name. Rename one.")
    return tools


def _tool(tool: Any) -> ToolSpec:
    match tool:
        case {"type": "function", "function": {"name": str(name), **function}} if re.fullmatch(r"[\w-]{1,64}", name):
            description, parameters = function.get("description") or "", function.get("parameters") or {}
            if isinstance(description, str) and isinstance(parameters, dict):
                parameters = {"type": "object", "properties": {}} | parameters
                shown = json.dumps(parameters, ensure_ascii=False)
                return ToolSpec(name, description, shown, _enforced(checked_value("schema", parameters)))
    raise ChatError('Each must be of the type "function", with a name of up to 64 letters and a JSON Schema.')


def _enforced(parameters: dict[str, Any]) -> str:
    read = read_schema(parameters)
    root = json.loads(read.enforced or read.text)
    for _, schema in walk(root):
        # The grammars of calls know a union only in the form that pydantic writes.
        if isinstance(kinds := schema.get("type"), list) and "anyOf" not in schema:
            own = {key: schema.pop(key) for key in list(schema) if key != "$defs"}
            schema["anyOf"] = [{"type": kind} if kind == "null" else own | {"type": kind} for kind in kinds]
    # A model that may invent arguments can go on for ever.
    return json.dumps({"additionalProperties": False} | root)


def _chosen_tools(choice: Any, tools: tuple[ToolSpec, ...]) -> tuple[tuple[ToolSpec, ...], bool]:
    """The tools that the model is shown, and whether it must call one."""
    match choice:
        case "auto":
            return tools, False
        case "none":
            return (), False
        case "required" if tools:
            return tools, True
        case {"type": "function", "function": {"name": name}} if named := [tool for tool in tools if tool.name == name]:
            return tuple(named), True
    raise bad_parameter(
        "tool_choice", 'must be "auto", "none", "required" or a function, and needs that among the tools'
    )
