"""What a back end says about a request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import ToolCall
from mlx_notebook.protocol.request import Cause
from mlx_notebook.protocol.scores import Scores


@dataclass(frozen=True, slots=True)
class Alternative:
    id: int | None
    text: str
    logprob: float


@dataclass(frozen=True, slots=True)
class Token:
    """A generated token. `logprob` is the model's own, before temperature and filters."""

    id: int | None  # None if a server does not report it
    text: str
    logprob: float
    top: tuple[Alternative, ...] = ()


@dataclass(frozen=True)
class Usage:
    """Each count is None where a server does not report it."""

    prompt_tokens: int | None
    cached_tokens: int | None  # the prompt's tokens that came from the cache
    completion_tokens: int | None  # the end token included


UNREPORTED = Usage(None, None, None)


@dataclass(frozen=True)
class Progress:
    """Why there is no text yet."""

    stage: Literal["turn", "download", "load", "queue", "prefill", "score", "tool"]
    detail: str = ""
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Started:
    prompt_ids: Sequence[int] | None  # None from a server, whose counts come in `Counted`
    cached_tokens: int
    cache_note: str  # why reuse ends where it does
    lead: str = ""  # the --prefill text, which precedes the first token
    is_stored: bool = False  # the reply was made earlier, so its speed says nothing of the model


@dataclass(frozen=True, slots=True)
class Delta:
    text: str = ""
    thinking: str = ""
    token: Token | None = None


@dataclass(frozen=True)
class Counted:
    """What a server says that a request used."""

    usage: Usage


@dataclass(frozen=True)
class Called:
    """The tool calls that a reply ends in. They come just before `Finished`, and only once they are whole."""

    calls: tuple[ToolCall, ...]


# A "reused" reply is an earlier run's. An "unchecked" one is a server's, and was replayed in verify mode.
Source = Literal["generated", "reused", "replayed", "verified", "unchecked"]


@dataclass(frozen=True)
class Finished:
    cause: Cause
    revision: str | None = None  # the Hub commit that answered
    spacing: tuple[str, ...] = ()  # as in Reasoning
    margin: float = 0.0  # for a verified reply, the largest margin of any of its tokens or scores
    source: Source = "generated"
    scores: Scores = ()  # one for each text of `among`
    dropped_messages: int = 0  # how many of the conversation's oldest messages were left out of the prompt
    other_model: str | None = None  # what a server answered with, if it has no model of the name that was asked


@dataclass(frozen=True)
class Cancelled:
    note: str


@dataclass(frozen=True)
class Failed:
    error: ChatError


Ending = Finished | Cancelled | Failed
Event = Progress | Notice | Started | Delta | Counted | Called | Ending
