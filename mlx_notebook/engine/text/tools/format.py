"""Finding out, by trying it, what a chat template does with tools, calls and results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_notebook.engine.text.tools.json_syntaxes import Granite, Harmony, Hermes, Llama, MistralArgs, MistralList
from mlx_notebook.engine.text.tools.keyed_syntaxes import Gemma, Glm, Pythonic, QwenXml
from mlx_notebook.engine.text.tools.syntax import BetweenMarkers, CallSyntax
from mlx_notebook.protocol.messages import Message, Text, ToolCall, ToolResult
from mlx_notebook.protocol.tools import ToolSpec, call_id

# Renders messages as text, with a tool. It gives "" if the template refuses them.
Render = Callable[[list[Message], ToolSpec], str]

_PARAMETERS = '{"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": ["a"]}'
PROBE_TOOL = ToolSpec("probe_tool", "A tool.", _PARAMETERS, _PARAMETERS)
_BY_PARSER = {"json_tools": Hermes, "pythonic": Pythonic, "qwen3_coder": QwenXml, "glm47": Glm, "gemma4": Gemma}
# mlx-lm has no parser for these. Each is known by a text in its template.
_BY_TEXT = {"<|call|>": Harmony, '"parameters": dictionary': Llama, "<|tool_call|>": Granite}


@dataclass(frozen=True)
class ToolFormat:
    syntax: CallSyntax
    # Each of these says whether the template does that by itself. `history.py` makes up for what it does not.
    shows_tools: bool = False  # and their results
    shows_calls: bool = False
    shows_several_calls: bool = True  # in one message
    shows_text_before_call: bool = True
    shows_system_after_result: bool = True


def detect_tool_format(source: str, wrapper: Any, render: Render) -> ToolFormat:
    """Given a template's text and mlx-lm's wrapper of its tokenizer. A template that falls short gets our own."""

    def shown(*messages: Message) -> str:
        return render(list(messages), PROBE_TOOL)

    syntax, question = _own_syntax(source, wrapper), Message.of("user", "Q")
    one_round = shown(question, *probe_round(1))
    if not (syntax and PROBE_TOOL.name in one_round and "probe_result" in one_round):
        return ToolFormat(Hermes())
    if "probe_argument" not in one_round:
        we_can_write_calls = isinstance(syntax, Hermes | Granite | Pythonic)
        return ToolFormat(syntax, shows_tools=True) if we_can_write_calls else ToolFormat(Hermes())
    later = Message.of("assistant", "A"), question
    before_call, is_called, _ = shown(question, *probe_round(1, "probe_text"), *later).partition("probe_argument")
    system = Message.of("system", "probe_system")
    return ToolFormat(
        syntax,
        shows_tools=True,
        shows_calls=True,
        shows_several_calls=shown(question, *probe_round(2)).count("probe_argument") == 2,
        shows_text_before_call=bool(is_called) and "probe_text" in before_call,
        shows_system_after_result=system.text in shown(system, question, *probe_round(1))
        or system.text not in shown(system, question),
    )


def probe_round(count: int, text: str = "") -> list[Message]:
    """A step that makes this many calls, and their results."""
    calls = [ToolCall(call_id(number), PROBE_TOOL.name, '{"a": "probe_argument"}') for number in range(count)]
    results = [Message("tool", (ToolResult(call.id, call.name), Text("probe_result"))) for call in calls]
    return [Message("assistant", (Text(text), *calls)), *results]


def _own_syntax(source: str, wrapper: Any) -> CallSyntax | None:
    if not source:
        return None
    if parser := wrapper.tool_parser:
        name = parser.__module__.rpartition(".")[2]
        known = (MistralArgs if "[ARGS]" in source else MistralList) if name == "mistral" else _BY_PARSER.get(name)
        return known(parser) if known else BetweenMarkers(parser, wrapper.tool_call_start, wrapper.tool_call_end)
    return next((syntax() for text, syntax in _BY_TEXT.items() if text in source), None)
