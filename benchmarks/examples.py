"""Finding the nearest of 100,000 examples. The engine is scripted, so only the search is timed."""

import random

import pandas as pd
from support import scripted
from support.needs import REPOSITORY

import mlx_notebook as mn
from benchmarks.common import report, require, seconds, warn_if_busy

MODELS: list[str] = []
EXAMPLES, ROWS, WORDS = 100_000, 500, 11


def main() -> None:
    warn_if_busy()
    scripted.install(keep_calls=False)
    words, draw = " ".join(pd.read_csv(REPOSITORY / "notebooks" / "tickets.csv").text).split(), random.Random(0)
    train = pd.DataFrame(
        {"text": [" ".join(draw.choices(words, k=WORDS)) for _ in range(EXAMPLES)], "n": range(EXAMPLES)}
    )

    def sweep(rows: int) -> None:
        options = {"examples": train, "answer": "{{ n }}", "shots": 3, "nearest": True}
        frame = (
            mn.Session("m")
            .sweep("{{ text }}!", train[:rows].assign(text=train.text + "?"), **options)
            .to_pandas(details=True)
        )
        require([each[-1][1] for each in frame.examples] == list(map(str, range(rows))), "WRONG EXAMPLES")

    one, many = seconds(lambda: sweep(1)), seconds(lambda: sweep(ROWS))
    report(f"Seconds to index {EXAMPLES:,} examples of {WORDS} words", one, "with scikit-learn's import")
    report(f"A sweep of {ROWS} rows, against one row", many / one, f"{many:.1f} s")
