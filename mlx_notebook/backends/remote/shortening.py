"""Finding out that a server answered a shorter prompt than it was sent, or another one. Some do that without a word."""

from dataclasses import replace
from typing import Any

from mlx_notebook.backends.remote.body import body_of
from mlx_notebook.backends.remote.connection import OnBusy
from mlx_notebook.backends.remote.dialects import Dialect
from mlx_notebook.backends.remote.peer import Peer
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.events import Usage
from mlx_notebook.protocol.request import Request

OLLAMA_FINGERPRINT = "fp_ollama"
# A word takes at least one token. The margins allow for the few tokens that span words, and for rough counts.
MIN_TOKENS_A_WORD, MIN_WORDS = 0.8, 200
_OLLAMA_REMEDY = "Start it with a larger OLLAMA_CONTEXT_LENGTH, or shorten the conversation."


def check_prompt_count(request: Request, usage: Usage) -> None:
    """For any server: raise ChatError if it read too few tokens for the prompt's words."""
    # A template may rightly leave out the reasoning in earlier answers.
    words = sum(len(message.text.split()) for message in request.messages if message.role != "assistant")
    read = usage.prompt_tokens and usage.prompt_tokens + (usage.cached_tokens or 0)
    if read and words >= MIN_WORDS and read < MIN_TOKENS_A_WORD * words:
        raise ChatError(
            f"The server shortened the prompt: it read {usage.prompt_tokens:,} tokens, of over {words:,} words. "
            "Give it a longer context, or shorten the conversation."
        )


async def check_ollama(peer: Peer, request: Request, dialect: Dialect, usage: Usage, on_busy: OnBusy) -> None:
    """Ollama drops the oldest messages, then the start of the last, and more of that as the reply fills the context."""
    context = await _context_length(peer, request.model.name, on_busy)
    if context and (usage.prompt_tokens or 0) + (usage.completion_tokens or 1) > context:
        raise ChatError(
            f"Ollama shortened the prompt, since with its reply it does not fit a context of {context:,} tokens. "
            f"{_OLLAMA_REMEDY}"
        )
    messages = request.messages
    if request.options.task == "continue":
        body = {"model": request.model.name, "prompt": messages[0].text, "stream": False, "_debug_render_only": True}
        shown = (await peer.connection.post("../api/generate", body, on_busy)).get("_debug_info", {})
        if shown.get("rendered_template") != messages[0].text:
            raise ChatError(f"Ollama put the chat template of {request.model.name} around the text. Use a base model.")
    oldest = next((at for at, each in enumerate(messages[:-1]) if each.role != "system" and each.text.strip()), None)
    if oldest is None:
        return
    without_oldest = replace(request, messages=messages[:oldest] + messages[oldest + 1 :])
    whole, shorter = [await _rendered(peer, each, dialect, on_busy) for each in (request, without_oldest)]
    if whole == shorter:
        raise ChatError(f"Ollama shortened the prompt, by leaving out its oldest messages. {_OLLAMA_REMEDY}")


async def _context_length(peer: Peer, name: str, on_busy: OnBusy) -> int | None:
    """That of a model which is loaded, as one that has just answered is."""
    loaded = await peer.get_json(f"{peer.connection.url.removesuffix('/v1')}/api/ps", on_busy) or {}
    lengths = {model["name"].lower(): model.get("context_length") for model in loaded.get("models") or ()}
    return lengths.get(name.lower()) or lengths.get(f"{name.lower()}:latest")


async def _rendered(peer: Peer, request: Request, dialect: Dialect, on_busy: OnBusy) -> Any:
    """The prompt that Ollama makes of a request. Asking for it runs no model, and leaves the cache as it was."""
    body = body_of(replace(request, options=replace(request.options, task="count")), dialect)
    body |= {"stream": False, "_debug_render_only": True}
    answer = await peer.connection.post("chat/completions", body, on_busy)
    # A version that does not know this field answers as usual, and the prompt's size then stands for it.
    return answer.get("_debug_info") or answer["usage"]["prompt_tokens"]
