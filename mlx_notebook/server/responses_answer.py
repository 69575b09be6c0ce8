"""The chunks of a chat completion, rewritten as the events and the result of /v1/responses."""

import copy
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from mlx_notebook.protocol.result import Json
from mlx_notebook.server.completions import Completion
from mlx_notebook.server.errors import HttpError

# A response repeats these parameters of its request. Each has the value that it takes if it was not given.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "previous_response_id")),
    "temperature": 0,
    "top_p": 1,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
}
_PART_OF = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesAnswer:
    def __init__(self, completion: Completion, request: Mapping[str, Any]) -> None:
        self._completion = completion
        self._response: Json = {
            name: usual if request.get(name) is None else request[name] for name, usual in _REPEATED.items()
        }
        self._response |= {"id": _new_id("resp"), "object": "response", "status": "in_progress", "store": False}
        self._response |= {"output": [], "error": None, "incomplete_details": None, "usage": None}
        self._open: Json | None = None  # the item that is being written
        self._event_count = 0

    @property
    def is_all_sent(self) -> bool:
        return self._completion.is_all_sent

    def whole(self) -> Json:
        self.new_chunks()
        return self._response

    def new_chunks(self) -> list[Json]:
        return [event for chunk in self._completion.new_chunks() for event in self._events_for(chunk)]

    def failure(self, error: HttpError) -> Json:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response)

    def _events_for(self, chunk: Json) -> Iterator[Json]:
        if not self._event_count:
            self._response |= {"created_at": chunk["created"], "model": chunk["model"]}
            yield from (self._event(name, response=self._response) for name in ("created", "in_progress"))
        for choice in chunk["choices"]:
            delta = choice["delta"]
            for kind, text in (("reasoning", delta.get("reasoning_content")), ("message", delta.get("content"))):
                if text:
                    yield from self._write(kind, text)
            if reason := choice["finish_reason"]:
                yield from self._finish(reason, delta.get("tool_calls", []), choice["logprobs"])
        if usage := chunk.get("usage"):
            self._response["usage"] = {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self._completion.reasoning_tokens()},
                "total_tokens": usage["total_tokens"],
            }
            yield self._event(self._response["status"], response=self._response)

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not (item := self._open) or item["type"] != kind:
            yield from self._close("completed")
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield self._add_item(item := {"type": kind, "content": [], **fields}, "msg" if kind == "message" else "rs")
            fields = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append({"type": _PART_OF[kind], "text": "", **fields})
            yield self._of_item(item, "content_part.added", content_index=0, part=item["content"][0])
            self._open = item
        if text:
            item["content"][0]["text"] += text
            yield self._of_item(item, f"{_PART_OF[kind]}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._open:
            self._open, (part,) = None, item["content"]
            logprobs = part.get("logprobs", [])
            yield self._of_item(item, f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs)
            yield self._of_item(item, "content_part.done", content_index=0, part=part)
            yield self._end_item(item, status)

    def _finish(self, reason: str, calls: list[Json], logprobs: Json | None) -> Iterator[Json]:
        is_cut = reason == "length"
        if not (calls or self._response["output"]):
            yield from self._write("message", "")
        if logprobs and self._open and self._open["type"] == "message":
            self._open["content"][0]["logprobs"] = logprobs["content"]
        self._response["status"] = status = "incomplete" if is_cut else "completed"
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        yield from self._close(status)
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            item = {"type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
            yield self._add_item(item, "fc")
            item["arguments"] = arguments
            yield self._of_item(item, "function_call_arguments.delta", delta=arguments)
            yield self._of_item(item, "function_call_arguments.done", name=name, arguments=arguments)
            yield self._end_item(item, "completed")

    def _add_item(self, item: Json, id_prefix: str) -> Json:
        item |= {"id": _new_id(id_prefix), "status": "in_progress"}
        self._response["output"].append(item)
        return self._event("output_item.added", output_index=len(self._response["output"]) - 1, item=item)

    def _end_item(self, item: Json, status: str) -> Json:
        item["status"] = status
        return self._event("output_item.done", output_index=len(self._response["output"]) - 1, item=item)

    def _of_item(self, item: Json, event: str, /, **fields: Any) -> Json:
        return self._event(event, item_id=item["id"], output_index=len(self._response["output"]) - 1, **fields)

    def _event(self, event: str, /, **fields: Any) -> Json:
        """It has a copy of the fields, which later events go on to change."""
        self._event_count += 1
        return {"type": f"response.{event}", "sequence_number": self._event_count - 1, **copy.deepcopy(fields)}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
