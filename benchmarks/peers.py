"""The reference workloads beside the quickest of some builds of llama-server, with memory and bandwidth."""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from benchmarks import converted, ours, peer_servers
from benchmarks.bandwidth import read_bandwidth
from benchmarks.common import cores, peak_memory, report, require, warn_if_busy
from benchmarks.converted import GGUF_TYPES, file_bytes
from benchmarks.options import chosen_models, option_parser
from benchmarks.our_process import Loaded, Workload, our_process
from benchmarks.peer_search import Trial, best, contenders, search
from benchmarks.peer_servers import Peer, Server, Setting, serving
from benchmarks.workloads import BURST, COLD, FOLLOW_UP, ONE_STREAM, SWEEP, Sizes, Timed

TARGETS = {COLD: 1.5, FOLLOW_UP: 1.5, ONE_STREAM: 1.25, BURST: 1.75, SWEEP: 3.5}
# The smallest model comes first, since later ones try only the settings that did well on it.
USUAL = [*(("SmolLM2-135M", bits) for bits in GGUF_TYPES), ("granite-4.0-350m", 4), ("SmolLM2-1.7B", 4)]
# These are multiples of the checkpoint's size. Loading may hold a tensor twice while it repacks it.
WEIGHTS_TARGET, LOADING_TARGET = 1.5, 2
ONE_SLOT = [Setting(1, "off"), Setting(1, "on")]
EIGHT_SLOTS = [Setting(8, "off"), Setting(8, "on")]


@dataclass(frozen=True)
class Contest:
    """A workload on both sides. Each side's best of `runs` counts.

    `settings` are those of llama-server's that can win, with the likeliest first.
    """

    ours: Workload
    theirs: Callable[[Server, Sizes, dict[str, Timed], float], dict[str, Timed]]
    settings: list[Setting]
    runs: int = 1


# A request that comes alone uses one slot, so more slots cannot make the chat or the stream faster.
CONTESTS = {
    "chat": Contest(ours.chat, peer_servers.chat, ONE_SLOT),
    "stream": Contest(ours.one_stream, peer_servers.one_stream, ONE_SLOT, runs=2),
    "burst": Contest(ours.burst, peer_servers.burst, EIGHT_SLOTS + ONE_SLOT),
    "sweep": Contest(ours.sweep, peer_servers.sweep, ONE_SLOT + EIGHT_SLOTS),
}


@dataclass
class Row:
    """One model at one precision: each side's best run of each measure."""

    model: str
    bits: int
    ours: dict[str, Timed] = field(default_factory=dict)
    theirs: dict[str, Trial] = field(default_factory=dict)
    peak_memory: int = 0  # ours

    @property
    def their_peak_memory(self) -> int:
        return max(trial.peak_memory for trial in self.theirs.values())

    @property
    def title(self) -> str:
        return f"{self.model}, {self.bits} bits"

    def ratio(self, measure: str) -> float:
        return self.theirs[measure].seconds[measure] / self.ours[measure].seconds


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.threads = options, len(cores())
        if not options.ours_only:
            folders = options.llama or [None]
            self.peers = [Peer.at(_find("llama-server", folder)) for folder in folders]
            self.quantize = _find("llama-quantize", folders[0])
            print("".join(f"  {peer.name} is {peer.program}\n" for peer in self.peers), end="")
        self.bandwidth = read_bandwidth(self.threads)
        print(f"  {self.threads} threads, which read memory at {self.bandwidth / 1e9:.1f} GB a second", flush=True)
        # For each peer, precision and workload, the settings that are worth trying on the next model.
        self.contenders: dict[tuple[Peer, int, str], list[Setting]] = {}

    def measure(self, model: str, bits: int) -> Row:
        row = Row(model, bits)
        print(f"\n  {row.title}", flush=True)
        warn_if_busy()
        row.peak_memory = self._time_ours(row)
        if self.options.ours_only:
            return row
        warn_if_busy()
        for name in self.options.workloads:
            self._time_theirs(row, name)
        return row

    def _time_ours(self, row: Row) -> int:
        """Fill in our times, and return our process's peak memory."""
        folder, overhead = converted.for_us(row.model, row.bits), _memory_besides_weights(row.model, self.threads)
        with our_process(folder, self.threads) as process:
            _report_weights(process.loaded, file_bytes(folder), overhead)
            for contest in (CONTESTS[name] for name in self.options.workloads):
                runs = [process.start(contest.ours, self.options.sizes).result() for _ in range(contest.runs)]
                for measure in runs[0]:
                    row.ours[measure] = timed = min((run[measure] for run in runs), key=lambda run: run.seconds)
                    tokens = f"{sum(timed.prompt_tokens):,} tokens in, {sum(timed.completion_tokens):,} out"
                    print(f"      ours: {measure.lower()} {timed.seconds:.3f} s, {tokens}", flush=True)
            peak = peak_memory(process.loaded.pid)
        print(f"      ours: peak memory {peak / 1e6:,.0f} MB")
        if ONE_STREAM in row.ours and (rate := row.ours[ONE_STREAM].tokens_per_second):
            # These models' embeddings are also their output matrix, so a token reads the whole file.
            read = rate * file_bytes(folder)
            detail = f"{rate:.1f} tokens and {read / 1e9:.1f} GB a second"
            report("One stream's reading / memory bandwidth", read / self.bandwidth, detail)
        return peak

    def _time_theirs(self, row: Row, name: str) -> None:
        trials: list[Trial] = []
        for peer in self.peers:
            trials += self._time_peer(peer, row, name, rivals=trials)
        require(bool(trials), f"No peer finished the {name} workload at any setting.")
        for measure in trials[0].seconds:
            row.theirs[measure] = winner = best(trials, measure)
            detail = f"{row.ours[measure].seconds:.3f} s and {winner.seconds[measure]:.3f} s ({winner.setting})"
            report(f"{measure}, against {winner.peer}", row.ratio(measure), detail, at_least=TARGETS[measure])

    def _time_peer(self, peer: Peer, row: Row, name: str, rivals: list[Trial]) -> list[Trial]:
        contest, gguf = CONTESTS[name], converted.for_llama_cpp(row.model, row.bits, self.quantize)

        def attempt(setting: Setting, limit: float) -> Trial:
            with serving(peer, gguf, self.threads, setting) as server:
                times = contest.theirs(server, self.options.sizes, row.ours, limit)
                seconds = {key: timed.seconds for key, timed in times.items()}
                return Trial(setting, seconds, peak_memory(server.pid), peer.name)

        print(f"    {peer.name}, {name}", flush=True)
        settings = self.contenders.get((peer, row.bits, name), contest.settings)
        if self.options.every_setting:
            settings = list(dict.fromkeys(settings + ONE_SLOT + EIGHT_SLOTS))
        # The chat is never abandoned, as a slower cold prompt may still lead to a faster follow-up.
        trials = search(settings, attempt, abandon=name != "chat", rivals=rivals)
        trials += search(contenders(trials)[:1] * (contest.runs - 1), attempt, abandon=False)
        self.contenders[peer, row.bits, name] = contenders(trials) or settings
        return trials


