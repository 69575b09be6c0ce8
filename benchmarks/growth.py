"""How the memory and the time of a conversation grow from 200 turns to 2,000, and a cell's time with its notebook."""

import gc
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from IPython.core.interactiveshell import InteractiveShell
from support import scripted
from support.front_end import FrontEnd, Page
from support.kernels import Kernel, scripted_setup
from support.tiny import LLAMA, write_model
from traitlets.config import Config
from transformers import AutoTokenizer

import mlx_notebook as mn
from benchmarks.common import medians, report, require

MODELS: list[str] = []
SHORT, LONG = 200, 2_000
FEW_CELLS, MANY_CELLS = 50, 500
TIMED_TURNS = 15
# Rendering and attention both go through the whole history, so one turn may cost more in proportion to it.
IN_PROPORTION = LONG / SHORT
CELL_TIME_RATIO = 2


def question(number: int) -> str:
    return f"What comes after {number}?"


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def memory_of_a_session() -> None:
    """What Python still holds after the turns. The engine is scripted, so this leaves out keys and values."""
    scripted.install(keep_calls=False)
    session, held = mn.Session("m", system="Be brief."), {}
    tracemalloc.start()
    for number in range(1, LONG + 1):
        assert session.send(question(number)).text
        if number in (SHORT, LONG):
            gc.collect()
            held[number] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    detail = f"{held[LONG] / 1e6:.1f} MB and {held[SHORT] / 1e6:.1f} MB"
    report(
        "Memory of a session, at 2,000 turns / at 200", held[LONG] / held[SHORT], detail, at_most=IN_PROPORTION * 1.1
    )


def time_of_a_turn(folder: Path) -> None:
    """The real engine on a tiny model, whose own passes hide little of what the rest costs."""
    model = write_model(folder, LLAMA | {"max_position_embeddings": 200_000})
    tokenizer, session = AutoTokenizer.from_pretrained(model), mn.Session(model, system="Be brief.")
    turns: list[float] = []
    turn, rendering, resident = {}, {}, {}
    for number in range(1, LONG + 1):
        turns.append(cpu_seconds(lambda: session.send(question(number), max_tokens=2).text))  # noqa: B023
        if number in (1, SHORT, LONG):
            resident[number] = psutil.Process().memory_info().rss / 1e6
            turn[number], messages = statistics.median(turns[-TIMED_TURNS:]), session.messages
            rendering[number] = min(
                cpu_seconds(lambda: tokenizer.apply_chat_template(messages, tokenize=False))  # noqa: B023
                for _ in range(TIMED_TURNS)
            )
    last = session.send("And now?", max_tokens=1)
    whole = tokenizer.apply_chat_template(session.messages[:-1], add_generation_prompt=True, return_dict=False)
    require(last.prompt_ids == whole, "DIFFERENT TOKENS from those of the whole prompt")
    detail = f"{turn[LONG] * 1000:.0f} ms and {turn[SHORT] * 1000:.0f} ms, {len(whole):,} tokens at the end"
    report("CPU time of turn 2,000 / of turn 200", turn[LONG] / turn[SHORT], detail, at_most=IN_PROPORTION)
    detail = f"{rendering[LONG] * 1000:.1f} ms and {rendering[SHORT] * 1000:.1f} ms"
    report("The same for transformers' rendering alone", rendering[LONG] / rendering[SHORT], detail)
    grown = {number: resident[number] - resident[1] for number in (SHORT, LONG)}
    report("Growth of the process by turn 2,000, MB", grown[LONG], f"{grown[SHORT]:.0f} MB by turn 200; KV included")


def time_of_a_cell() -> None:
    """Running the last cell again, as JupyterLab would, in a notebook that is one conversation."""
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    front_end = FrontEnd(shell)
    front_end.run('%load_ext mlx_notebook\n%config ChatMagics.model = "m"')
    scripted.install(keep_calls=False)
    page, cell = Page(front_end), {}
    for number in range(1, MANY_CELLS + 1):
        name = str(number)
        page.sources[name] = f"%%chat\n{question(number)}"
        page.order.append(name)
        page.run(name)
        if number in (FEW_CELLS, MANY_CELLS):
            cell[number] = statistics.median(cpu_seconds(lambda: page.run(name)) for _ in range(TIMED_TURNS))  # noqa: B023
    require(len(mn.sessions["default"].messages) == 2 * MANY_CELLS, "MISSING TURNS in the notebook's session")
    detail = f"{cell[MANY_CELLS] * 1000:.1f} ms and {cell[FEW_CELLS] * 1000:.1f} ms"
    report("CPU time of cell 500 / of cell 50", cell[MANY_CELLS] / cell[FEW_CELLS], detail, at_most=CELL_TIME_RATIO)


def cells_in_a_kernel() -> None:
    """A real kernel, which is sent the order of all the cells with each request, as JupyterLab sends it."""
    kernel, cells, marks = Kernel(), [], {}

    def run(cell: dict[str, Any]) -> None:
        report = {"mlx_notebook": {"version": 1, "document": "n.ipynb", "cells": cells}}
        outputs = kernel.outputs(kernel.send(cell["source"], cell["id"], report))
        cell["outputs"] = [output["metadata"]["mlx_notebook"]["place"] for output in outputs]
        kernel.messages.clear()

    def measure(expression: str) -> float:
        return float(kernel.value(expression))

    try:
        kernel.run(f"{scripted_setup()}\nscripted.install(keep_calls=False)\nimport gc, psutil, time")
        for number in range(1, MANY_CELLS + 1):
            cells.append({"id": str(number), "number": number, "source": f"%%chat\n{question(number)}", "outputs": []})
            if number in (FEW_CELLS - TIMED_TURNS + 1, MANY_CELLS - TIMED_TURNS + 1):
                began = measure("time.process_time()")
            run(cells[-1])
            if number in (FEW_CELLS, MANY_CELLS):
                marks["time", number] = (measure("time.process_time()") - began) / TIMED_TURNS
            if number in (1, FEW_CELLS, MANY_CELLS):
                marks["memory", number] = measure("gc.collect() * 0 + psutil.Process().memory_info().rss / 1e6")
    finally:
        kernel.close()
    few, many = marks["time", FEW_CELLS], marks["time", MANY_CELLS]
    detail = f"{many * 1000:.1f} ms and {few * 1000:.1f} ms"
    report("A kernel's CPU time for a new cell, at 500 / at 50", many / few, detail, at_most=CELL_TIME_RATIO)
    few, many = (marks["memory", number] - marks["memory", 1] for number in (FEW_CELLS, MANY_CELLS))
    detail = f"{many:.1f} MB and {few:.1f} MB, to {marks['memory', MANY_CELLS]:.0f} MB in all"
    report("Growth of a kernel, by 500 cells / by 50", many / few, detail, at_most=IN_PROPORTION * 1.1)


def time_of_adding() -> None:
    def add(count: int) -> None:
        session = mn.Session("m")
        for number in range(count):
            session.add("assistant" if number % 2 else "user", question(number))

    long, short = medians(lambda: cpu_seconds(lambda: add(10_000)), lambda: cpu_seconds(lambda: add(1_000)))
    report("Session.add, 10,000 messages / 1,000", long / short, f"{long:.2f} s and {short:.3f} s", at_most=12)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        time_of_a_turn(Path(folder))
    memory_of_a_session()
    time_of_adding()
    time_of_a_cell()
    cells_in_a_kernel()
