"""Replies in the shapes of OpenAI's completions and chat completions, whole or as chunks."""

import itertools
import math
import secrets
import time
from typing import Any

from mlx_notebook.chat.replies.feed import Feed
from mlx_notebook.protocol.events import Alternative, Finished, Token
from mlx_notebook.protocol.messages import call_to_json
from mlx_notebook.protocol.request import ENDS_AS_ASKED
from mlx_notebook.protocol.result import Json
from mlx_notebook.server.errors import HttpError
from mlx_notebook.server.history import id_for_client
from mlx_notebook.server.parameters import Asked


class Completion:
    """The answer to one HTTP request, which has a feed for each of its choices."""

    def __init__(self, asked: Asked, feeds: list[Feed], name: str) -> None:
        self._asked, self._feeds, self._name = asked, feeds, name
        id = f"{'chatcmpl' if asked.is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._header = {"id": id, "created": int(time.time()), "model": asked.request.model.name}
        self._sent = dict.fromkeys(feeds, (0, 0))  # the pieces of reasoning and of text, for each choice still open
        self._has_begun = False

    def whole(self) -> Json:
        """Call it once every choice has finished."""
        choices = []
        for index, feed in enumerate(self._feeds):
            text, calls = _answer(feed), self._calls(feed)
            message = {"role": "assistant", "content": text or (None if calls else "")}
            message |= _present(reasoning_content="".join(feed.thinking), tool_calls=calls)
            choices.append(self._choice(index, {"message": message} if self._asked.is_chat else {"text": text}, feed))
        return self._envelope("chat.completion", choices) | {"usage": self._usage()}

    def new_chunks(self) -> list[Json]:
        """What has come since the last call. A choice's calls and log probabilities come with its end."""
        choices = []
        for index, feed in enumerate(self._feeds):
            if feed not in self._sent:
                continue
            # This is read first, so that no text can come between it and the end.
            has_finished, (thought, said) = feed.finished, self._sent[feed]
            thinking, text = feed.thinking[thought:], feed.text[said:]
            self._sent[feed] = thought + len(thinking), said + len(text)
            if not (thinking or text or has_finished):
                continue
            delta = _present(
                content="".join(text).removeprefix("" if said else feed.lead), reasoning_content="".join(thinking)
            )
            if has_finished:
                del self._sent[feed]
                delta |= _present(tool_calls=[call | {"index": at} for at, call in enumerate(self._calls(feed))])
            content = {"delta": delta} if self._asked.is_chat else {"text": "".join(text)}
            choices.append(self._choice(index, content, feed if has_finished else None))
        if choices and self._asked.is_chat and not self._has_begun:
            # OpenAI's own client fails unless it first hears of the choices in their order.
            choices[:0] = [self._choice(at, {"delta": {"role": "assistant"}}, None) for at in range(len(self._feeds))]
            self._has_begun = True
        chunks = [self._envelope("chat.completion.chunk", [choice]) for choice in choices]
        if choices and self.is_all_sent and self._asked.streams_usage:
            chunks.append(self._envelope("chat.completion.chunk", []) | {"usage": self._usage()})
        return chunks

    @property
    def is_all_sent(self) -> bool:
        return not self._sent

    def failure(self, error: HttpError) -> Json:
        """The last chunk of a stream that has failed."""
        return error.to_json()

    def reasoning_tokens(self) -> int:
        """How many tokens the first choice wrote up to the end of its reasoning."""
        feed = self._feeds[0]
        thinking, texts = "".join(feed.thinking), [token.text for token in feed.tokens]
        end = max("".join(texts).find(thinking), 0) + len(thinking)
        return sum(start < end for start in itertools.accumulate(map(len, texts[:-1]), initial=0))

    def _envelope(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._header | {"object": chat_kind if self._asked.is_chat else "text_completion", "choices": choices}

    def _choice(self, index: int, content: Json, feed: Feed | None) -> Json:
        """`feed` is given only once the choice has finished."""
        reason = logprobs = None
        if feed and isinstance(ending := feed.ending, Finished):
            reason = "tool_calls" if feed.calls else "stop" if ending.cause in ENDS_AS_ASKED else "length"
            # JSON has no infinity, so a text that was ruled out has null.
            content = content | _present(scores=[each if math.isfinite(each) else None for each in ending.scores])
            logprobs = self._logprobs(feed)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _calls(self, feed: Feed) -> list[Json]:
        name, calls = f"{self._name} {self._feeds.index(feed)}", feed.calls
        allowed = enumerate(calls if self._asked.allows_several_calls else calls[:1])
        return [call_to_json(call) | {"id": id_for_client(name, index)} for index, call in allowed]

    def _usage(self) -> Json:
        count = self._asked.choices
        by_prompt = [self._feeds[first : first + count] for first in range(0, len(self._feeds), count)]
        prompt, written = sum(len(feeds[0].prompt_ids) for feeds in by_prompt), sum(len(f.tokens) for f in self._feeds)
        # Later choices reuse the prompt that the first computed, which was not cached when the request came.
        cached = sum(min(feed.cached_tokens for feed in feeds) for feeds in by_prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _logprobs(self, feed: Feed) -> Json | None:
        if (count := self._asked.top_logprobs) is None:
            return None
        placed = _answer_tokens(feed)
        if self._asked.is_chat:
            content = [_logprob(token) | {"top_logprobs": [*map(_logprob, token.top[:count])]} for _, token in placed]
            return {"content": content}
        prompt_length = len(self._asked.prompts[self._feeds.index(feed) // self._asked.choices].messages[0].text)
        return {
            "tokens": [token.text for _, token in placed],
            "token_logprobs": [token.logprob for _, token in placed],
            "top_logprobs": [{each.text: each.logprob for each in reversed(token.top[:count])} for _, token in placed],
            "text_offset": [prompt_length + at for at, _ in placed],
        }


def _answer(feed: Feed) -> str:
    """The text without its prefill, which the client already has."""
    return "".join(feed.text).removeprefix(feed.lead)


def _answer_tokens(feed: Feed) -> list[tuple[int, Token]]:
    """The tokens of the answer, each with its place in that. Those of reasoning, calls and the end are left out."""
    answer, thinking = _answer(feed), "".join(feed.thinking)
    written = "".join(token.text for token in feed.tokens)
    start = written.find(answer, max(written.find(thinking), 0) + len(thinking))
    if start < 0:
        # Markup was left out of the middle of the answer, so all of the tokens are given.
        start, answer = 0, written
    found, position = [], 0
    for token in feed.tokens:
        # A token that has only part of a character has no text, and takes up the place of that character.
        if answer and position + max(len(token.text), 1) > start and position < start + len(answer):
            found.append((max(position - start, 0), token))
        position += len(token.text)
    return found


def _logprob(token: Token | Alternative) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}


def _present(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value}
