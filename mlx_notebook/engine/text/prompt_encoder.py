"""Tokenising a rendered conversation: only the turns that are new, and never a text far too long for the model."""

import re
import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mlx_notebook.protocol.errors import ChatError

# transformers puts private-use characters around each control token that a message spells, so that it stays text.
MARKS = re.compile("[\U000f0000-\U0010ffff]")

REMEMBERED_BYTES = 16_000_000
ENTRY_BYTES = 200  # what Python spends on an entry, apart from its text and its ids

# Tokenising takes about 300 bytes for each byte of text, so a longer text than this is first counted in chunks.
ALWAYS_ENCODED_BYTES = 150_000
CHUNK_CHARACTERS = 8_000
# A chunk's edge may cut a word, which then takes a few more tokens than it does whole.
TOKENS_LOST_TO_A_CUT = 16


class PromptEncoder:
    """Gives exactly the ids that tokenising the whole text gives.

    A tokenizer first splits a text at its added tokens, and encodes what lies between them apart. So a text can be
    cut just before one, and the ids of each segment kept for the next prompt that has it.
    """

    def __init__(self, tokenizer: Any, model_name: str, context: int, turn_markers: Iterable[int]) -> None:
        """`turn_markers` are control tokens that each turn has. The first that is safe to cut at is used."""
        self._tokenizer, self._name, self._context = tokenizer, model_name, context
        marker = _safe_marker(tokenizer, turn_markers)
        # The marker comes first in the pattern, as the search for a literal start is many times quicker.
        self._cut = marker and re.compile(f"{re.escape(marker)}(?<!{MARKS.pattern}{re.escape(marker)})")
        self._known: OrderedDict[str, array[int]] = OrderedDict()
        self._known_bytes = 0
        self._refuses_long_texts = True

    def encode(self, text: str) -> list[int]:
        """The ids of a text that a chat template made. Raises ChatError if it is far too long for the model."""
        cuts = [match.start() for match in self._cut.finditer(text)] if self._cut else []
        segments = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        self.refuse_if_far_too_long("".join(segment for segment in segments if segment not in self._known))
        ids = array("I")
        for segment in segments:
            ids += self._ids_of(segment)
        while self._known_bytes > REMEMBERED_BYTES:
            self._known_bytes -= _size(*self._known.popitem(last=False))
        return ids.tolist()

    def rough_size(self, text: str) -> int:
        """About how many tokens a text has. It stops counting at twice the context."""
        tokens = 0
        for start in range(0, len(text), CHUNK_CHARACTERS):
            tokens += len(self._ids_of(MARKS.sub("", text[start : start + CHUNK_CHARACTERS])))
            if tokens > 2 * self._context:
                break
        return tokens

    @contextmanager
    def any_length(self) -> Iterator[None]:
        """Within this block, no text is refused as far too long."""
        self._refuses_long_texts = False
        try:
            yield
        finally:
            self._refuses_long_texts = True

    def refuse_if_far_too_long(self, text: str) -> None:
        """Raise ChatError if a long text's start overflows the context. A shorter text is left to an exact count."""
        is_short = len(text.encode(errors="replace")) <= max(ALWAYS_ENCODED_BYTES, self._context)
        if is_short or not self._refuses_long_texts:
            return
        tokens = 0
        for start in range(0, len(text), CHUNK_CHARACTERS):
            chunk = text[start : start + CHUNK_CHARACTERS]
            tokens += len(self._tokenise(MARKS.sub("", chunk))) - TOKENS_LOST_TO_A_CUT
            if tokens > self._context:
                raise ChatError(
                    f"The prompt is far too long: the context of {self._name} is {self._context} tokens, and "
                    f"{start + len(chunk):,} of the prompt's characters already overflow it. "
                    "Shorten it, or undo or reset the session."
                )

    def _ids_of(self, segment: str) -> "array[int]":
        if (ids := self._known.get(segment)) is None:
            ids = self._known[segment] = array("I", self._tokenise(segment))
            self._known_bytes += _size(segment, ids)
        self._known.move_to_end(segment)
        return ids

    def _tokenise(self, text: str) -> list[int]:
        # Looking for marks goes through all of the added tokens, of which some models have thousands.
        marks = {"sanitize_control_tokens": True} if MARKS.search(text) else {}
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **marks)["input_ids"]


def _size(segment: str, ids: "array[int]") -> int:
    return sys.getsizeof(segment) + len(ids) * ids.itemsize + ENTRY_BYTES


def _safe_marker(tokenizer: Any, ids: Iterable[int]) -> str:
    """The text of the first of these added tokens that is always matched where it stands, whatever is before it."""
    if not tokenizer.is_fast or tokenizer.split_special_tokens:
        return ""
    added, normalizer = tokenizer.added_tokens_decoder, tokenizer.backend_tokenizer.normalizer
    for token in (added[id] for id in ids):
        depends_on_neighbours = token.lstrip or token.single_word or token.content[0].isalnum()
        # A normalised token is looked for only after the text around it has been rewritten as one piece.
        is_rewritten = token.normalized and normalizer is not None and str(normalizer) != "Sequence(normalizers=[])"
        others = (other.content for other in added.values() if other is not token)
        if not (depends_on_neighbours or is_rewritten or _could_overlap(token.content, others)):
            return token.content
    return ""


def _could_overlap(marker: str, others: Iterable[str]) -> bool:
    """Whether the marker's first character could be read as a part of another token, or of an earlier marker."""
    ends = (text[at:] for text in (marker[1:], *others) for at, char in enumerate(text) if char == marker[0])
    return any(end.startswith(marker) or marker.startswith(end) for end in ends)
