"""What verifying, replaying and a large recording cost."""

import tempfile
from pathlib import Path

from support import scripted
from support.kernels import nbval, run_module, scripted_setup, write_notebook

import mlx_notebook as mn
from benchmarks.common import ask, forget_caches, medians, report, seconds
from mlx_notebook.chat.runtime import default_runtime as runtime


def verify_against_generate(folder: Path) -> None:
    assert ask("Warm up", max_tokens=2).text
    mn.configure(drafts=False)
    totals = {"auto": 0.0, "verify": 0.0}
    for topic in ("tides", "bread", "chess"):
        for mode in totals:
            forget_caches()
            mn.record(folder / "essays.jsonl", mode)
            totals[mode] += seconds(lambda: ask(f"Write a long essay about {topic}.", temp=0.7, max_tokens=128).text)  # noqa: B023
    detail = f"three replies in {totals['verify']:.1f} s and {totals['auto']:.1f} s"
    report("Verifying 128 tokens, against generating them", totals["auto"] / totals["verify"], detail, at_least=7)


def replayed_notebook(folder: Path) -> None:
    scripted.install()
    setup = '%load_ext mlx_notebook\n%config ChatMagics.model = "m"\n%chat record cells.jsonl'
    cells = [f"%%chat s{number // 5}\nReply {number}: {'**some** words ' * 40}" for number in range(49)]
    path = write_notebook(folder / "cells.ipynb", f"{scripted_setup()}\n{setup}", *cells)
    run_module("mlx_notebook", "refresh", path).check_returncode()
    write_notebook(path, setup, *cells)
    run_module("mlx_notebook", "refresh", path).check_returncode()
    empty = write_notebook(folder / "empty.ipynb", *["pass"] * 50)
    full, bare = medians(*(lambda p=p: seconds(lambda: nbval(p).check_returncode()) for p in (path, empty)))
    report("nbval on 50 replayed cells / on 50 empty ones", full / bare, f"{full:.1f} s and {bare:.1f} s", at_most=2)


def cost_of_an_entry(folder: Path) -> None:
    scripted.install(keep_calls=False)

    def each(count: int, mode: str) -> float:
        def run() -> None:
            mn.record(folder / f"{count}.jsonl", mode)
            for number in range(count):
                assert ask(f"Entry {number} " + "word " * 30, model="m").text
            mn.record(None)

        return seconds(run) / count

    for verb, mode in (("Recording", "auto"), ("Replaying", "replay")):
        small, large = each(500, mode), each(5000, mode)
        detail = f"{large * 1000:.2f} ms and {small * 1000:.2f} ms"
        report(f"{verb} an entry among 5,000 / among 500", large / small, detail, at_most=1.25)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        verify_against_generate(Path(folder))
        runtime.record(None, None)
        replayed_notebook(Path(folder))
        cost_of_an_entry(Path(folder))
