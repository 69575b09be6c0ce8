"""A request to /v1/responses, rewritten as the chat completion that asks the same."""

from collections.abc import Mapping
from typing import Any

from mlx_notebook.protocol.result import Json
from mlx_notebook.server.errors import HttpError, bad_parameter

# Each parameter of a chat completion that has another name here.
_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
    "reasoning_effort": "reasoning.effort",
}
_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background")
_OF_CHAT_ONLY = ("messages", "max_tokens", "max_completion_tokens", "response_format", "n", "logprobs")
_LOGPROBS = "message.output_text.logprobs"


def as_chat_completion(given: Mapping[str, Any]) -> Json:
    """Raises HttpError. A parameter that it does not know is passed on, to be taken or refused as a chat's would be."""
    body = {name: value for name, value in given.items() if value is not None}
    for name in _NEED_STATE:
        if body.pop(name, None):
            raise bad_parameter(name, "is not supported, as this server keeps no state. Send the whole input each time")
    for name in body.keys() & _OF_CHAT_ONLY:
        raise bad_parameter(name, "is not a parameter of /v1/responses. Leave it out")
    if body.pop("truncation", "disabled") != "disabled":
        raise bad_parameter("truncation", 'is not supported, except as "disabled". Leave it out')
    text, reasoning, include = (_take(body, *each) for each in (("text", dict), ("reasoning", dict), ("include", list)))
    instructions, messages = body.pop("instructions", None), _messages(body.pop("input", None))
    limit, tools = body.pop("max_output_tokens", None), _take(body, "tools", list)
    return body | {
        "messages": [{"role": "system", "content": instructions}, *messages] if instructions else messages,
        "max_tokens": limit,
        "response_format": _nested(text.get("format"), "json_schema"),
        "verbosity": text.get("verbosity"),
        "reasoning_effort": reasoning.get("effort"),
        "tools": [_nested(tool, "function") for tool in tools],
        "tool_choice": _nested(body.get("tool_choice"), "function"),
        "logprobs": _LOGPROBS in include or bool(body.get("top_logprobs")),
        "stream_options": {"include_usage": True},
    }


def with_own_names(error: HttpError) -> HttpError:
    """An error in the chat completion, in the terms of the request that the client wrote."""
    if not (name := _OWN_NAMES.get(error.param or "")):
        return error
    return HttpError(error.status, str(error).replace(str(error.param), name, 1), name, error.code)


def _take(body: Json, name: str, kind: type) -> Any:
    if not isinstance(value := body.pop(name, kind()), kind):
        raise bad_parameter(name, f"must be {'an object' if kind is dict else 'a list'}")
    return value


def _nested(value: Any, kind: str) -> Any:
    """A chat completion has an object's fields one level down, under the name of its type."""
    if not (isinstance(value, dict) and value.get("type") == kind and kind not in value):
        return value
    return {"type": kind, kind: {key: each for key, each in value.items() if key != "type"}}


def _messages(items: Any) -> list[Json]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise bad_parameter("input", "must be text, or a list of at least one item")
    messages: list[Json] = []
    for item in items:
        kind, last = item.get("type") or "message", messages[-1] if messages else {}
        # One answer comes as several items: its reasoning, its text, and then its calls.
        is_answering = last.get("role") == "assistant"
        if kind == "message" and item.get("role") == "assistant" and is_answering and not last["content"]:
            last["content"] = _content(item.get("content"))
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
        elif kind == "reasoning":
            messages.append(
                {"role": "assistant", "content": "", "reasoning": item.get("content") or item.get("summary")}
            )
        elif kind == "function_call":
            if not is_answering:
                messages.append(last := {"role": "assistant", "content": ""})
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            last.setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
        else:
            raise bad_parameter("input", f"has an item of the type {kind!r:.40}, which is not supported. Leave it out")
    return [each for each in messages if each["content"] or each.get("tool_calls") or "reasoning" not in each]


def _content(content: Any) -> Any:
    def as_in_a_chat(part: Any) -> Any:
        is_image = isinstance(part, dict) and part.get("type") == "input_image"
        return {"type": "image_url", "image_url": part.get("image_url")} if is_image else part

    return list(map(as_in_a_chat, content)) if isinstance(content, list) else content
