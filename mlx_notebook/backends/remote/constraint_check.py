"""Checking a constrained reply on arrival, since some servers ignore a constraint in silence."""

import functools
import json
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NoReturn

from jsonschema import Draft202012Validator
from jsonschema.exceptions import ValidationError, best_match
from jsonschema.validators import extend
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from mlx_notebook.formatting import clip
from mlx_notebook.protocol.errors import ChatError
from mlx_notebook.protocol.grammar import grammar, unenforceable

# Takes an answer and whether it is whole. Raises ChatError unless it fits, or could have grown into one that fits.
Check = Callable[[str, bool], None]


_compiling = threading.Lock()  # The rows of a sweep would otherwise all compile their one constraint at once.


def check_for(schema: str | None, regex: str | None, choice: tuple[str, ...]) -> Check:
    """Raises ChatError for a constraint that the local engine would refuse. That can take a second."""
    with _compiling:
        return _check_for(schema, regex, choice)


@functools.lru_cache(maxsize=64)
def _check_for(schema: str | None, regex: str | None, choice: tuple[str, ...]) -> Check:
    source = grammar(schema, regex, choice)
    # A server chooses its own white space and order of properties, so the grammar of a schema is too strict for it.
    start = _byte_matcher(LLMatcher.grammar_from_json_schema("{}") if schema else source)
    if start.is_error():
        raise unenforceable(schema, regex, start.get_error())
    flag = "--schema" if schema else "--choice" if choice else "--regex"
    validator = _validator(schema) if schema else None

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
        if not _fits(start, text.strip() if schema else text, is_whole):
            fail("is not JSON" if schema else "does not fit")

    return check


def _byte_matcher(source: str) -> LLMatcher:
    return LLMatcher(LLTokenizer("byte"), source, log_level=0)


def _fits(start: LLMatcher, text: str, is_whole: bool = True) -> bool:
    matcher = start.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and (matcher.is_accepting() or not is_whole)


def _validator(schema: str) -> Any:
    kind = extend(Draft202012Validator, {"pattern": _pattern, "multipleOf": _multiple_of})
    # A `$schema` would bring back the standard keywords. With a registry of its own, no `$ref` is fetched.
    root = {key: value for key, value in json.loads(schema).items() if key != "$schema"}
    return kind(root, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Python's `re` lacks some of llguidance's syntax, and can take exponential time on a reply that does not fit."""
    if isinstance(value, str) and not _fits(_matcher_of_pattern(pattern), json.dumps(value, ensure_ascii=False)):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


@functools.lru_cache(maxsize=256)
def _matcher_of_pattern(pattern: str) -> LLMatcher:
    return _byte_matcher(LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern}))


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """In binary floating point, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _not_json(name: str) -> Any:
    raise ValueError(name)
