"""What a back end is asked to do."""

import time
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

from mlx_notebook.protocol.messages import Message
from mlx_notebook.protocol.scores import Scores
from mlx_notebook.protocol.tools import ToolSpec

MAX_QUEUE = 1024
OVERFLOWS = ("error", "drop-oldest")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# Chat templates use either of two names for the reasoning switch, so both are set.
NO_REASONING: dict[str, Any] = {"enable_thinking": False, "thinking": False}


@dataclass(frozen=True)
class ModelSpec:
    name: str
    revision: str | None = None
    adapter_path: str | None = None
    base_url: str | None = None  # the server that has it; None for the local engine
    api_key_env: str | None = field(default=None, compare=False)  # the variable that holds that server's key
    may_download: bool = field(default=True, compare=False)


@dataclass(frozen=True)
class Options:
    """Checked options. A recording's keys leave out those that are at their default, so no default may change."""

    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    seed: int = 0
    prefill: str = ""
    template_args: dict[str, Any] = field(default_factory=dict)
    schema: str | None = None  # as JSON text, which keeps the order of properties that the reply must follow
    # The schema in keywords that llguidance enforces, where that differs. It follows from what the user gave, and may
    # improve between releases, so it is no part of a recording's key.
    enforced_schema: str | None = None
    regex: str | None = None
    choice: tuple[str, ...] = ()
    among: tuple[str, ...] = ()  # different texts, of which the likeliest is the reply; nothing is sampled or cut
    overflow: str = "error"  # one of OVERFLOWS
    # "continue" takes the one message's text as the whole prompt. "count" stops once the prompt's tokens are known.
    task: Literal["chat", "continue", "count"] = "chat"

    @property
    def constrained(self) -> bool:
        return self.schema is not None or self.regex is not None or bool(self.choice or self.among)


@dataclass(frozen=True)
class Expected:
    """A recorded reply, for the model to check instead of generating one."""

    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    tolerance: float
    scores: Scores = ()
    ends_in_loop: bool = False


@dataclass(frozen=True)
class Request:
    model: ModelSpec
    messages: tuple[Message, ...]
    options: Options
    today: date
    expected: Expected | None = None
    tools: tuple[ToolSpec, ...] = ()
    requires_call: bool = False
    # These three are hints. They change how soon the reply comes, and never what it says.
    background: bool = field(default=False, compare=False)  # a sweep's row, which gives way to chats
    draft: tuple[int, ...] = field(default=(), compare=False)  # a guess at the reply's tokens
    planned_at: float = field(default_factory=time.monotonic, compare=False, repr=False)  # when its turn was made

    @property
    def turn(self) -> int:
        """The number of the assistant's message that it asks for, from 1. Each step of a turn has its own."""
        return 1 + sum(message.role == "assistant" for message in self.messages)


# Only a whole turn ends with the last two of these. With "calls", it was meant to end at calls that it does not run.
Cause = Literal["end", "stop", "max_tokens", "context", "server_limit", "loop", "max_steps", "calls"]
ENDS_AS_ASKED = ("end", "stop", "calls")  # Any other cause cut the reply short.
