"""A model's own chat template: messages in, token ids out."""

import functools
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.text.prompt_encoder import MARKS, PromptEncoder
from mlx_notebook.engine.text.renderer import SEAM, UNDATED, Arguments, Renderer, arguments_of
from mlx_notebook.engine.text.sight import Sight
from mlx_notebook.engine.text.tools.format import ToolFormat, probe_round
from mlx_notebook.engine.text.turn_ends import ANSWER, QUESTION, closing_tokens, end_ids
from mlx_notebook.formatting import find_surrogate
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.messages import Message, to_json
from mlx_notebook.protocol.request import Request
from mlx_notebook.protocol.tools import ToolSpec


class ChatTemplate:
    """Wraps mlx-lm's tokenizer. Only one thread may call it, since a tokenizer is not thread-safe.

    A base model has no template. It then refuses every conversation, and can only continue a text.
    """

    def __init__(self, wrapper: Any, model_name: str, context: int, sight: Sight | None = None) -> None:
        self._name, self._sight = model_name, sight
        self._has_template = wrapper.has_chat_template
        self._tokenizer = wrapper._tokenizer
        self._renderer = renderer = Renderer(wrapper, model_name, sight)
        self.reasoning, self.inlines_reasoning = renderer.reasoning, renderer.inlines_reasoning
        markers = "".join(self.reasoning.markers) if self.reasoning else ""
        closing_ids = closing_tokens(renderer.finished, self._control_tokens_in, markers)
        # The model is expected to write `end` straight after its answer. Any of `end_ids` ends a reply.
        self.end: int | None = closing_ids[0] if closing_ids else self._tokenizer.eos_token_id
        self.end_ids = end_ids(closing_ids, wrapper.eos_token_ids)
        self._encoder = PromptEncoder(self._tokenizer, model_name, context, [*closing_ids, *self._turn_markers()])
        # Some templates refuse an empty answer, yet a reply that was cut before its first word must fit the history.
        if self._render_answer("") is None:
            renderer.shaper.empty_answer = " "
        self.after_answer = self._token_after_an_answer()

    @property
    def tool_format(self) -> ToolFormat:
        return self._renderer.tool_format

    def prompt(self, request: Request) -> list[int]:
        """The conversation's tokens, ready for a reply. Raises ChatError if any message is refused or dropped."""
        if not self._has_template:
            raise ChatError(
                f"{self._name} has no chat template, so it is probably a base model. Use its Instruct version."
            )
        arguments = arguments_of(request)
        try:
            ids = self._render(request.messages, request.tools, arguments)
            self._renderer.check_nothing_dropped(request.messages, request.tools, arguments)
        except ChatError:
            raise
        except Exception as error:
            # The tokenizer's own error for a lone surrogate is a TypeError that does not name the cause.
            if isinstance(error, TypeError) and (found := find_surrogate([*map(to_json, request.messages), arguments])):
                raise ChatError(
                    f"The prompt is not valid Unicode: it has a lone surrogate, at the end of {found!r}. Remove that."
                ) from None
            raise ChatError(
                f'The chat template of {self._name} refuses this conversation: "{one_line(error)}". '
                "Change the messages to suit it, or use another model."
            ) from None
        if not ids:
            raise ChatError(f"The chat template of {self._name} made an empty prompt. Use another model.")
        return list(ids)

    def prompt_of_any_length(self, request: Request) -> list[int]:
        """As `prompt`, but it tokenises the whole even if that is far too long for the model."""
        with self._encoder.any_length():
            return self.prompt(request)

    def plain_prompt(self, text: str) -> list[int]:
        """Tokenise with no template, adding BOS if it is missing. A control token that is spelt becomes that token."""
        self._encoder.refuse_if_far_too_long(text)
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        # Some tokenizers also close a text with an end token, after which the model would start on another.
        framed, bare = (self._tokenizer.encode("a", add_special_tokens=adds) for adds in (True, False))
        opening = framed[: framed.index(bare[0])]
        return ids if ids[: len(opening)] == opening else opening + ids

    def rough_size(self, text: str) -> int:
        """About how many tokens a message's text has. Asking again for the same text costs next to nothing."""
        return self._encoder.rough_size(text)

    def rough_size_of(self, message: Message, request: Request) -> int:
        """As `rough_size`, but with the message's calls and images."""
        texts = [message.text, *(call.name + call.arguments for call in message.calls)]
        arguments = request.options.template_args
        return sum(map(self.rough_size, texts)) + sum(
            self._sight.size(each, arguments) for each in message.images if self._sight
        )

    def branch_points(self, request: Request, prompt: list[int]) -> set[int]:
        """Where likely prompts leave this one: the next turn or step, and an edit of the last message."""
        *earlier, last = request.messages
        futures: list[list[Message]] = [
            [*request.messages, Message.of("assistant", "A"), Message.of("user", "B")],
            [*earlier, Message.of(last.role, "X" if last.text[:1] != "X" else "Y")],
        ]
        if request.tools:
            futures.append([*request.messages, *probe_round(1)])
        points = set()
        for messages in futures:
            try:
                other = self._render(messages, request.tools, arguments_of(request))
            except Exception:
                # A template can refuse with any error. A prompt that it refuses will never need a checkpoint.
                continue
            points.add(common_prefix(prompt, other))
        return points

    def encode_marker(self, marker: str) -> list[int]:
        """Encode text in which control tokens count as control tokens."""
        return self._encode_within(marker, split_special_tokens=False)

    def encode_prefill(self, text: str) -> list[int]:
        """Encode the start of a reply. Reasoning markers become control tokens, and all other text stays text."""
        self._encoder.refuse_if_far_too_long(text)
        markers = self.reasoning.markers if self.reasoning else ()
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        encoded = (self._encode_within(part, part not in markers) for part in parts if part)
        return [id for ids in encoded for id in ids]

    def encode_text(self, text: str) -> list[int]:
        """Encode part of an answer, in which nothing is a control token or a reasoning marker."""
        self._encoder.refuse_if_far_too_long(text)
        ids = self._encode_within(text, split_special_tokens=True)
        if self._renderer.control_tokens.keys().isdisjoint(ids):
            return ids
        # A tokenizer always matches an added token that is not marked as special, unless its spelling is cut.
        cuts = [0, *(match.end() for match in self._renderer.control_text.finditer(text)), len(text)]
        return [id for start, end in pairwise(cuts) for id in self._encode_within(text[start:end], True)]

    @functools.cached_property
    def answer_space(self) -> str:
        """The space with which the model starts an answer, as many on SentencePiece do, or else nothing."""
        answered = self._render_answer("A") or []
        prompt = self._render([Message.of("user", "Q")], (), UNDATED) if answered else []
        spaced = [*prompt, *self.encode_text(" A")]
        return " " if answered[: len(spaced)] == spaced else ""

    def _encode_within(self, text: str, split_special_tokens: bool) -> list[int]:
        """Encode text that continues other text, without the space that some tokenizers add at a text's start."""
        options = {"add_special_tokens": False, "split_special_tokens": split_special_tokens}
        anchor = self._tokenizer.encode("\n", **options)
        ids = self._tokenizer.encode("\n" + text, **options)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self._tokenizer.encode(text, **options)

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSpec], arguments: Arguments) -> list[int]:
        text = self._renderer.marked_text(messages, tools, arguments)
        first, *rest = text.split(SEAM)
        if self._renderer.is_jinja or not (rest or MARKS.search(text)):
            return self._encoder.encode(text)
        self._encoder.refuse_if_far_too_long("".join([first, *rest]))
        later = (id for part in rest for id in self._encode_within(part, split_special_tokens=False))
        return [*self._tokenizer.encode(first, add_special_tokens=False), *later]

    def _render_answer(self, answer: str) -> list[int] | None:
        """A conversation with this answer in its history, or None if the template refuses it."""
        question = Message.of("user", "Q")
        messages = [question, Message.of("assistant", answer), question]
        try:
            return self._render(messages, (), UNDATED)
        except ChatError:
            raise
        except Exception:
            # A template can refuse with any error. If it refuses a real request too, `prompt` reports that.
            return None

    def _token_after_an_answer(self) -> int | None:
        """The token that the template puts after an answer in the history, found by comparing two answers."""
        one, other = self._render_answer("A"), self._render_answer("B")
        after = common_prefix(one[::-1], other[::-1]) if one and other else 0
        return one[-after] if one and after else None

    def _turn_markers(self) -> list[int]:
        """The control tokens that the template writes after a conversation's first question."""
        return self._control_tokens_in(self._renderer.finished([QUESTION, ANSWER]).partition(QUESTION["content"])[2])

    def _control_tokens_in(self, text: str) -> list[int]:
        return [id for id in self.encode_marker(text) if id in self._renderer.control_tokens]
