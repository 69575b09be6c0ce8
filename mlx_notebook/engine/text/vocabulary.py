"""Tokens as bytes, in a table that any thread may read."""

import re
from collections.abc import Iterable
from typing import Any

from mlx_notebook.protocol.errors import ChatError

# Byte-level tokenizers spell each unprintable byte as a code point from 256 up.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF = {256 + index: byte for index, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)}


class Vocabulary:
    def __init__(self, tokenizer: Any, end_ids: Iterable[int], model_size: int | None = None) -> None:
        """`model_size` is how many tokens the weights have, if the config says. The tokenizer may have more."""
        self.end_ids = frozenset(end_ids)
        self._model_size = model_size
        added = tokenizer.added_tokens_decoder
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        names = {id: name for name, id in tokenizer.get_vocab().items()}
        sample = tokenizer.encode("a b", add_special_tokens=False)
        byte_level = any("Ġ" in names[id] for id in sample)
        self._pieces = {
            id: name.encode() if id in added and byte_level else _piece(name, byte_level) for id, name in names.items()
        }
        # SentencePiece puts a space before a text's first word, which is not part of the text.
        self.adds_leading_space = self.text(sample).startswith(" ")

    def check_known(self, ids: Iterable[int], where: str) -> None:
        """Refuse a token that the weights lack. MLX would read past their end, and give nonsense or crash."""
        if self._model_size and (highest := max(ids, default=0)) >= self._model_size:
            raise ChatError(
                f"{where} has the token {self.label(highest)!r} (id {highest:,}), but the model's weights have only "
                f"{self._model_size:,} tokens. Remove that text, or give the model its own tokenizer."
            )

    def piece(self, id: int) -> bytes:
        """A token's bytes. An id that the tokenizer lacks has none: models pad their output layer with such ids."""
        return self._pieces.get(id, b"")

    def label(self, id: int) -> str:
        """One token for people to read. Part of a character shows as its bytes."""
        return self.piece(id).decode(errors="backslashreplace")

    def text(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.piece, ids)).decode(errors="replace")


def _piece(name: str, byte_level: bool) -> bytes:
    if byte_level:
        try:
            return name.translate(_BYTE_OF).encode("latin-1")
        except UnicodeEncodeError:
            return name.encode()
    if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
        return bytes([int(name[3:5], 16)])
    return name.replace("▁", " ").encode()
