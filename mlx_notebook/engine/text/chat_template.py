"""A model's own chat template: messages in, token ids out."""

import copy
import functools
import json
import re
import uuid
from collections.abc import Sequence
from datetime import date
from itertools import pairwise
from typing import Any

import jinja2

from mlx_notebook.engine.kv.prefixes import common_prefix
from mlx_notebook.engine.text.prompt_encoder import MARKS, PromptEncoder
from mlx_notebook.engine.text.reasoning import ReasoningFormat, detect_format
from mlx_notebook.engine.text.shaping import Shaper
from mlx_notebook.engine.text.sight import Sight
from mlx_notebook.engine.text.tools import history
from mlx_notebook.engine.text.tools.format import ToolFormat, detect_tool_format, probe_round
from mlx_notebook.engine.text.turn_ends import ANSWER, QUESTION, closing_tokens, end_ids
from mlx_notebook.formatting import find_surrogate
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.messages import Message, Text, ToolCall, ToolResult, to_json
from mlx_notebook.protocol.request import Request
from mlx_notebook.protocol.tools import ToolSpec

# Templates get the date from strftime_now(). transformers passes them only plain data and no functions, so this macro
# replaces that function with one that prints the request's date.
PINNED_DATE = (
    "{% macro strftime_now(format) %}{% set pinned = namespace(text=format) %}"
    "{% for code, value in pinned_date %}{% set pinned.text = pinned.text.replace(code, value) %}{% endfor %}"
    "{{ pinned.text }}{% endmacro %}"
)
DATE_CODES = [f"%{code}" for code in [*"aAbBcdDeFHIjmMpRSTuwxXyYzZ", "-d", "-m"]]

# This puts past reasoning into a message's content, for templates that have no field for it. The template must write
# the markers itself, because markers that arrive inside a message are encoded as ordinary text.
INLINE_REASONING = (
    "{% set inlined = namespace(all=[]) %}{% for m in messages %}{% set inlined.all = inlined.all + ["
    "dict(dict(tool_calls=m.tool_calls) if m.tool_calls is defined else {}, role=m.role, "
    "content=OPEN ~ m.spacing[0] ~ m.thinking ~ m.spacing[1] ~ CLOSE ~ m.spacing[2]"
    " ~ m.content) if m.spacing is defined else m] %}{% endfor %}{% set messages = inlined.all %}"
)
REASONING_FIELD = re.compile(r"reasoning_content|message\.thinking|message\[.thinking.\]")

# A marker that we write within a message, as around a tool call, has this after its first character until the
# conversation is rendered. transformers would otherwise take it for the user's, and keep it as text.
OUR_MARKER = uuid.uuid4().hex

RESERVED_ARGUMENTS = frozenset(
    [
        "messages",
        "conversation",
        "conversations",
        "chat_template",
        "add_generation_prompt",
        "continue_final_message",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
        "sanitize_control_tokens",
        "pinned_date",
    ]
)


