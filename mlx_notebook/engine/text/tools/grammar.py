"""The grammar that holds a step's calls to known names and valid arguments."""

import json
from collections.abc import Sequence

import llguidance

from mlx_notebook.engine.text.tools.lark import Lark, split_at_markers
from mlx_notebook.engine.text.tools.syntax import GAP, CallSyntax
from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.grammar import grammar
from mlx_notebook.protocol.schema_tree import Schema
from mlx_notebook.protocol.tools import ToolSpec


class CallGrammar:
    """Once it is made, any thread may use it."""

    def __init__(
        self,
        syntax: CallSyntax,
        tools: Sequence[ToolSpec],
        tokenizer: llguidance.LLTokenizer,
        marker_ids: dict[str, int],
    ) -> None:
        """`marker_ids` has those of the syntax's markers that are one token."""
        self.marker_tokens = frozenset(marker_ids)
        self._tokenizer = tokenizer
        self._special_ids = {marker: id for marker, id in marker_ids.items() if tokenizer.is_special_token(id)}
        lark = Lark(self._special_ids, frozenset(tokenizer.eos_tokens))
        calls = syntax.grammar(lark, {tool.name: _enforceable(tool) for tool in tools})
        self.knows_arguments = calls is not None  # If not, it holds a call only to its opening marker.
        calls = calls or f"{lark.text(syntax.opening)} (/(?s:.+)/ | <[*]>)*"
        step_end = lark.optional(syntax.step_end) if syntax.step_end in marker_ids else ""
        self._matcher = llguidance.LLMatcher(tokenizer, lark.source(f"{GAP} {calls} {step_end}"), log_level=0)
        if self._matcher.is_error():
            cause = one_line(ValueError(self._matcher.get_error()))
            raise ChatError(f"Calls of these tools cannot be checked ({cause}). Simplify their parameters.")

    def matcher(self) -> llguidance.LLMatcher:
        """A new matcher, before a call's opening."""
        return self._matcher.deep_copy()

    def matcher_after(self, text: str) -> llguidance.LLMatcher | None:
        """A new matcher that has read the start of a call, or None if that start is already outside the grammar."""
        matcher, ids = self.matcher(), []
        for piece in split_at_markers(text, self._special_ids):
            ids += [self._special_ids[piece]] if piece in self._special_ids else self._tokenizer.greedy_tokenize(piece)
        return matcher if self.knows_arguments and matcher.try_consume_tokens(ids) == len(ids) else None


def _enforceable(tool: ToolSpec) -> Schema:
    """The tool's schema, with any value allowed where llguidance refuses. Arguments are validated afterwards anyway."""
    schema: Schema = json.loads(tool.enforced)
    if _compiles(schema):
        return schema
    definitions = {"$defs": schema.pop("$defs", {})}
    properties: Schema = {
        name: own if _compiles(own | definitions) else {} for name, own in schema.get("properties", {}).items()
    }
    return schema | definitions | {"properties": properties}


def _compiles(schema: Schema) -> bool:
    try:
        grammar(json.dumps(schema), None, ())
    except ChatError:
        return False
    return True
