"""Compiling a JSON Schema, a regular expression or a list of choices against a tokenizer, with llguidance."""

import functools
from typing import Any

import llguidance
import llguidance.hf

from mlx_notebook.engine.text.tools.grammar import CallGrammar
from mlx_notebook.engine.text.tools.syntax import CallSyntax
from mlx_notebook.protocol.grammar import grammar, unenforceable
from mlx_notebook.protocol.request import Options
from mlx_notebook.protocol.tools import ToolSpec


class Grammars:
    """One model's compiled grammars."""

    def __init__(self, tokenizer: Any, end_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._end_ids = sorted(end_ids)
        self.compile = functools.lru_cache(maxsize=64)(self._compile)
        self.for_calls = functools.lru_cache(maxsize=64)(self._for_calls)

    def matcher(self, options: Options) -> llguidance.LLMatcher:
        """A new matcher at the start of the options' grammar. Raises ChatError if that cannot be enforced."""
        return self.compile(options.enforced_schema or options.schema, options.regex, options.choice).deep_copy()

    @functools.cached_property
    def _token_index(self) -> llguidance.LLTokenizer:
        """Built at the first constraint, since it is slow to build and most requests have none."""
        return llguidance.hf.from_tokenizer(self._tokenizer, eos_token=self._end_ids)

    def _for_calls(self, syntax: CallSyntax, tools: tuple[ToolSpec, ...]) -> CallGrammar:
        added = self._tokenizer.get_added_vocab()
        marker_ids = {marker: added[marker] for marker in syntax.markers if marker in added}
        return CallGrammar(syntax, tools, self._token_index, marker_ids)

    def _compile(self, schema: str | None, regex: str | None, choice: tuple[str, ...]) -> llguidance.LLMatcher:
        # The grammar comes first, so that a bad one is refused without waiting for the index.
        source = grammar(schema, regex, choice)
        matcher = llguidance.LLMatcher(self._token_index, source, log_level=0)
        if matcher.is_error():
            raise unenforceable(schema, regex, matcher.get_error())
        return matcher
