"""Turning one reply's tokens into the text that may be shown."""

import codecs

from mlx_notebook.engine.text.reasoning import ReasoningFormat, ReasoningSplitter
from mlx_notebook.engine.text.tools.splitter import CallSplitter
from mlx_notebook.engine.text.vocabulary import Vocabulary
from mlx_notebook.protocol.stops import StopFilter

# This much of a prompt's end holds any reasoning marker, even one that takes a token for each byte.
PROMPT_END_TOKENS = 48


class Detokenizer:
    """Decodes one reply as it streams, splits off its reasoning and its calls, and watches for stop strings."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: ReasoningFormat | None,
        template_ids: list[int],
        stops: tuple[str, ...],
        shows_special: bool = False,
    ) -> None:
        """With `shows_special`, a special token that does not end the reply is spelt out, and not left out."""
        self._shows_special = shows_special
        self._vocabulary = vocabulary
        self._markers = "".join(format.markers) if format else ""
        # The decoder holds a character back until its last byte comes, so one that is cut off is never shown.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = vocabulary.adds_leading_space
        self.reasoning = ReasoningSplitter(format, vocabulary.text(template_ids[-PROMPT_END_TOKENS:]))
        self.calls: CallSplitter | None = None  # set where the model may call tools
        self.stops = StopFilter(stops)

    def begin(self, prefill: str) -> tuple[str, str]:
        """Take the --prefill text, and return its reasoning and its answer. Stop strings do not apply to it."""
        self._drop_space = self._drop_space and not prefill
        return self.reasoning.feed(prefill)

    def keep_leading_space(self) -> None:
        """Keep a space that starts the reply, where it continues a text or a constraint has counted it."""
        self._drop_space = False

    def drop_leading_space(self) -> None:
        """Leave out a space that starts the reply, where the template writes that space itself."""
        self._drop_space = True

    def add(self, id: int) -> tuple[str, str, str]:
        """Take a token. Returns its own text, and the reasoning and the answer that can now be shown."""
        piece = self._vocabulary.piece(id)
        if id in self._vocabulary.end_ids:
            piece = b""
        elif id in self._vocabulary.special_ids and not self._shows_special:
            piece = piece if self._is_marker(piece.decode()) else b""
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._decoder.decode(piece)
        thinking, answer = self.reasoning.feed(text)
        return text, thinking, self.stops.feed(self.calls.feed(answer) if self.calls else answer)

    def flush(self) -> tuple[str, str]:
        """The reasoning and the answer that were still held back when the reply ended."""
        thinking, answer = self.reasoning.flush()
        if self.calls:
            answer = self.calls.feed(answer) + self.calls.flush()
        return thinking, self.stops.feed(answer) + self.stops.flush()

    def _is_marker(self, token: str) -> bool:
        """Whether a special token means something here, to the reasoning or to a call."""
        if self.reasoning.state != "answer" and token in self._markers:
            return True
        return self.calls is not None and self.reasoning.state != "thinking" and token in self.calls.markers
