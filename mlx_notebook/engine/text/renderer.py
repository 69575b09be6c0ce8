"""Running a chat template: messages and tools in, text out."""

import copy
import functools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import jinja2

from mlx_notebook.engine.text.reasoning import ReasoningFormat, detect_format
from mlx_notebook.engine.text.shaping import Shaper
from mlx_notebook.engine.text.sight import Sight
from mlx_notebook.engine.text.tools import history
from mlx_notebook.engine.text.tools.format import ToolFormat, detect_tool_format
from mlx_notebook.engine.text.turn_ends import QUESTION
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.messages import Message, Text, ToolCall, ToolResult
from mlx_notebook.protocol.request import Request
from mlx_notebook.protocol.tools import ToolSpec

Arguments = Mapping[str, Any]  # a template's variables
Shaped = list[dict[str, Any]]  # messages as a template takes them
UNDATED: Arguments = {"pinned_date": []}  # These serve for trying a template out.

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
# transformers cannot mark control tokens for a template that is written in Python. There this follows the first
# character of each one that a message spells, and the two sides are encoded apart.
SEAM = uuid.uuid4().hex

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


def arguments_of(request: Request) -> Arguments:
    """Raises ChatError if the user's arguments clash with ours."""
    given = request.options.template_args
    if reserved := given.keys() & (RESERVED_ARGUMENTS | {"tools"} if request.tools else RESERVED_ARGUMENTS):
        raise ChatError(f"--template-arg cannot set {min(reserved)}, which mlx_notebook sets. Remove it.")
    return {**given, "pinned_date": _date_fields(request.today)}


