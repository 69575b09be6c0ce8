"""Checking a constrained reply on arrival, since some servers ignore a constraint in silence."""

import functools
import json
from collections.abc import Callable
from typing import Any, NoReturn

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from mlx_notebook.formatting import clip
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.grammar import grammar, unenforceable

# Takes an answer and whether it is whole. Raises ChatError unless it fits, or could have grown into one that fits.
Check = Callable[[str, bool], None]


@functools.lru_cache(maxsize=64)
def check_for(schema: str | None, regex: str | None, choice: tuple[str, ...]) -> Check:
    """Raises ChatError for a constraint that the local engine would refuse. That can take a second."""
    source = grammar(schema, regex, choice)
    # A server chooses its own white space and order of properties, so the grammar of a schema is too strict for it.
    start = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema("{}") if schema else source, log_level=0)
    if start.is_error():
        raise unenforceable(schema, regex, start.get_error())
    flag = "--schema" if schema else "--choice" if choice else "--regex"
    # With a registry of its own, the validator fetches no schema that a `$ref` names.
    validator = schema and Draft202012Validator(
        json.loads(schema), registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
    )

    def check(text: str, is_whole: bool) -> None:
        def fail(problem: str) -> NoReturn:
            raise ChatError(
                f"The server did not hold the reply to {flag}: it gave {clip(text, 80)!r}, which {problem}. "
                "Use a server that enforces it, or --base-url local."
            )

        if validator and is_whole:
            try:
                value = json.loads(text, parse_constant=_not_json)
            except (ValueError, RecursionError):
                fail("is not JSON")
            if error := best_match(validator.iter_errors(value)):
                fail(f"does not fit at {error.json_path} ({clip(error.message, 100)})")
            return
        matcher = start.deep_copy()
        fits = matcher.consume_tokens(list((text.strip() if schema else text).encode()))
        if not (fits and (matcher.is_accepting() or not is_whole)):
            fail("is not JSON" if schema else "does not fit")

    return check


def _not_json(name: str) -> Any:
    raise ValueError(name)