def _find(program: str, folder: str | None) -> str:
    found = shutil.which(program, path=folder)
    require(bool(found), f"{program} is not in {folder or 'PATH'}. Name its folder with --llama, or use --ours-only.")
    return str(found)


@cache
def _memory_besides_weights(model: str, threads: int) -> int:
    """The bytes that Python, the libraries and this model's tokenizer keep resident."""
    with our_process(converted.weightless(model), threads) as process:
        return process.loaded.memory - process.loaded.weight_bytes


def _report_weights(loaded: Loaded, on_disk: int, overhead: int) -> None:
    detail = f"{loaded.weight_bytes / 1e6:,.0f} MB ({loaded.precision}) and {on_disk / 1e6:,.0f} MB"
    report("weight_bytes / the file", loaded.weight_bytes / on_disk, detail, at_most=WEIGHTS_TARGET)
    # The system's count is a check on `weight_bytes`, which is the engine's own.
    resident, peak = loaded.memory - overhead, loaded.peak_memory - overhead
    detail = f"{resident / 1e6:,.0f} MB, above {overhead / 1e6:,.0f} MB for Python, libraries and the tokenizer"
    report("Resident memory after loading / the file", resident / on_disk, detail, at_most=WEIGHTS_TARGET)
    report("Peak memory while loading / the file", peak / on_disk, f"{peak / 1e6:,.0f} MB", at_most=LOADING_TARGET)


def table(rows: list[Row]) -> str:
    """The rows in Markdown. A cell has the ratio, in bold if it misses its target, then our seconds and theirs."""

    def cell(row: Row, measure: str) -> str:
        if measure not in row.theirs:
            return f"{row.ours[measure].seconds:.3g} s"
        ratio = row.ratio(measure)
        marked = f"{ratio:.2f}" if ratio >= TARGETS[measure] else f"**{ratio:.2f}**"
        return f"{marked} ({row.ours[measure].seconds:.3g} s, {row.theirs[measure].seconds[measure]:.3g} s)"

    def memory(row: Row) -> str:
        peaks = [row.peak_memory, *([row.their_peak_memory] if row.theirs else [])]
        return " and ".join(f"{peak / 1e6:,.0f}" for peak in peaks)

    measures = [measure for measure in TARGETS if measure in rows[0].ours]
    lines = [
        ["Model", *measures, "Peak MB"],
        ["---"] * (len(measures) + 2),
        *([row.title, *(cell(row, measure) for measure in measures), memory(row)] for row in rows),
    ]
    if rows[0].theirs:
        lines.append(["Target", *(f"{TARGETS[measure]:g}" for measure in measures), ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments: list[str]) -> None:
    parser = option_parser("peers", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=CONTESTS, default=list(CONTESTS), help="default: all")
    parser.add_argument("--ours-only", action="store_true", help="time mlx_notebook alone")
    parser.add_argument(
        "--llama",
        nargs="+",
        metavar="FOLDER",
        help="where each peer's llama-server is, and the first's llama-quantize; default: PATH",
    )
    parser.add_argument(
        "--every-setting",
        action="store_true",
        help="try all four of llama-server's settings on every workload and model",
    )
    options = parser.parse_args(arguments)
    comparison = Comparison(options)
    rows = [comparison.measure(model, bits) for model, bits in chosen_models(options, USUAL)]
    print(f"\n{table(rows)}")
