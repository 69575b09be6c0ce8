"""Finding the texts that are most like another, by TF-IDF over pieces of words."""

from collections.abc import Iterable, Iterator

import numpy as np

from mlx_notebook.protocol.errors import ChatError

# Pieces of two and three characters need no spaces between words, and forgive a typing mistake.
PIECE_LENGTHS = (2, 3)
# Machines differ in a score's last bits, and that must not change the order.
DECIMALS = 9
USUALLY_ENOUGH = 32


class TextIndex:
    def __init__(self, texts: Iterable[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer  # The import takes a second.

        self._vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=PIECE_LENGTHS, sublinear_tf=True)
        try:
            self._texts_by_piece = self._vectorizer.fit_transform(texts).T.tocsr()
        except ValueError:
            raise ChatError("nearest compares words, and the examples' messages have none. Remove it.") from None

    def nearest_first(self, text: str) -> Iterator[int]:
        """The place of every text. Of equally like ones, the earlier comes first."""
        distances = -(self._vectorizer.transform([text]) @ self._texts_by_piece).toarray()[0].round(DECIMALS)
        last = min(USUALLY_ENOUGH, len(distances) - 1)
        is_near = distances <= np.partition(distances, last)[last]
        for places in map(np.flatnonzero, (is_near, ~is_near)):  # The far ones are sorted only if they are asked for.
            yield from map(int, places[np.argsort(distances[places], kind="stable")])
