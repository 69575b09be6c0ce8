"""A reply's tokens as one short string. They are most of an entry's bytes, and nobody reads them in a diff."""

import base64
import json
import zlib
from itertools import islice, zip_longest
from typing import Any

from mlx_notebook.store.recording.entry import to_line

LOGPROB_STEPS = 100_000  # The engine rounds a log probability to five decimals.


def pack(prompt_tail: list[int], tokens: list[Any]) -> str:
    """The last ids of a prompt and an entry's `tokens`, from which `unpack` gives back equal values.

    The alternatives of all the tokens are stored column by column, because like values compress better together.
    A token that is one of its own alternatives is stored as its index among them.
    """
    chosen = [next((at for at, other in enumerate(top) if other[:3] == own), own) for *own, top in tokens]
    alternatives = [other for *_, top in tokens for other in top]
    columns = zip_longest(*([id, _as_steps(logprob), *more] for id, _, logprob, *more in alternatives))
    numbers = to_line([prompt_tail, chosen, [len(top) for *_, top in tokens], *columns])
    texts = to_line([other[1] for other in alternatives])
    # The flush ends a deflate block, so that digits and letters each get a Huffman code of their own.
    compressor = zlib.compressobj(9, strategy=zlib.Z_FILTERED)
    data = compressor.compress(f"{numbers}\n".encode()) + compressor.flush(zlib.Z_BLOCK)
    return base64.b85encode(data + compressor.compress(texts.encode()) + compressor.flush()).decode()


def unpack(packed: str) -> tuple[list[int], list[Any]]:
    """The arguments that `pack` was given. Raises ValueError or zlib.error if the string is damaged."""
    numbers, texts = map(json.loads, zlib.decompress(base64.b85decode(packed)).split(b"\n"))
    prompt_tail, chosen, counts, *columns = numbers
    rows = (
        [id, text, _from_steps(logprob), *(value for value in more if value is not None)]
        for text, id, logprob, *more in zip(texts, *columns, strict=True)
    )
    tops = [list(islice(rows, count)) for count in counts]
    return prompt_tail, [
        [*(top[own][:3] if isinstance(own, int) else own), top] for own, top in zip(chosen, tops, strict=True)
    ]


def _as_steps(logprob: float) -> int | float:
    """A whole number of steps below zero where that loses nothing, not even the sign of -0.0, and else the float."""
    steps = round(-logprob * LOGPROB_STEPS) if -1000 < logprob <= 0 else 0
    return steps if repr(_from_steps(steps)) == repr(logprob) else float(logprob)


def _from_steps(value: int | float) -> float:
    return -(value / LOGPROB_STEPS) if isinstance(value, int) else value
