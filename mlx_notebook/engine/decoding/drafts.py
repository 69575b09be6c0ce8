"""Guessing a reply's next tokens from text at hand: its previous version, its prompt, itself.

One pass checks a whole guess. Guesses are first followed in silence, and offered only after a run of
right ones, so text that repeats nothing pays for no wasted pass.
"""

KEY_TOKENS = 2
MIN_RUN, MAX_RUN = 3, 32
MIN_DRAFT, MAX_DRAFT = 3, 15


class Drafter:
    def __init__(self, prompt: list[int], previous: tuple[int, ...]) -> None:
        # The previous reply comes last, so that its n-grams win.
        self._sources = [*prompt, *previous]
        self._reply: list[int] = []
        self._places: dict[tuple[int, ...], tuple[list[int], int]] = {
            tuple(self._sources[end - KEY_TOKENS : end]): (self._sources, end)
            for end in range(KEY_TOKENS, len(self._sources))
        }
        self._text, self._at = self._sources, len(prompt)
        self._run = 0
        self._needed = 1 if previous else MIN_RUN

    @property
    def confident(self) -> bool:
        return self._run >= self._needed and self._at < len(self._text)

    def follow(self, reply: list[int]) -> None:
        """Take the reply's tokens that came since the last call."""
        for id in reply:
            self._reply.append(id)
            key = tuple(self._reply[-KEY_TOKENS:])
            if self._at < len(self._text) and self._text[self._at] == id:
                self._at, self._run = self._at + 1, self._run + 1
            else:
                (self._text, self._at), self._run = self._places.get(key, ([], 0)), 0
            self._places.setdefault(key, (self._reply, len(self._reply)))

    @property
    def followed(self) -> int:
        return len(self._reply)

    def propose(self, limit: int) -> list[int]:
        size = min(max(self._run, MIN_DRAFT), MAX_DRAFT, limit) if self.confident else 0
        return self._text[self._at : self._at + size]

    def learn(self, proposed: int, accepted: int) -> None:
        paid = accepted * 4 >= proposed
        self._needed = max(self._needed // 2, 2) if paid else min(max(self._needed * 2, MIN_RUN), MAX_RUN)
