"""A message as the dict that a chat template expects."""

import json
import re
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from mlx_notebook.protocol.images import Image
from mlx_notebook.protocol.messages import Message, Reasoning, Text


class Shaper:
    def __init__(self, has_reasoning: bool, inlines_reasoning: bool, control_tokens: list[str]) -> None:
        self.empty_answer = ""  # what stands for an answer with no text
        self._has_reasoning, self._inlines_reasoning = has_reasoning, inlines_reasoning
        self._control_tokens = control_tokens

    def shape(self, message: Message) -> dict[str, Any]:
        shaped: dict[str, Any] = {"role": message.role, "content": message.text}
        if message.images:
            shaped["content"] = [
                {"type": "text", "text": part.text} if isinstance(part, Text) else {"type": "image"}
                for part in message.parts
                if isinstance(part, Text | Image)
            ]
        if result := message.result:
            shaped |= {"tool_call_id": result.call_id, "name": result.name}
        for call in message.calls:
            function = {"name": call.name, "arguments": self.with_plain_keys(json.loads(call.arguments))}
            shaped.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        reasoning = message.reasoning or Reasoning("")
        if self._inlines_reasoning and (reasoning.text or reasoning.spacing):
            return shaped | {"thinking": reasoning.text, "spacing": list(reasoning.spacing or ("", "", ""))}
        if self._has_reasoning and reasoning.text:
            shaped["reasoning_content"] = reasoning.text
            if message.calls:
                shaped["thinking"] = reasoning.text  # gpt-oss reads the reasoning behind a call only from here.
        if message.role == "assistant" and not (message.text or message.calls):
            shaped["content"] = self.empty_answer
        return shaped

    def with_plain_keys(self, value: Any) -> Any:
        """JSON data in whose keys a control token stays text. transformers sees to that only for values."""
        if isinstance(value, list):
            return list(map(self.with_plain_keys, value))
        if not isinstance(value, dict):
            return value
        return {self._plain(key): self.with_plain_keys(item) for key, item in value.items()}

    def _plain(self, key: str) -> str:
        spelt = sorted((token for token in self._control_tokens if token in key), key=len, reverse=True)
        return mark_control_tokens(key, re.compile("|".join(map(re.escape, spelt)) or "(?!)"))
