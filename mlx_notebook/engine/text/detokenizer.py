"""Turning one reply's tokens into the text that may be shown."""

import codecs

from mlx_notebook.engine.text.reasoning import ReasoningFormat, ReasoningSplitter
from mlx_notebook.engine.text.stops import StopFilter
from mlx_notebook.engine.text.vocabulary import Vocabulary

PROMPT_END_TOKENS = 48  # room for any reasoning marker, even spelt a byte a token


class Transcript:
    def __init__(
        self,
        vocabulary: Vocabulary,
        format: ReasoningFormat | None,
        template_ids: list[int],
        stops: tuple[str, ...],
    ) -> None:
        self._vocabulary = vocabulary
        self._markers = "".join(format.markers) if format else ""
        # Holds back a character until its last byte comes. One that never ends is dropped.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = vocabulary.adds_leading_space
        self.reasoning = ReasoningSplitter(format, vocabulary.text(template_ids[-PROMPT_END_TOKENS:]))
        self.stops = StopFilter(stops)

    def begin(self, prefill: str) -> tuple[str, str]:
        """The reasoning and answer in text that the user wrote, which no stop string cuts."""
        self._drop_space = self._drop_space and not prefill
        return self.reasoning.feed(prefill)

    def keep_leading_space(self) -> None:
        self._drop_space = False

    def add(self, id: int) -> tuple[str, str, str]:
        """The token's own text, then the reasoning and the answer that it releases."""
        piece = self._vocabulary.piece(id)
        if id in self._vocabulary.end_ids:
            piece = b""
        elif id in self._vocabulary.special_ids:
            is_marker = self.reasoning.state != "answer" and piece.decode() in self._markers
            piece = piece if is_marker else b""
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._decoder.decode(piece)
        thinking, answer = self.reasoning.feed(text)
        return text, thinking, self.stops.feed(answer)

    def flush(self) -> tuple[str, str]:
        thinking, answer = self.reasoning.flush()
        return thinking, self.stops.feed(answer) + self.stops.flush()
