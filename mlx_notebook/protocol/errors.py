"""The errors that users see."""

import difflib
from collections.abc import Iterable


class ChatError(Exception):
    """Something went wrong. The message says what, and what to do next."""

    def __str__(self) -> str:
        # A message may quote a lone surrogate, and a kernel that cannot encode an error never answers its cell.
        return super().__str__().encode(errors="backslashreplace").decode()

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback, and still fails the cell.
        return [f"{type(self).__name__}: {self}"]


class FaultError(ChatError):
    """The cause lies with this package, the machine, a model's files or a server, and says nothing of the prompt."""


# Users know it only as a ChatError, and nbval compares the name of a saved error.
FaultError.__name__ = ChatError.__name__


class RecordingError(FaultError):
    """A recording is damaged, lacks a request, or no longer agrees with the model."""


class MissingRevisionError(FaultError):
    """The model is on the Hub, but the commit, branch or tag that was asked for is not."""


class ServerLostError(FaultError):
    """No request to a server would succeed now, so the rest of a sweep need not be tried."""


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's error, short enough to quote."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 1] + "…"


def as_chat_error(error: BaseException, doing: str, remedy: str = "Run it again.") -> ChatError:
    """Describe any error as a new ChatError. It has no traceback, whose frames would keep MLX arrays alive."""
    if isinstance(error, ChatError):
        return type(error)(str(error))
    return FaultError(f"{doing} failed ({type(error).__name__}: {one_line(error)}). {remedy}")


def as_fault(error: BaseException, doing: str, remedy: str) -> FaultError:
    """As `as_chat_error`, for work that does not depend on the prompt."""
    described = as_chat_error(error, doing, remedy)
    return described if isinstance(described, FaultError) else FaultError(str(described))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no name is near."""
    close = difflib.get_close_matches(word, list(known), n=3, cutoff=0.65)
    likeness = {name: difflib.SequenceMatcher(None, name, word).ratio() for name in close}
    near = [name for name in close if likeness[name] > likeness[close[0]] - 0.1]
    return f" Did you mean {' or '.join(near)}?" if near else ""
