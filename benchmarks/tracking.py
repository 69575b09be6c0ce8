"""What following the inputs of 200 replies adds to a Python cell, with a table of 100,000 rows in the notebook."""

import statistics
import time

from IPython.core.interactiveshell import InteractiveShell
from support import scripted
from support.front_end import FrontEnd, Page
from traitlets.config import Config

from benchmarks.common import report, require

MODELS: list[str] = []
REPLIES, ROWS, RUNS = 200, 100_000, 15
TABLE = f"""import pandas as pd
df = pd.DataFrame({{
    "text": [f"Ticket {{n}}: my card has not come, and it is two weeks since I asked for it." for n in range({ROWS})],
    "label": ["card", "refund"] * {ROWS // 2},
    "amount": [n / 7 for n in range({ROWS})],
    "day": pd.date_range("2020-01-01", periods={ROWS}, freq="min"),
    "id": range({ROWS}),
}})"""
# Each is timed in a cell at the top, so that every reply is below it. The second figure is its target in ms.
CELLS = {
    "A cell that sets what no reply reads": ("other = {}", 10),
    "A cell that changes what one reply reads": ("topic0 = ['other', {}]", 10),
    "A cell that names the table": ("size = len(df) + {}", 200),
}


def milliseconds(page: Page, source: str) -> float:
    times = []
    for number in range(RUNS):
        page.sources["timed"] = source.format(number)
        request = page.request()
        began = time.process_time()
        require(page.front_end.attempt(page.sources["timed"], "timed", request) is None, "The cell FAILED")
        times.append(time.process_time() - began)
    return statistics.median(times) * 1000


def main() -> None:
    front_end = FrontEnd(InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}})))
    topics = "\n".join(f"topic{number} = ['a topic', {number}]" for number in range(REPLIES))
    page = Page(front_end, table=TABLE, topics=topics, timed="pass")
    page.run_all()
    without = {name: milliseconds(page, source) for name, (source, _) in CELLS.items()}
    front_end.run("%load_ext mlx_notebook")
    scripted.install(keep_calls=False)
    page.sources |= {"timed": "pass", "sweep": "%%chat s --each df.head(5)\n{{ text }}"}
    page.sources |= {str(number): f"%%chat s{number % 10}\n{{{{ topic{number} }}}}" for number in range(REPLIES - 1)}
    page.order = list(page.sources)
    page.run_all()
    for name, (source, target) in CELLS.items():
        added = milliseconds(page, source) - without[name]
        report(f"{name}: added ms", added, f"{without[name]:.1f} ms with no extension", at_most=target)
        require(("Stale" in page.text("0")) == source.startswith("topic0"), "WRONG MARK on the reply that reads it")
        page.run("topics")
