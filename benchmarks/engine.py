"""Reuse, batching, the tuned CPU path, and what the extension costs while it does nothing."""

import statistics
import time

from support.hub_models import SMOL
from support.kernels import run_python

from benchmarks import ours
from benchmarks.common import REPEATS, ask, forget_caches, medians, mlx_lm_model, report, seconds
from benchmarks.workloads import BURST, COLD, FOLLOW_UP

PREFILL = "Count the words. " + "one two three four " * 56
AS_INSTALLED = f"""
import mlx_lm
network, tokenizer = mlx_lm.load({SMOL!r})
for prompt in ("Warm up", {PREFILL!r}):
    ids = tokenizer.apply_chat_template([{{"role": "user", "content": prompt}}], add_generation_prompt=True)
    step = next(mlx_lm.stream_generate(network, tokenizer, ids, max_tokens=1))
print(step.prompt_tps)
"""
LOAD_EXT = """
import sys, IPython
IPython.InteractiveShell.instance().run_line_magic("load_ext", "mlx_notebook")
print(sum(name in sys.modules for name in ("mlx_lm", "transformers")))
"""
ESSAY = "Write a long essay about tides."


def our_prefill_rate() -> float:
    forget_caches()
    reply = ask(PREFILL, max_tokens=1)
    return reply.usage.prompt_tokens / (reply.timing.time_to_first_token or 1)


def one_stream() -> None:
    import IPython
    import mlx_lm
    from IPython.utils.capture import capture_output

    from mlx_notebook.engine.runners.cpu.tuning import tuning

    shell, model = IPython.InteractiveShell.instance(), mlx_lm_model()
    shell.run_cell("%load_ext mlx_notebook\n%config ChatMagics.live = True\n%config ChatMagics.drafts = False")
    prompt = ask(ESSAY, max_tokens=1).prompt_ids

    def through_the_magic() -> float:
        forget_caches()
        with capture_output():
            cell = f"%%chat -m {SMOL} --once --wait --max-tokens 64\n{ESSAY}"
            return seconds(lambda: shell.run_cell(cell).raise_error())

    def stream_generate() -> float:
        with tuning().fast_operations():
            return seconds(lambda: list(mlx_lm.stream_generate(*model, prompt, max_tokens=64)))

    magic, theirs = medians(through_the_magic, stream_generate, repeats=15)
    detail = f"64 tokens in {magic:.2f} s and {theirs:.2f} s"
    report("One live stream, against stream_generate", theirs / magic, detail, at_least=0.97)


def main() -> None:
    report("Of mlx_lm and transformers, imported by %load_ext", int(run_python(LOAD_EXT).stdout), "", at_most=0)
    assert ask("Warm up", max_tokens=2).text

    runs = [ours.chat() for _ in range(REPEATS)]
    cold, warm = (statistics.median(run[name].seconds for run in runs) for name in (COLD, FOLLOW_UP))
    (tokens,) = runs[0][COLD].prompt_tokens
    report(
        f"First token of a follow-up on {tokens:,} tokens, against cold",
        cold / warm,
        f"{warm:.2f} s and {cold:.1f} s",
        25,
    )

    together, apart = medians(lambda: ours.burst()[BURST].seconds, lambda: ours.burst(together=False)[BURST].seconds)
    report("8 seeded requests together, against one by one", apart / together, f"{together:.1f} s and {apart:.1f} s", 3)

    (rate,), installed = medians(our_prefill_rate), float(run_python(AS_INSTALLED).stdout)
    report(
        "Prefill, against mlx-lm as installed", rate / installed, f"{rate:.0f} and {installed:.1f} tokens a second", 10
    )

    one_stream()
    time.sleep(1)
    before = time.process_time()
    time.sleep(3)
    report("Processor use of an idle engine, %", (time.process_time() - before) / 3 * 100, "over 3 s", at_most=0.1)
