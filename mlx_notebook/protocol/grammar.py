"""What a schema, a regular expression or a list of choices allows, as a grammar for llguidance."""

import json
from typing import Any

from llguidance import LLMatcher

# The white space is fixed, because a small model that may choose it can pad a reply for ever.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar(schema: str | None, regex: str | None, choice: tuple[str, ...]) -> str:
    """The grammar of whichever constraint is given. Raises ValueError if it is malformed."""
    if schema is not None:
        return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_STYLE)
    if regex is not None:
        return LLMatcher.grammar_from_regex(regex)
    literals = " | ".join(json.dumps(text, ensure_ascii=False) for text in choice)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {literals}")
