"""Guessing a reply's next tokens from text at hand: the cell's previous reply, the prompt, and the reply so far.

One pass checks a whole guess, which is called a draft. The drafter first only compares its guesses with the tokens
that are drawn, and offers a draft after a run of right ones, so a reply that repeats nothing wastes no pass.
"""

from itertools import repeat

KEY_TOKENS = 2  # the number of last tokens that are looked up to find a place to copy from
MIN_RUN, MAX_RUN = 3, 32  # the usual and the greatest number of right guesses that must come before a draft
MIN_DRAFT, MAX_DRAFT = 3, 15


class Drafter:
    def __init__(self, prompt: list[int], previous: tuple[int, ...]) -> None:
        # The previous reply comes last, so that it wins where the prompt has the same run of tokens.
        self._sources = [*prompt, *previous]
        self._reply: list[int] = []
        keys = zip(*(self._sources[start:] for start in range(KEY_TOKENS)), strict=False)
        places = zip(repeat(self._sources), range(KEY_TOKENS, len(self._sources)))
        self._places: dict[tuple[int, ...], tuple[list[int], int]] = dict(zip(keys, places, strict=False))
        self._text, self._at = self._sources, len(prompt)  # where the next guess is copied from
        self._run = 0  # right guesses in a row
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
        """How many of the reply's tokens it has been given."""
        return len(self._reply)

    def propose(self, limit: int) -> list[int]:
        """A draft of at most `limit` tokens, which is empty unless the drafter is confident."""
        size = min(max(self._run, MIN_DRAFT), MAX_DRAFT, limit) if self.confident else 0
        return self._text[self._at : self._at + size]

    def learn(self, proposed: int, accepted: int) -> None:
        """Offer drafts sooner after one that paid for its pass, and later after one that did not."""
        paid = accepted * 4 >= proposed
        self._needed = max(self._needed // 2, 2) if paid else min(max(self._needed * 2, MIN_RUN), MAX_RUN)
