"""Reading a request's body. A parameter that would change the reply is honoured, or else refused by name."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from mlx_notebook.chat.options import checks
from mlx_notebook.chat.options.resolution import checked_value, for_turn, resolve
from mlx_notebook.chat.schemas.tool_schemas import read_tool_schema
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, checked_message
from mlx_notebook.protocol.request import PENALTIES, ModelSpec, Request
from mlx_notebook.protocol.tools import ToolSpec
from mlx_notebook.server.errors import HttpError, bad_parameter, for_a_client
from mlx_notebook.server.history import read_messages

MAX_CHOICES = 16
MAX_OPEN_REPLIES = 256
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_TOP_LOGPROBS = 5  # The engine keeps this many.
COMPLETION_TOKENS = 16  # This is the protocol's default for a plain completion.

# Each of these is one of our options, under the name on the right.
_OPTIONS = {
    "temperature": "temp",
    "max_completion_tokens": "max_tokens",
    "chat_template_kwargs": "template_arg",
    **{name: name for name in ("top_p", "top_k", "min_p", *PENALTIES, "max_tokens", "stop", "seed")},
}
# These are not implemented, so each is accepted only with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
}
_NO_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prediction"}
_NO_EFFECT |= {"prompt_cache_retention"}
_OF_BOTH = {"model", "n", "stream", "stream_options", "logprobs", "structured_outputs"}
_OF_BOTH |= {*_OPTIONS, *_NEUTRAL, *_NO_EFFECT} - {"chat_template_kwargs"}
_OF_CHAT = {
    "chat_template_kwargs",
    "messages",
    "reasoning_effort",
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

    prompts: tuple[Request, ...]  # each as for its first choice
    choices: int  # for each prompt
    has_seed: bool
    streams: bool
    streams_usage: bool
    top_logprobs: int | None  # None if it wants no log probabilities at all
    allows_several_calls: bool

    @property
    def request(self) -> Request:
        return self.prompts[0]

    @property
    def is_chat(self) -> bool:
        return self.request.options.task == "chat"

    def requests(self, first_seed: int) -> list[Request]:
        seeds = range(first_seed, first_seed + self.choices)
        return [replace(each, options=replace(each.options, seed=seed)) for each in self.prompts for seed in seeds]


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
        conversations = [read_messages(body.get("messages"))] if is_chat else _prompts(body.get("prompt"))
    if _continues_last_message(body, messages := conversations[0]):
        conversations, given["prefill"] = [messages[:-1]], messages[-1].text
    if effort := _checked(body, "reasoning_effort", checks.one_of(EFFORTS), None):
        given["think"] = effort != "none"
        given["template_arg"] = ({"reasoning_effort": effort} if given["think"] else {}) | given.get("template_arg", {})
    with _blaming("structured_outputs"):
        given |= _structured(body.get("structured_outputs", {}))
        if "among" in given:
            if not is_chat:
                raise ChatError("among scores the answers to a chat. Use /v1/chat/completions.")
            for_turn({}, given)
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
    choices = _checked(body, "n", checks.number(1, MAX_CHOICES, whole=True), 1)
    if len(conversations) * choices > MAX_OPEN_REPLIES:
        raise bad_parameter("prompt", f"asks for more than {MAX_OPEN_REPLIES} replies. Send fewer at a time")
    # A client is treated as a sweep is, so that the notebook's own cells go first.
    request = Request(model, (), options, today, tools=tools, requires_call=requires_call, background=True)
    return Asked(
        tuple(replace(request, messages=each) for each in conversations),
        choices=choices,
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
        raise HttpError(400, f"{name} cannot be used. {for_a_client(str(error))}", name) from None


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


def _prompts(prompt: Any) -> list[tuple[Message, ...]]:
    texts = prompt if isinstance(prompt, list) and prompt else [prompt]
    if not all(isinstance(text, str) and text for text in texts):
        raise ChatError("Give a text that is not empty, or a list of them.")
    return [(checked_message("user", text),) for text in texts]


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
    """The constraints that OpenAI's protocol lacks, as vLLM spells them, and our own `among`."""
    if not (isinstance(outputs, dict) and outputs.keys() <= {"regex", "choice", "among"} and len(outputs) < 2):
        raise ChatError('Give one of "regex", "choice" and "among".')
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
    if not (isinstance(tool, dict) and tool.get("type") == "function" and isinstance(tool.get("function"), dict)):
        raise ChatError('Each must be of the type "function", with a name and a JSON Schema.')
    return read_tool_schema(tool)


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
