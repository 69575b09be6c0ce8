"""What every back end promises, and what the local engine offers beyond that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Event
from mlx_notebook.protocol.request import ModelSpec, Request

Emit = Callable[[Event], None]
Cancel = Callable[[], None]
Submit = Callable[[Request, Emit], Cancel]  # as `Backend.submit`


class Feature(Enum):
    """Something that not every back end can do. Each value completes the sentence "It cannot ..."."""

    DEFAULT_MODEL = "choose a model for you"
    RANDOM_SEED = "use a random seed"
    SCORES = "score texts, as --among does"
    REVISION = "choose a model's revision"
    ADAPTER = "load an adapter"
    DROP_OLDEST = "leave out old turns to fit the context"
    TOKEN_LABELS = "spell out token ids"


@dataclass(frozen=True)
class Capabilities:
    """What a back end can do. A feature that is not listed is refused, so a new one is never ignored."""

    features: frozenset[Feature]
    refusals: Mapping[Feature, ChatError] = field(default_factory=dict)  # better words than the general refusal

    def require(self, feature: Feature) -> None:
        """Raise ChatError unless the back end has the feature."""
        if feature not in self.features:
            refusal = self.refusals.get(feature) or ChatError(f"This back end cannot {feature.value}.")
            raise type(refusal)(str(refusal))


class Backend(Protocol):
    """Turns requests into events. Any thread may call it."""

    @property
    def capabilities(self) -> Capabilities: ...

    def submit(self, request: Request, emit: Emit) -> Cancel:
        """Start a request and return without waiting for it.

        `emit` gets the request's events in order, from any thread, and last of all exactly one Ending. The
        result cancels the request. Calling it after the ending, or twice, does nothing.
        """


@dataclass(frozen=True)
class EngineSettings:
    cache_bytes: int | None = None  # None takes a share of the device's memory
    disk_cache_bytes: int = 4 * 10**9  # 0 keeps nothing on disk
    max_batch: int = 32
    trust_remote_code: bool = False
    drafts: bool = True
    wire_memory: bool = False


@dataclass(frozen=True)
class ModelStatus:
    name: str
    weight_bytes: int
    precision: str
    batches: bool  # if not, its requests take turns at batch size 1
    reuse: str  # how its cache goes back to an earlier token
    runner: str
    runner_reason: str  # why it has that runner


@dataclass(frozen=True)
class ServerStatus:
    base_url: str
    kind: str  # such as "Ollama"; empty until it has answered
    requests: int  # those that have yet to end


@dataclass(frozen=True)
class Status:
    backend: str = "not started"
    models: tuple[ModelStatus, ...] = ()
    running: int = 0
    waiting: int = 0
    cache_bytes: int = 0  # of stored prefixes and running requests together
    budget_bytes: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    notice: str = ""
    disk_cache_bytes: int = 0  # of all processes that share the folder
    disk_budget_bytes: int = 0
    disk_folder: str | None = None  # None if nothing is kept on disk
    servers: tuple[ServerStatus, ...] = ()  # those that this process has asked

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


@dataclass(frozen=True)
class ModelIdentity:
    """Equal for two models only if they give the same reply to the same request."""

    digest: str
    prints_date: bool  # whether its chat template does
    lasts: bool = True  # whether the digest also holds in other processes
    revision: str | None = None  # its commit on the Hub


class LocalBackend(Backend, Protocol):
    """A back end that holds models in this process."""

    @property
    def default_model(self) -> str: ...

    def token_labels(self, model: ModelSpec, ids: list[int]) -> list[str]:
        """Each token's text, for people to read. Waits for the tokenizer to load."""

    def identify(self, model: ModelSpec) -> ModelIdentity | None:
        """Without loading it. None if it has yet to be downloaded."""

    def configure(self, settings: EngineSettings) -> None: ...

    def status(self) -> Status: ...

    def unload(self, name: str | None) -> bool:
        """Cancel a model's requests and free it, or every model. Returns whether one was loaded."""

    def forget(self) -> int:
        """Delete the prompts that are cached on disk. Returns the bytes that they took."""

    def close(self) -> None:
        """Cancel every request and end every thread."""
