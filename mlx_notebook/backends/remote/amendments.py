"""Mending a request that a server has refused for a field which the user never asked for, or under another name.

What a server takes often depends on the model, which no table could list.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from mlx_notebook.backends.remote.dialects import Json


class Amendment(NamedTuple):
    refusal: str  # a pattern for the server's words
    apply: Callable[[Json], Json]  # It gives an equal body if it does not apply.


def _without(*names: str) -> Callable[[Json], Json]:
    return lambda body: {key: value for key, value in body.items() if key not in names}


def _without_default(name: str, default: float) -> Callable[[Json], Json]:
    """Any other value is the user's own, and is never dropped."""
    return lambda body: _without(name)(body) if body.get(name) == default else body


def _with_completion_limit(body: Json) -> Json:
    return {"max_completion_tokens" if key == "max_tokens" else key: value for key, value in body.items()}


def _not_strict(body: Json) -> Json:
    """The reply is checked against the schema all the same."""
    if not (format := body.get("response_format")):
        return body
    return body | {"response_format": format | {"json_schema": _without("strict")(format["json_schema"])}}


_AMENDMENTS = (
    Amendment("log.?prob", _without("logprobs", "top_logprobs")),
    Amendment("max_completion_tokens", _with_completion_limit),
    Amendment("stream_options", _without("stream_options")),
    Amendment("top_p", _without_default("top_p", 1)),
    Amendment(r"\bseed\b", _without_default("seed", 0)),
    Amendment("strict|invalid schema", _not_strict),
)


def amendment_for(refusal: str, body: Json) -> Amendment | None:
    fitting = (each for each in _AMENDMENTS if re.search(each.refusal, refusal, re.IGNORECASE))
    return next((each for each in fitting if each.apply(body) != body), None)
