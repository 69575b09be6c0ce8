"""How each kind of server differs from OpenAI's protocol, as one table.

Servers ignore fields that they do not know, so nothing is sent in the hope that it works.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
IN_CONTENT = "content"  # As a place for reasoning, it means a part of the content.


def _fields(*also: str, without: tuple[str, ...] = (), **renamed: str) -> dict[str, str]:
    """The field for each sampling option that a server takes, given how that differs from OpenAI's protocol."""
    usual = ("top_p", "seed", "presence_penalty", "frequency_penalty", *also)
    return {name: name for name in usual if name not in without} | renamed


@dataclass(frozen=True)
class Dialect:
    name: str
    owners: tuple[str, ...] = ()  # It is known by one of these as an `owned_by` in its /models,
    host: str = ""  # or by this address.

    fields: Mapping[str, str] = field(default_factory=_fields)
    # These are sent even where they ask for nothing, because the server would apply its own defaults or the model's.
    always_sent: tuple[str, ...] = ("top_p",)
    no_top_k: int = 0  # its value for a top-k that is off
    max_seed: int = 2**63 - 1
    extra: Json = field(default_factory=dict)  # the fields of every request

    regex: Callable[[str], Json] | None = None
    choice: Callable[[tuple[str, ...]], Json] | None = None
    among: Callable[[tuple[str, ...]], Json] | None = None
    takes_schema: bool = True
    needs_strict_schema: bool = False  # It enforces only a schema whose objects list and require all their fields.
    takes_constraint_with_tools: bool = False
    prefill: Json | None = None  # the fields that have it continue a last message from the assistant
    continues_unasked: bool = False  # It takes any last message from the assistant as a prefill.

    takes_template_args: bool = False
    thinking: tuple[Json, Json] | None = None  # Otherwise, these are the fields for --no-think and for --think.
    past_reasoning: str = ""  # where it takes that of earlier answers

    streams_logprobs: bool = True
    asks_for_usage: bool = True  # whether it takes `stream_options`
    may_drop_tools: bool = False  # It accepts tools that the model's template never shows.
    answers_to_any_name: bool = False
    merges_tokens: bool = False  # For a character of several tokens, it reports only the last.


def _gbnf(texts: tuple[str, ...]) -> Json:
    """A choice in llama.cpp's grammar notation, whose escapes are JSON's without \\b and \\f."""

    def escaped(character: str) -> str:
        return f"\\x{ord(character):02x}" if character < " " else json.dumps(character, ensure_ascii=False)[1:-1]

    return {"grammar": "root ::= " + " | ".join(f'"{"".join(map(escaped, text))}"' for text in texts)}


def _structured(name: str) -> Callable[[Any], Json]:
    return lambda value: {"structured_outputs": {name: value}}


def _effort(when_on: str) -> tuple[Json, Json]:
    return {"reasoning_effort": "none"}, {"reasoning_effort": when_on}


_FILTERS = ("top_k", "min_p", "repetition_penalty")
_SELF_HOSTED: Json = {
    "fields": _fields(*_FILTERS),
    "always_sent": ("top_p", *_FILTERS),
    "takes_template_args": True,
    "past_reasoning": "reasoning_content",
}
_LLAMA_CPP: Json = _SELF_HOSTED | {"fields": _fields("top_k", "min_p", repetition_penalty="repeat_penalty")}
_AS_VLLM: Json = _SELF_HOSTED | {
    "regex": _structured("regex"),
    "choice": _structured("choice"),
    "prefill": {"continue_final_message": True, "add_generation_prompt": False},
}

UNKNOWN = Dialect("a server of unknown kind")
MLX_LM = Dialect("mlx_lm.server", **_SELF_HOSTED, may_drop_tools=True, streams_logprobs=False)
OLLAMA = Dialect("Ollama", thinking=_effort("medium"), past_reasoning="reasoning", continues_unasked=True)
# fmt: off
OPENROUTER = Dialect("OpenRouter", (), "openrouter.ai", fields=_fields(*_FILTERS), always_sent=(),
                     thinking=({"reasoning": {"enabled": False}}, {"reasoning": {"enabled": True}}),
                     past_reasoning="reasoning", needs_strict_schema=True, continues_unasked=True,
                     streams_logprobs=False)
DIALECTS = (
    Dialect("vLLM", ("vllm",), **_AS_VLLM, may_drop_tools=True, no_top_k=-1),
    Dialect("SGLang", ("sglang",), **_SELF_HOSTED, may_drop_tools=True, no_top_k=-1, answers_to_any_name=True,
            regex=lambda regex: {"regex": regex},
            choice=lambda texts: {"regex": f"({'|'.join(map(re.escape, texts))})"},
            prefill={"continue_final_message": True}),
    # It takes a regex only if it was built with llguidance. A build without that aborts when it is sent one.
    Dialect("llama-server", ("llamacpp",), **_LLAMA_CPP, may_drop_tools=True,
            extra={"repeat_last_n": 20}, max_seed=2**32 - 2, choice=_gbnf, prefill={}, continues_unasked=True,
            answers_to_any_name=True, merges_tokens=True),
    Dialect("mlx-notebook serve", ("mlx_notebook",), **_AS_VLLM,
            among=_structured("among"), takes_constraint_with_tools=True),
    OLLAMA,
    Dialect("LM Studio", ("organization_owner",), fields=_fields("top_k", repetition_penalty="repeat_penalty"),
            always_sent=("top_p", "top_k", "repetition_penalty"), past_reasoning="reasoning_content",
            continues_unasked=True, streams_logprobs=False),
    Dialect("OpenAI", ("openai", "openai-internal", "system"), "api.openai.com", always_sent=(),
            thinking=_effort("medium"), needs_strict_schema=True, takes_constraint_with_tools=True),
    OPENROUTER,
    Dialect("DeepSeek", ("deepseek",), "api.deepseek.com", fields=_fields(without=("seed",)), always_sent=(),
            thinking=({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}),
            past_reasoning="reasoning_content", takes_schema=False),
    Dialect("Mistral", ("mistralai",), "api.mistral.ai", fields=_fields(seed="random_seed"), always_sent=(),
            thinking=_effort("high"), streams_logprobs=False, asks_for_usage=False),
    Dialect("Gemini", ("google",), "generativelanguage.googleapis.com",
            fields=_fields(without=("seed", "frequency_penalty")), always_sent=(), thinking=_effort("medium"),
            streams_logprobs=False),
)
# fmt: on


def dialect_at(url: str) -> Dialect | None:
    return next((each for each in DIALECTS if each.host and each.host == urlsplit(url).hostname), None)


def dialect_of(models: list[Mapping[str, Any]]) -> Dialect:
    """By a server's list of models. A gateway lists those of several owners, and speaks as none of them."""
    owners = {str(model.get("owned_by")) for model in models}
    if "library" in owners:  # The rest of Ollama's owners are whoever published each model.
        return OLLAMA
    if any("canonical_slug" in model for model in models):
        return OPENROUTER
    return next((each for each in DIALECTS if owners and owners <= set(each.owners)), UNKNOWN)
