"""What more threads gain, and what two processes lose by sharing two cores."""

from pathlib import Path

from benchmarks import converted, ours
from benchmarks.common import cores, report, warn_if_busy
from benchmarks.options import chosen_models, option_parser
from benchmarks.our_process import OurProcess, our_process
from benchmarks.workloads import COLD, ONE_STREAM, Sizes

WORKLOADS = {COLD: ours.chat, ONE_STREAM: ours.one_stream}
JUDGED_FROM = 4
# A few threads use up the memory's bandwidth, so one stream gains less than a prompt does.
SPEED_UPS = {COLD: 3, ONE_STREAM: 1.5}
SHARED_THROUGHPUT = 0.8


def thread_counts(core_count: int) -> list[int]:
    """The powers of two below the number of cores, and that number."""
    return sorted({2**power for power in range(core_count.bit_length())} | {core_count})


def time_together(processes: list[OurProcess], sizes: Sizes) -> dict[str, float]:
    """For each workload, the seconds until all the processes, started together, have done it."""
    times = {}
    for measure, workload in WORKLOADS.items():
        started = [process.start(workload, sizes) for process in processes]
        times[measure] = max(run.result()[measure].seconds for run in started)
    return times


def scaling(model: Path, sizes: Sizes) -> None:
    times = {}
    for threads in thread_counts(len(cores())):
        with our_process(model, threads) as process:
            times[threads] = time_together([process], sizes)
        for measure, took in times[threads].items():
            target = SPEED_UPS[measure] if threads >= JUDGED_FROM else None
            report(f"{measure}, threads: {threads} against 1", times[1][measure] / took, f"{took:.3f} s", target)
    if len(cores()) < JUDGED_FROM:
        print(f"  Scaling is not judged, as that needs {JUDGED_FROM} cores.")


def sharing(model: Path, sizes: Sizes) -> None:
    pair = cores()[:2]
    if len(pair) < 2:
        print("  Sharing is not measured, as that needs 2 cores.")
        return
    with our_process(model, 2, pair) as first:
        alone = time_together([first], sizes)
        with our_process(model, 2, pair) as second:
            together = time_together([first, second], sizes)
    for measure in WORKLOADS:
        throughput = 2 * alone[measure] / together[measure]
        detail = f"{together[measure]:.3f} s for both, {alone[measure]:.3f} s for one"
        report(f"{measure}, 2 processes on 2 cores against 1", throughput, detail, at_least=SHARED_THROUGHPUT)


def main(arguments: list[str]) -> None:
    options = option_parser(
        "threads",
        __doc__,
    ).parse_args(arguments)
    for model, bits in chosen_models(options, [("SmolLM2-135M", 4)]):
        print(f"\n  {model}, {bits} bits", flush=True)
        folder = converted.for_us(model, bits)
        warn_if_busy()
        scaling(folder, options.sizes)
        sharing(folder, options.sizes)