class ChatTemplate:
    """Wraps mlx-lm's tokenizer. Only one thread may call it, since a tokenizer is not thread-safe.

    A base model has no template. It then refuses every conversation, and can only continue a text.
    """

    def __init__(self, wrapper: Any, model_name: str, context: int, sight: Sight | None = None) -> None:
        self._name = model_name
        self._sight = sight
        self._wrapper = wrapper
        self._tokenizer = wrapper._tokenizer
        # A few families have a template written in Python and not Jinja, and only mlx-lm's wrapper can call those.
        is_jinja = wrapper._chat_template is None and self._tokenizer.chat_template is not None
        source = self._tokenizer.get_chat_template() if is_jinja else ""
        self.reasoning: ReasoningFormat | None = detect_format(source, wrapper)
        self.inlines_reasoning = bool(source and self.reasoning and not REASONING_FIELD.search(source))
        preamble = PINNED_DATE
        if self.reasoning and self.inlines_reasoning:
            opening, closing = json.dumps(self.reasoning.open), json.dumps(self.reasoning.close)
            preamble += INLINE_REASONING.replace("OPEN", opening).replace("CLOSE", closing)
        self._source = source and f"{preamble}\n{source}"
        self._renderer = _without_encoding(self._tokenizer)
        markers = "".join(self.reasoning.markers) if self.reasoning else ""
        closing_ids = closing_tokens(self._render_finished, self._control_tokens_in, markers)
        # The model is expected to write `end` straight after its answer. Any of `end_ids` ends a reply.
        self.end: int | None = closing_ids[0] if closing_ids else self._tokenizer.eos_token_id
        self.end_ids = end_ids(closing_ids, wrapper.eos_token_ids)
        self._encoder = PromptEncoder(self._tokenizer, model_name, context, [*closing_ids, *self._turn_markers()])
        self._shaper = Shaper(bool(self.reasoning), self.inlines_reasoning, list(self._control_tokens.values()))
        # Some templates refuse an empty answer, yet a reply that was cut before its first word must fit the history.
        if self._render_answer("") is None:
            self._shaper.empty_answer = " "
        self.after_answer = self._token_after_an_answer()

    def prompt(self, request: Request) -> list[int]:
        """The conversation's tokens, ready for a reply. Raises ChatError if any message is refused or dropped."""
        if not self._wrapper.has_chat_template:
            raise ChatError(
                f"{self._name} has no chat template, so it is probably a base model. Use its Instruct version."
            )
        arguments = self._arguments(request)
        try:
            messages, arguments = self._with_tools(request.messages, request.tools, arguments)
            ids = self._render(messages, arguments, tokenize=True)
            self._check_nothing_dropped(messages, arguments)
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
                other = self._render(
                    *self._with_tools(messages, request.tools, self._arguments(request)), tokenize=True
                )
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
        if self._control_tokens.keys().isdisjoint(ids):
            return ids
        # A tokenizer always matches an added token that is not marked as special, unless its spelling is cut.
        cuts = [0, *(match.end() for match in self._control_text.finditer(text)), len(text)]
        return [id for start, end in pairwise(cuts) for id in self._encode_within(text[start:end], True)]

    @functools.cached_property
    def answer_space(self) -> str:
        """The space with which the model starts an answer, as many on SentencePiece do, or else nothing."""
        answered = self._render_answer("A") or []
        prompt = self._render([Message.of("user", "Q")], {"pinned_date": []}, tokenize=True) if answered else []
        spaced = [*prompt, *self.encode_text(" A")]
        return " " if answered[: len(spaced)] == spaced else ""

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        def render(messages: list[Message], tools: tuple[ToolSpec, ...]) -> str:
            return self._render_finished(list(map(self._shaper.shape, messages)), tools=[tools[0].to_json()])

        return detect_tool_format(self._source, self._wrapper, render)

    def _with_tools(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], arguments: dict[str, Any]
    ) -> tuple[Sequence[Message], dict[str, Any]]:
        """The messages and arguments with which the template shows the tools, and every call and result."""
        if not (tools or any(message.calls or message.result for message in messages)):
            return messages, arguments
        if tools and "tools" in arguments:
            raise ChatError("--template-arg cannot set tools in a session that has its own. Remove one of the two.")
        format, system = self.tool_format, {"role": "system", "content": "probe_system"}
        if tools and format.shows_tools:
            arguments = arguments | {"tools": [self._shaper.with_plain_keys(tool.to_json()) for tool in tools]}
        # transformers keeps a marker in a message as text only if the template has that marker somewhere.
        markers = json.dumps(" ".join(format.syntax.markers))
        arguments = arguments | {"chat_template": f"{{% set tool_markers = {markers} %}}{self._source}"}
        takes_system = system["content"] in self._render_finished([system, QUESTION])
        rewritten = history.for_template(messages, tools, format, lambda m: m[0] + OUR_MARKER + m[1:], takes_system)
        return rewritten, arguments

    def _encode_within(self, text: str, split_special_tokens: bool) -> list[int]:
        """Encode text that continues other text, without the space that some tokenizers add at a text's start."""
        options = {"add_special_tokens": False, "split_special_tokens": split_special_tokens}
        anchor = self._tokenizer.encode("\n", **options)
        ids = self._tokenizer.encode("\n" + text, **options)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self._tokenizer.encode(text, **options)

    def _arguments(self, request: Request) -> dict[str, Any]:
        if reserved := RESERVED_ARGUMENTS & request.options.template_args.keys():
            raise ChatError(f"--template-arg cannot set {min(reserved)}, which mlx_notebook sets. Remove it.")
        return {**request.options.template_args, "pinned_date": _date_fields(request.today)}

    def _render(self, messages: Sequence[Message], arguments: dict[str, Any], tokenize: bool) -> Any:
        shaped, arguments = list(map(self._shaper.shape, messages)), {**arguments, "add_generation_prompt": True}
        if not self._source:
            return self._render_in_python(shaped, arguments, tokenize)
        text = self._render_in_jinja(shaped, arguments, tokenize)
        if self._sight and (images := [image for message in messages for image in message.images]):
            text = self._sight.expand(text, images, arguments)
        return self._encoder.encode(text) if tokenize else text

    def _render_in_jinja(self, shaped: list[dict[str, Any]], arguments: dict[str, Any], marks: bool) -> str:
        """With `marks`, each control token that a message spells is marked, for the encoder to keep as text."""
        if self._sight:
            # Templates for images may read only a list of parts.
            shaped = [each | {"content": _as_parts(each["content"])} for each in shaped]
        try:
            text: str = self._renderer.apply_chat_template(
                shaped,
                return_dict=False,
                sanitize_control_tokens=marks,
                tokenize=marks,
                **{"chat_template": self._source} | arguments,
            )
        except jinja2.TemplateSyntaxError as error:
            raise ChatError(
                f"The chat template of {self._name} does not parse (line {error.lineno - 1}: "
                f"{error.message}). Fix the template, or use another model."
            ) from None
        return text.replace(OUR_MARKER, "")

    def _render_in_python(self, messages: list[dict[str, Any]], arguments: dict[str, Any], tokenize: bool) -> Any:
        """Render with a template written in Python.

        transformers cannot then stop a message from spelling a control token, so we cut each such spelling after
        its first character, and encode the two sides apart.
        """
        seam = uuid.uuid4().hex
        messages = [
            {key: self._control_text.sub(lambda match: match[0] + seam, text) for key, text in message.items()}
            for message in messages
        ]
        arguments = {name: value for name, value in arguments.items() if name not in ("pinned_date", "chat_template")}
        text = self._wrapper.apply_chat_template(messages, tokenize=False, **arguments).replace(OUR_MARKER, "")
        first, *rest = text.split(seam)
        if not tokenize:
            return "".join([first, *rest])
        if not (rest or MARKS.search(text)):
            return self._encoder.encode(text)
        self._encoder.refuse_if_far_too_long(text.replace(seam, ""))
        later = (id for part in rest for id in self._encode_within(part, split_special_tokens=False))
        return [*self._tokenizer.encode(first, add_special_tokens=False), *later]

    @functools.cached_property
    def _control_tokens(self) -> dict[int, str]:
        added = self._tokenizer.added_tokens_decoder.items()
        return {id: token.content for id, token in added if token.special or token.content[0] in "<["}

    @functools.cached_property
    def _control_text(self) -> re.Pattern[str]:
        """Matches the first character wherever a text spells a control token."""
        texts = self._control_tokens.values()
        return re.compile(f"(?={'|'.join(map(re.escape, texts)) or '(?!)'}).")

    def _render_answer(self, answer: str) -> list[int] | None:
        """A conversation with this answer in its history, or None if the template refuses it."""
        question = Message.of("user", "Q")
        messages = [question, Message.of("assistant", answer), question]
        try:
            return self._render(messages, {"pinned_date": []}, tokenize=True)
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

    def _render_finished(self, shaped: list[dict[str, Any]], **arguments: Any) -> str:
        """A conversation's text with no prompt for a further reply, or nothing if the template refuses it."""
        render = self._render_in_jinja if self._source else self._render_in_python
        try:
            return render(shaped, {"pinned_date": [], "add_generation_prompt": False, **arguments}, False)
        except Exception:
            # A template can refuse with any error. If it refuses a real request too, `prompt` reports that.
            return ""

    def _turn_markers(self) -> list[int]:
        """The control tokens that the template writes after a conversation's first question."""
        return self._control_tokens_in(self._render_finished([QUESTION, ANSWER]).partition(QUESTION["content"])[2])

    def _control_tokens_in(self, text: str) -> list[int]:
        return [id for id in self.encode_marker(text) if id in self._control_tokens]

    def _check_nothing_dropped(self, messages: Sequence[Message], arguments: dict[str, Any]) -> None:
        # Templates trim and rewrite contents, so we render plain stand-ins and look for those.
        probes = [_probe(message, f"probe{number}q") for number, message in enumerate(messages)]
        text = self._render(probes, arguments, tokenize=False)
        shown = set(re.findall(r"probe\d+q", text))
        if "chat_template" in arguments and self.tool_format.shows_tools:
            for name in (tool["function"]["name"] for tool in arguments.get("tools", ())):
                if name not in text:
                    raise ChatError(
                        f"The chat template of {self._name} silently drops the tool {name}. Use another model."
                    )
        for number, probe in enumerate(probes, 1):
            if probe.text and probe.text not in shown:
                raise ChatError(
                    f"The chat template of {self._name} silently drops message {number} "
                    f"(role {probe.role}). Move or remove that message, or use another model."
                )


def _probe(message: Message, text: str) -> Message:
    """The message with other text, and with its calls or the call that it answers."""
    tool_parts = [part for part in message.parts if isinstance(part, ToolCall | ToolResult)]
    return Message(message.role, (Text(text if message.text or not message.calls else ""), *tool_parts))


def _as_parts(content: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without_encoding(tokenizer: Any) -> Any:
    """A view of the tokenizer whose `apply_chat_template` gives the text that it would have encoded.

    That text has marks around the control tokens that messages spell, which `tokenize=False` leaves out.
    """
    view = copy.copy(tokenizer)
    view.__class__ = type("TextOnly", (type(tokenizer),), {"__call__": lambda _, text, **__: {"input_ids": text}})
    return view


def _date_fields(today: date) -> list[list[str]]:
    return [[code, today.strftime(code)] for code in DATE_CODES]
