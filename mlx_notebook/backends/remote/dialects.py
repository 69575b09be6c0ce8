"""What each kind of server takes beyond OpenAI's own protocol.

Servers ignore fields that they do not know, so nothing is sent in the hope that it works.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlx_notebook.protocol.request import Options

Json = dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    name: str
    # The fields for top_k, min_p and repetition_penalty. They are sent even where they ask for nothing, because a
    # server would otherwise apply its own defaults or the model's.
    sampling: Callable[[Options], Json] | None = None
    regex: Callable[[str], Json] | None = None
    choice: Callable[[tuple[str, ...]], Json] | None = None
    prefill: Json | None = None  # the fields that have it continue a last message from the assistant
    continues_unasked: bool = False  # It takes any last message from the assistant as a prefill.
    takes_template_args: bool = True
    takes_past_reasoning: bool = True
    takes_constraint_with_tools: bool = False
    streams_logprobs: bool = True
    max_seed: int = 2**63 - 1
    may_drop_tools: bool = True  # It accepts tools that the model's template never shows.
    answers_to_any_name: bool = False
    merges_tokens: bool = False  # For a character of several tokens, it reports only the last.


@dataclass
class ServerFacts:
    """What has been learned of one running server."""

    dialect: Dialect
    model_names: tuple[str, ...] = ()
    # It has refused log probabilities for these pairs of a model's name and whether the request had tools.
    without_logprobs: set[tuple[str, bool]] = field(default_factory=set)
    showing_tools: set[str] = field(default_factory=set)  # the models whose prompts are known to hold their tools


def _sampling(options: Options) -> Json:
    return {"top_k": options.top_k, "min_p": options.min_p, "repetition_penalty": options.repetition_penalty}


def _sampling_with_minus_one(options: Options) -> Json:
    return _sampling(options) | {"top_k": options.top_k or -1}


def _llama_sampling(options: Options) -> Json:
    penalty = {"repeat_penalty": options.repetition_penalty, "repeat_last_n": 20}
    return {"top_k": options.top_k, "min_p": options.min_p, **penalty}


def _structured_regex(regex: str) -> Json:
    return {"structured_outputs": {"regex": regex}}


def _structured_choice(texts: tuple[str, ...]) -> Json:
    return {"structured_outputs": {"choice": list(texts)}}


def _gbnf(texts: tuple[str, ...]) -> str:
    """A choice in llama.cpp's grammar notation, whose escapes are JSON's without \\b and \\f."""

    def escaped(character: str) -> str:
        return f"\\x{ord(character):02x}" if character < " " else json.dumps(character, ensure_ascii=False)[1:-1]

    return "root ::= " + " | ".join(f'"{"".join(map(escaped, text))}"' for text in texts)


_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}

UNKNOWN = Dialect(
    "a server of unknown kind", takes_template_args=False, takes_past_reasoning=False, may_drop_tools=False
)
MLX_LM = Dialect("mlx_lm.server", _sampling, streams_logprobs=False)
# The keys are the `owned_by` of each server's /models.
_BY_OWNER = {
    "vllm": Dialect("vLLM", _sampling_with_minus_one, _structured_regex, _structured_choice, _CONTINUE),
    "sglang": Dialect(
        "SGLang",
        _sampling_with_minus_one,
        regex=lambda regex: {"regex": regex},
        choice=lambda texts: {"regex": f"({'|'.join(map(re.escape, texts))})"},
        prefill={"continue_final_message": True},
        answers_to_any_name=True,
    ),
    # It takes a regex only if it was built with llguidance. A build without that aborts when it is sent one.
    "llamacpp": Dialect(
        "llama-server",
        _llama_sampling,
        choice=lambda texts: {"grammar": _gbnf(texts)},
        prefill={},
        continues_unasked=True,
        max_seed=2**32 - 2,
        answers_to_any_name=True,
        merges_tokens=True,
    ),
    "mlx_notebook": Dialect(
        "mlx-notebook serve",
        _sampling,
        _structured_regex,
        _structured_choice,
        _CONTINUE,
        takes_constraint_with_tools=True,
        may_drop_tools=False,
    ),
}


def facts_from(listing: Any) -> ServerFacts:
    """What a server's answer to /models says of it. The answer may be any JSON."""
    models = listing.get("data") if isinstance(listing, Mapping) else None
    models = [model for model in models if isinstance(model, Mapping)] if isinstance(models, list) else []
    dialect = _BY_OWNER.get(str(models[0].get("owned_by")), UNKNOWN) if models else UNKNOWN
    names = [name for model in models for name in (model.get("id"), *(model.get("aliases") or ()))]
    return ServerFacts(dialect, tuple(map(str, names)))
