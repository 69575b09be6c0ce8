"""What a back end says about a request, and the protocol that back ends implement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.request import Cause, Request


@dataclass(frozen=True, slots=True)
class Alternative:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class Token:
    """A generated token. `logprob` is the model's own, before temperature and filters."""

    id: int
    text: str
    logprob: float
    top: tuple[Alternative, ...] = ()


@dataclass(frozen=True)
class Progress:
    """Why there is no text yet."""

    stage: Literal["turn", "download", "load", "queue", "prefill"]
    detail: str = ""
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Started:
    prompt_ids: tuple[int, ...]
    cached_tokens: int
    cache_note: str  # why reuse ends where it does
    lead: str = ""  # the --prefill text, which precedes the first token


@dataclass(frozen=True, slots=True)
class Delta:
    text: str = ""
    thinking: str = ""
    token: Token | None = None


@dataclass(frozen=True)
class Finished:
    cause: Cause
    revision: str | None = None  # the Hub commit that answered
    spacing: tuple[str, ...] = ()  # see Message
    margin: float = 0.0  # the largest, when a recorded reply was checked
    source: Literal["generated", "replayed", "verified"] = "generated"


@dataclass(frozen=True)
class Cancelled:
    note: str


@dataclass(frozen=True)
class Failed:
    error: ChatError


Ending = Finished | Cancelled | Failed
Event = Progress | Notice | Started | Delta | Ending
Emit = Callable[[Event], None]
Cancel = Callable[[], None]


class Backend(Protocol):
    def submit(self, request: Request, emit: Emit) -> Cancel:
        """Start a request and return at once. `emit` gets its events in order, then one Ending."""


@dataclass(frozen=True)
class ModelStatus:
    name: str
    weight_bytes: int
    precision: str
    batches: bool  # False: its requests take turns, at batch 1
    reuse: str  # how the cache goes back to an earlier token


@dataclass(frozen=True)
class Status:
    backend: str = "not started"
    models: tuple[ModelStatus, ...] = ()
    running: int = 0
    waiting: int = 0
    cache_bytes: int = 0  # stored and running
    budget_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    notice: str = ""

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0.0
