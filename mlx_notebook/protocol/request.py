"""What a back end is asked to do."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal, NotRequired, TypedDict

ROLES = ("system", "user", "assistant")
MAX_PROMPT_CHARACTERS = 4_000_000
MAX_QUEUE = 1024


class Message(TypedDict):
    role: str
    content: str
    thinking: NotRequired[str]
    # White space before the reasoning, after it and before the answer. Kept only for templates
    # that show past reasoning as it was written, where one lost newline would lose the cache.
    spacing: NotRequired[list[str]]


@dataclass(frozen=True)
class ModelSpec:
    name: str
    revision: str | None = None
    adapter_path: str | None = None


@dataclass(frozen=True)
class Options:
    """Checked options. Recordings key on those that differ from these defaults: never change one."""

    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    seed: int = 0
    prefill: str = ""
    template_args: dict[str, Any] = field(default_factory=dict)
    schema: str | None = None  # JSON text, as the order of properties decides the reply's order
    regex: str | None = None
    choice: tuple[str, ...] = ()

    @property
    def constrained(self) -> bool:
        return self.schema is not None or self.regex is not None or bool(self.choice)


@dataclass(frozen=True)
class Expected:
    """A recorded reply, for the model to check instead of generating one."""

    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    tolerance: float


@dataclass(frozen=True)
class Request:
    model: ModelSpec
    messages: tuple[Message, ...]
    options: Options
    today: date
    expected: Expected | None = None
    # Hints, which change how soon the reply comes and not what it says.
    background: bool = field(default=False, compare=False)
    draft: tuple[int, ...] = field(default=(), compare=False)

    @property
    def turn(self) -> int:
        return 1 + sum(message["role"] == "assistant" for message in self.messages)


@dataclass(frozen=True)
class EngineSettings:
    cache_bytes: int | None = None  # None: a share of the device's memory
    max_batch: int = 32
    trust_remote_code: bool = False
    drafts: bool = True


Cause = Literal["end", "stop", "max_tokens", "context"]