class Renderer:
    """A template may refuse a conversation with an error of any kind, and only `finished` catches those."""

    def __init__(self, wrapper: Any, model_name: str, sight: Sight | None) -> None:
        self._name, self._wrapper, self._sight = model_name, wrapper, sight
        tokenizer = wrapper._tokenizer
        # A few families have a template written in Python and not Jinja, and only mlx-lm's wrapper can call those.
        has_source = wrapper._chat_template is None and tokenizer.chat_template is not None
        source = tokenizer.get_chat_template() if has_source else ""
        self.is_jinja = bool(source)
        self.reasoning: ReasoningFormat | None = detect_format(source, wrapper)
        self.inlines_reasoning = bool(source and self.reasoning and not REASONING_FIELD.search(source))
        preamble = PINNED_DATE
        if self.reasoning and self.inlines_reasoning:
            opening, closing = json.dumps(self.reasoning.open), json.dumps(self.reasoning.close)
            preamble += INLINE_REASONING.replace("OPEN", opening).replace("CLOSE", closing)
        self._source = source and f"{preamble}\n{source}"
        self._text_only = _without_encoding(tokenizer)
        added = tokenizer.added_tokens_decoder.items()
        self.control_tokens = {id: token.content for id, token in added if token.special or token.content[0] in "<["}
        self.shaper = Shaper(bool(self.reasoning), self.inlines_reasoning, list(self.control_tokens.values()))

    @functools.cached_property
    def control_text(self) -> re.Pattern[str]:
        """Matches the first character wherever a text spells a control token."""
        return re.compile(f"(?={'|'.join(map(re.escape, self.control_tokens.values())) or '(?!)'}).")

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        def render(messages: list[Message], tool: ToolSpec) -> str:
            return self.finished(list(map(self.shaper.shape, messages)), tools=[tool.to_json()])

        return detect_tool_format(self._source, self._wrapper, render)

    def marked_text(self, messages: Sequence[Message], tools: Sequence[ToolSpec], arguments: Arguments) -> str:
        """A prompt for a reply, in which each control token that a message spells is marked, to be kept as text."""
        text = self._prompt(*self._with_tools(messages, tools, arguments), marks=True)
        if self._sight and (images := [image for message in messages for image in message.images]):
            return self._sight.expand(text, images, arguments)
        return text

    def finished(self, shaped: Shaped, **arguments: Any) -> str:
        """A conversation's text with no prompt for a further reply, or nothing if the template refuses it."""
        try:
            return self._apply(shaped, {**UNDATED, "add_generation_prompt": False, **arguments}, marks=False)
        except Exception:
            # If it refuses a real request too, that request reports it.
            return ""

    def check_nothing_dropped(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], arguments: Arguments
    ) -> None:
        """Raise ChatError if the template leaves out a message or a tool."""
        messages, arguments = self._with_tools(messages, tools, arguments)
        # Templates trim and rewrite contents, so we render plain stand-ins and look for those.
        probes = [_probe(message, f"probe{number}q") for number, message in enumerate(messages)]
        text = self._prompt(probes, arguments, marks=False)
        shown, drops = set(re.findall(r"probe\d+q", text)), f"The chat template of {self._name} silently drops"
        for number, probe in enumerate(probes, 1):
            if probe.text and probe.text not in shown:
                raise ChatError(
                    f"{drops} message {number} (role {probe.role}). Move or remove that message, or use another model."
                )
        for tool in tools:
            if self.tool_format.shows_tools and tool.name not in text:
                raise ChatError(f"{drops} the tool {tool.name}. Use another model.")

    def _with_tools(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], arguments: Arguments
    ) -> tuple[Sequence[Message], Arguments]:
        """The messages and arguments with which the template shows the tools, and every call and result."""
        if not (tools or any(message.calls or message.result for message in messages)):
            return messages, arguments
        format, system = self.tool_format, {"role": "system", "content": "probe_system"}
        if tools and format.shows_tools:
            arguments = {**arguments, "tools": [self.shaper.with_plain_keys(tool.to_json()) for tool in tools]}
        if self.is_jinja:
            # transformers keeps a marker in a message as text only if the template has that marker somewhere.
            markers = json.dumps(" ".join(format.syntax.markers))
            arguments = {**arguments, "chat_template": f"{{% set tool_markers = {markers} %}}{self._source}"}
        takes_system = system["content"] in self.finished([system, QUESTION])
        return history.for_template(messages, tools, format, _as_our_marker, takes_system), arguments

    def _prompt(self, messages: Sequence[Message], arguments: Arguments, marks: bool) -> str:
        return self._apply(list(map(self.shaper.shape, messages)), {**arguments, "add_generation_prompt": True}, marks)

    def _apply(self, shaped: Shaped, arguments: Arguments, marks: bool) -> str:
        apply = self._apply_jinja if self.is_jinja else self._apply_python
        return apply(shaped, arguments, marks).replace(OUR_MARKER, "")

    def _apply_jinja(self, shaped: Shaped, arguments: Arguments, marks: bool) -> str:
        if self._sight and self._sight.family.reads_only_parts:
            shaped = [each | {"content": _as_parts(each["content"])} for each in shaped]
        options = {"chat_template": self._source, "sanitize_control_tokens": marks, "tokenize": marks, **arguments}
        try:
            return str(self._text_only.apply_chat_template(shaped, return_dict=False, **options))
        except jinja2.TemplateSyntaxError as error:
            raise ChatError(
                f"The chat template of {self._name} does not parse (line {error.lineno - 1}: "
                f"{error.message}). Fix the template, or use another model."
            ) from None

    def _apply_python(self, shaped: Shaped, arguments: Arguments, marks: bool) -> str:
        if marks:
            shaped = [
                {key: self.control_text.sub(lambda match: match[0] + SEAM, text) for key, text in message.items()}
                for message in shaped
            ]
        arguments = {name: value for name, value in arguments.items() if name != "pinned_date"}
        return str(self._wrapper.apply_chat_template(shaped, tokenize=False, **arguments))


def _as_our_marker(marker: str) -> str:
    return marker[0] + OUR_MARKER + marker[1:]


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
