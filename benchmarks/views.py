"""What rendering costs, and what streaming costs on the wire, in the kernel and in Chromium. The engine is scripted."""

import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from support import needs
from support.kernels import Kernel, scripted_setup
from support.lab import Lab, start_lab

from benchmarks.common import report, require
from mlx_notebook.notebook.views.html_stream import HtmlStream
from mlx_notebook.notebook.views.markdown import render_markdown

MODELS: list[str] = []
TOKENS_A_SECOND = 400
SHAPES = {
    "paragraphs": "' '.join('word' if n % 60 else 'end.\\n\\n**Next**' for n in range(1, {count} + 1))",
    "one code block": "'```python\\n' + 'total = add(total, 1)\\n' * ({count} // 4)",
}
# What a looping model might write: how the text starts, and the piece that it then repeats.
LOOPS = [
    ("", piece) for piece in ("$", "$a ", "$$\n", "\\(", "\\[\n", "[", "[a](", "*", "*a ", "_a ", "|", "`", "`a``")
]
LOOPS += [("|a|b|\n|-|-|\n", "|"), ("|a|b|\n|-|-|\n|", "$a|"), ("", "> "), ("", "- "), ("", "\\boxed{")]
LOOPS += [("```js\n", '"\\'), ("```csharp\n", "a\n"), ("```java\n", "a "), ("```yaml\n", "*"), ("```python\n", "a.")]


def render_streamed(text: str) -> None:
    html = HtmlStream(render_markdown)
    for at in range(0, len(text), 64):
        html.append(text[at : at + 64], last=at + 64 >= len(text))


def looping_text() -> None:
    """Four times the text should take four times as long. Quadratic work would take sixteen."""
    gc.freeze()  # Otherwise a full collection of everything imported lands on whichever text triggers it.

    def seconds(render: Callable[[str], object], start: str, piece: str, length: int) -> float:
        text, runs, began = start + piece * (length // len(piece)), 0, time.process_time()
        while (spent := time.process_time() - began) < 0.2:
            render(text)
            runs += 1
        return spent / runs

    for how, render, size in (("finished", render_markdown, 16_000), ("streamed", render_streamed, 8000)):
        times = {loop: [seconds(render, *loop, length) for length in (size, 4 * size)] for loop in LOOPS}
        ratio, worst = max((long / short, loop) for loop, (short, long) in times.items())
        slowest = max(short for short, _ in times.values())
        detail = f"worst of {len(LOOPS)}: {''.join(worst)!r}; the slowest {size:,} took {slowest:.2f} s"
        report(f"Looping text, {how}: {4 * size:,} characters / {size:,}", ratio, detail, at_most=6)


def stream(lab: Lab, shape: str, count: int, frames: list[int], metrics: Any) -> tuple[int, float, float]:
    """Stream one reply, and return its bytes on the wire, the kernel's seconds and the browser's seconds."""

    def browser_seconds() -> float:
        return next(
            m["value"] for m in metrics.send("Performance.getMetrics")["metrics"] if m["name"] == "TaskDuration"
        )

    lab.run(1, f"import os; text = {SHAPES[shape].format(count=count)}; print({count}, {shape!r}, os.getpid())")
    lab.output(1).get_by_text(f"{count} {shape}").wait_for()
    kernel = psutil.Process(int(lab.output(1).inner_text().split()[-1]))
    frames.clear()
    before = sum(kernel.cpu_times()[:2]), browser_seconds()
    lab.run(2)
    lab.live(2).wait_for()
    lab.final(2)
    return sum(frames), sum(kernel.cpu_times()[:2]) - before[0], browser_seconds() - before[1]


def long_replies(lab: Lab) -> None:
    frames: list[int] = []
    lab.page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: frames.append(len(frame))))
    lab.create("long.ipynb", scripted_setup(1 / TOKENS_A_SECOND), "", "%%chat --seed random\n{{ text }}")
    metrics = lab.page.context.new_cdp_session(lab.page)
    metrics.send("Performance.enable")
    lab.run(0)
    stream(lab, "paragraphs", 500, frames, metrics)
    for shape in SHAPES:
        short, long = (stream(lab, shape, count, frames, metrics) for count in (1000, 10_000))
        detail = f"at {TOKENS_A_SECOND} tokens a second, with the saved output"
        report(f"10,000 tokens, {shape}: MB on the wire", long[0] / 1e6, detail, at_most=1.5)
        for index, where in ((1, "kernel"), (2, "browser")):
            detail = f"{long[index]:.2f} s and {short[index]:.2f} s"
            report(f"10,000 tokens, {shape}: {where} time / 1,000's", long[index] / short[index], detail, at_most=12)


def many_streams(lab: Lab) -> None:
    cells = [f"%%chat s{number}\n{{{{ 'word ' * 3000 }}}}" for number in range(48)]
    lab.create("many.ipynb", scripted_setup(0.01), *cells)
    lab.run_all()
    lab.page.wait_for_function("document.querySelectorAll('.mlxn-stop').length === 48")
    words = [len(lab.final(index).locator(".mlxn-answer").text_content().split()) for index in range(1, 49)]
    trips = lab.log.read_text().count("rate exceeded")
    require(words.count(3000) == 48, f"48 streams at once: DIFFERENT TEXT, with these counts of words: {words}")
    report("48 streams at once: trips of the server's limit", trips, "every reply whole", at_most=0)


def reruns() -> None:
    kernel = Kernel()
    try:
        kernel.run(scripted_setup(1e-4) + "\nengine._keep_calls = False\nimport gc, psutil, mlx_notebook as mn")
        resident = []
        for count in (200, 1000):
            for _ in range(count):
                kernel.run("%%chat --seed random\n{{ 'word ' * 100 }}", cell="cell")
                kernel.until(lambda message: message["msg_type"] == "update_display_data")
                kernel.messages.clear()
            resident.append(int(kernel.value("(gc.collect(), psutil.Process().memory_info().rss)[1]")) / 1e6)
    finally:
        kernel.close()
    detail = f"{resident[1]:.1f} MB and {resident[0]:.1f} MB"
    report("Kernel memory after 1,000 more re-runs / before", resident[1] / resident[0], detail, at_most=1.05)


def main() -> None:
    looping_text()
    with tempfile.TemporaryDirectory() as folder, start_lab(Path(folder), needs.chromium()) as lab:
        long_replies(lab)
        many_streams(lab)
    reruns()
