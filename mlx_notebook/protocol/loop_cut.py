"""Ending a reply that only repeats itself. Every back end cuts at the same place, however the text arrives."""

from mlx_notebook.protocol.request import Request

REPEATED_CHARACTERS = 8_000
LONGEST_PASSAGE = 4_000
CHARACTERS_BETWEEN_LOOKS = 100


class LoopCut:
    """Passes text on until its last REPEATED_CHARACTERS are an exact repetition of the passage before them."""

    def __init__(self, request: Request) -> None:
        options, recorded = request.options, request.expected
        # A recorded reply must end where it did, and it may be from a release that cut none.
        self._applies = recorded.ends_in_loop if recorded else options.max_tokens is None and not options.constrained
        self._seen = self._since_last_look = ""
        self.has_cut = False

    def feed(self, text: str) -> str:
        if not self._applies:
            return text
        passed = 0
        while passed < len(text) and not self.has_cut:
            piece = text[passed : passed + CHARACTERS_BETWEEN_LOOKS - len(self._since_last_look)]
            self._since_last_look += piece
            passed += len(piece)
            if len(self._since_last_look) == CHARACTERS_BETWEEN_LOOKS:
                self._look()
        return text[:passed]

    def _look(self) -> None:
        seen = self._seen = (self._seen + self._since_last_look)[-(REPEATED_CHARACTERS + LONGEST_PASSAGE) :]
        self._since_last_look = ""
        self.has_cut = seen[-REPEATED_CHARACTERS:] in seen[:-1]
