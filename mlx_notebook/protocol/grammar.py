"""What a schema, a regular expression or a list of choices allows, as a grammar for llguidance."""

import functools
import json
import math
import re
import time
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher

from mlx_notebook.protocol.errors import ChatError, one_line
from mlx_notebook.protocol.grammar_trial import TooCostlyError, errors_of
from mlx_notebook.protocol.schema_tree import DEFINITIONS, walk, without_children

# The white space is fixed, because a small model that may choose it can pad a reply for ever.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A regular expression that would be this short with its repetitions written out is cheap, and needs no trial.
_PLAIN_REGEX_CHARACTERS = 2000
# A refusal is kept for a while, or each row of a sweep would repeat the trial. It is not kept for good, because a trial
# can fail merely because the machine was busy.
_REFUSAL_SECONDS = 10
# llguidance's words for these two faults mean nothing to someone who did not call it.
_REWORDED = {
    "oneOf constraints": "the alternatives of its oneOf may overlap, which only anyOf can allow",
    "NoExtension": "no text fits it",
}


def grammar(schema: str | None, regex: str | None, choice: tuple[str, ...]) -> str:
    """The grammar of whichever constraint is given, which is safe to compile.

    Raises ChatError if the constraint is invalid, or too costly to compile.
    """
    outcome, made_at = _dated_outcome(schema, regex, choice)
    if isinstance(outcome, ChatError) and time.monotonic() - made_at > _REFUSAL_SECONDS:
        _dated_outcome.cache_clear()
        outcome, _ = _dated_outcome(schema, regex, choice)
    if isinstance(outcome, ChatError):
        raise ChatError(str(outcome))
    return outcome


@functools.lru_cache(maxsize=64)
def _dated_outcome(schema: str | None, regex: str | None, choice: tuple[str, ...]) -> tuple[str | ChatError, float]:
    return _grammar_or_refusal(schema, regex, choice), time.monotonic()


def _grammar_or_refusal(schema: str | None, regex: str | None, choice: tuple[str, ...]) -> str | ChatError:
    try:
        if schema is not None:
            return _of_schema(schema)
        if regex is not None:
            return _of_regex(regex)
        literals = " | ".join(json.dumps(text, ensure_ascii=False) for text in dict.fromkeys(choice))
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {literals}")
    except ValueError as error:
        return unenforceable(schema, regex, str(error))


def unenforceable(schema: str | None, regex: str | None, cause: str, field: str = "") -> ChatError:
    flag = "--schema" if schema is not None else "--regex" if regex is not None else "--choice"
    cause = next((words for start, words in _REWORDED.items() if cause.startswith(start)), cause)
    place = f" for the field {field!r}" if field else ""
    return ChatError(f"{flag} cannot be enforced{place}: {one_line(ValueError(cause))}. Correct or simplify it.")


def _of_regex(regex: str) -> str:
    source = LLMatcher.grammar_from_regex(regex)
    bounds = re.findall(r"\{\s*([0-9]*)\s*(?:,\s*([0-9]*))?", regex)
    counts = (max(float(least or 1), float(most or 1), 1) for least, most in bounds)
    if len(regex) * math.prod(counts) > _PLAIN_REGEX_CHARACTERS and (error := errors_of([source])[0]):
        raise ValueError(error)
    return source


def _of_schema(schema: str) -> str | ChatError:
    source = LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE)
    if error := errors_of([source])[0]:
        return unenforceable(schema, None, error, _faulty_field(json.loads(schema), error))
    return source


def _faulty_field(root: dict[str, Any], error: str) -> str:
    """The field that gives this error when it is compiled alone, since llguidance does not say where it was."""
    paths: list[str] = []
    sources: list[str] = []
    definitions = {key: root[key] for key in DEFINITIONS if key in root}
    # Whether alternatives overlap depends on all that is in them. Any other fault lies in one schema's own keywords.
    is_overlap = error.startswith("oneOf")
    for path, schema in walk(root):
        if not is_overlap or ("oneOf" in schema and len(paths) < 20):
            paths.append(path)
            part = schema | definitions if is_overlap else without_children(schema)
            sources.append(LLMatcher.grammar_from_json_schema(json.dumps(part), defaults=JSON_STYLE))
    with suppress(TooCostlyError):
        found = [path for path, own in zip(paths, errors_of(sources), strict=True) if own and own in error]
        # An outer oneOf fails too when one inside it does, so there the last is the one to blame.
        return found[-1 if is_overlap else 0] if found else ""
    return ""
