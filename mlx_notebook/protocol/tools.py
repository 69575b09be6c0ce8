"""A tool as a model is told of it. The function behind it never reaches a back end."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    parameters: str  # a JSON Schema, as text, which keeps the order of its properties
    # The schema that calls are held to. Like `Options.enforced_schema`, it is no part of a recording's key.
    enforced: str

    def to_json(self) -> dict[str, Any]:
        """OpenAI's shape, which chat templates take too."""
        function = {"name": self.name, "description": self.description, "parameters": json.loads(self.parameters)}
        return {"type": "function", "function": function}


def call_id(number: int) -> str:
    """The id of a conversation's n-th call. Mistral's templates refuse any that is not nine letters and digits."""
    return f"call{number:05}"
