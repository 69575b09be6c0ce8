"""Splitting code into Pygments' tokens, in linear time and without losing a character."""

import functools
from collections.abc import Iterator
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

Lexeme = tuple[Any, str]

# Many lexers take quadratic time or worse on repetitive text, so none is given more than this at once.
WINDOW = 4000


def lex(code: str, language: str) -> Iterator[Lexeme]:
    """Pairs of a kind of token and its text. Joined, the texts are exactly `code`."""
    lexer, at = _lexer(language.lower()), 0
    while at < len(code):
        window = code[at : at + WINDOW]
        lexemes = _lex_window(window, lexer)
        if at + WINDOW < len(code):
            lexemes = _up_to_a_fresh_line(lexemes)
        yield from lexemes
        at += sum(len(text) for _, text in lexemes)


def _lex_window(window: str, lexer: Any) -> list[Lexeme]:
    # Lexers expect a final line break. Without one, those for terminal sessions drop the last line.
    lexemes = [(kind, text) for _, kind, text in lexer.get_tokens_unprocessed(window + "\n") if text] if lexer else []
    if "".join(text for _, text in lexemes) != window + "\n":
        return [(Token.Text, window)]
    kind, text = lexemes.pop()
    return [*lexemes, (kind, text[:-1])]


def _up_to_a_fresh_line(lexemes: list[Lexeme]) -> list[Lexeme]:
    """Cut at the last line break outside a string or a comment, so that the next window starts outside them too."""
    for at in reversed(range(len(lexemes))):
        kind, text = lexemes[at]
        if "\n" in text and kind in Token.Text:
            return [*lexemes[:at], (kind, text[: text.rindex("\n") + 1])]
    return lexemes


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Any:
    try:
        return get_lexer_by_name(language) if language else None
    except ClassNotFound:
        return None
