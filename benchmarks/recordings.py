"""What verifying and replaying cost, and what a recording costs in bytes: on disk, in a diff and to write."""

import tempfile
from datetime import date
from pathlib import Path

import psutil
from support import scripted
from support.hub_models import SMOL
from support.kernels import nbval, run_module, scripted_setup, write_notebook

import mlx_notebook as mn
from benchmarks import workloads
from benchmarks.common import ask, forget_caches, medians, report, require, seconds
from mlx_notebook.chat.runtime import default_runtime as runtime
from mlx_notebook.protocol.result import Json
from mlx_notebook.store.recording.entry import to_line
from mlx_notebook.store.recording.file import RecordingFile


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


def handbook(rules: int) -> str:
    """The sweep workload's system prompt, cut to that many rules."""
    return "\n".join(workloads.sweep("Manual B")[0][0]["content"].split("\n")[: 1 + rules])


def tickets(count: int) -> list[str]:
    return [f"Ticket {n} is about {workloads.TOPICS[n % 8]}. Which desk?" for n in range(count)]


def record_sweep(path: Path, system: str, questions: list[str], model: str = SMOL, mode: str = "auto") -> list:
    mn.record(path, mode)
    replies = mn.Session(model, system=system).sweep("{{ question }}", {"question": questions}, max_tokens=8)
    results = [(reply.text, reply.tokens, reply.prompt_ids) for reply in replies]
    mn.record(None)
    return results


def refreshed(path: Path, system: str, questions: list[str]) -> tuple[set[str], set[str]]:
    """Record the sweep and drop all else, as `refresh` would. Returns the entries' lines in formats 1 and 2."""
    record_sweep(path, system, questions)
    file = RecordingFile(path, date.today())

    def is_used(entry: Json) -> bool:
        first, last = (message["content"] for message in entry["request"]["messages"])
        return first == system and last in questions

    used = list(filter(is_used, map(file.read().get, file.read().entries)))
    file.keep_only(used, file.day)
    return set(map(to_line, used)), set(path.read_text().splitlines()[1:])


def kilobytes(lines: set[str]) -> float:
    return sum(len(line.encode()) + 1 for line in lines) / 1000


def sizes(folder: Path) -> None:
    """100 rows of 8 greedy tokens, on 25 rules and on the whole workload's 44. A diff is the lines that differ."""
    questions = tickets(100)
    for rules in (44, 25):
        path, system = folder / f"{rules} rules.jsonl", handbook(rules)
        generated = record_sweep(path, system, questions)
        require(record_sweep(path, system, questions, mode="replay") == generated, "DIFFERENT REPLIES on replay")
        before = refreshed(path, system, questions)
        detail = f"format 1: {kilobytes(before[0]):.0f} kB"
        report(f"100 rows on {rules} rules, kB", path.stat().st_size / 1000, detail, at_most=90)
    questions[50] = questions[50].replace("Which", "What")
    for place, edited in (("one row", system), ("the system prompt", system.replace("Rule 12: a", "Rule 12: any"))):
        after = refreshed(path, edited, questions)
        old, new = (kilobytes(was ^ now) for was, now in zip(before, after, strict=True))
        report(f"The diff for one word in {place}, kB", new, f"format 1: {old:.0f} kB")
        before = after


def bytes_written(folder: Path) -> None:
    """All that the process hands to the system to write, which only Linux counts."""
    if not psutil.LINUX:
        return
    scripted.install(keep_calls=False)
    per_row = {}
    for count in (200, 2000):
        before = psutil.Process().io_counters().write_chars
        record_sweep(folder / f"written {count}.jsonl", handbook(25), tickets(count), model="m")
        per_row[count] = (psutil.Process().io_counters().write_chars - before) / count
    detail = f"{per_row[2000]:.0f} and {per_row[200]:.0f} bytes"
    report("Bytes written for a row among 2,000 / among 200", per_row[2000] / per_row[200], detail, at_most=1.1)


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
        sizes(Path(folder))
        bytes_written(Path(folder))
        replayed_notebook(Path(folder))
        cost_of_an_entry(Path(folder))
