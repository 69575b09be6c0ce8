"""What guessing tokens from a cell's last reply, or from the prompt, gains and costs."""

import IPython
from IPython.utils.capture import capture_output
from support.hub_models import SMOL

import mlx_notebook as mn
from benchmarks.common import ask, forget_caches, medians, report, require

PASSAGE = (
    "The harbour opens at six, when the first ferry leaves for the islands. Tickets are sold on the quay, and "
    "bicycles travel free. In winter the timetable is shorter, so check the board before you set out. Dogs must "
    "stay on the lower deck, and the cafe closes ten minutes before arrival."
)
# The first prompt of each pair is run, and then the second is timed in the same cell.
EDITS = [
    ("Explain how tides work.", "Explain how the tides work."),
    (
        "Write a Python function that checks if a number is prime.",
        "Write a Python function that checks whether a number is prime.",
    ),
    (
        "List the planets of the solar system, with one fact each.",
        "List the planets of the solar system, with one fact each!",
    ),
]
REWRITES = [
    f"Repeat this text exactly:\n\n{PASSAGE}",
    f"Fix the spelling in this text:\n\n{PASSAGE.replace('winter', 'wintr').replace('closes', 'closses')}",
]
FRESH = "Write a long essay about bread."


def compare(name: str, before: str | None, prompt: str, at_least: float, flags: str = "", repeats: int = 1) -> None:
    shell, texts = IPython.InteractiveShell.instance(), set()

    def run(text: str) -> mn.Reply:
        cell = f"%%chat -m {SMOL} --once --max-tokens 64 -o reply {flags}\n{text}"
        with capture_output():
            shell.run_cell(cell, cell_id="cell").raise_error()
        return shell.user_ns["reply"]

    def rate(drafts: bool) -> float:
        forget_caches()
        mn.configure(drafts=drafts)
        # Running other code in the cell makes it forget its last reply, which would serve as a draft.
        shell.run_cell("pass", cell_id="cell")
        if before:
            run(before)
        reply = run(prompt)
        texts.add(reply.text)
        return reply.timing.tokens_per_second or 0

    on, off = medians(lambda: rate(True), lambda: rate(False), repeats=repeats)
    require(len(texts) == 1, f"{name}: DIFFERENT TEXT with drafts and without: {sorted(texts)}")
    report(name, on / off, f"{on:.1f} and {off:.1f} tokens a second, same text", at_least)


def main() -> None:
    IPython.InteractiveShell.instance().run_cell("%load_ext mlx_notebook")
    assert ask("Warm up", max_tokens=2).text
    for before, after in EDITS:
        compare(f"Re-run after an edit: {after[:30]}…", before, after, at_least=2)
    for prompt in REWRITES:
        compare(f"Rewrite: {prompt.partition(':')[0]}", None, prompt, at_least=2)
    compare("Text with no matches", None, FRESH, at_least=0.97, flags="--temp 1", repeats=5)
