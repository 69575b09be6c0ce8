"""The reference workloads beside llama-server and mlx_lm.server. Everyone gets their best time.

Each of a peer's settings runs once, and is abandoned when it can no longer be that peer's best.
The best setting then runs again, as we do.
"""

import itertools
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import ours, workloads
from benchmarks.common import ask, report, seconds
from benchmarks.peer_servers import Setting, complete, llama_settings, mlx_lm_settings, serving

PATIENCE = 600
COLD, FOLLOW_UP, BURST, SWEEP = "Cold first token", "Follow-up first token", "Burst of 8", "Sweep of 32"
TARGETS = {
    "llama-server": {FOLLOW_UP: 2, BURST: 1.5, SWEEP: 2.5, COLD: 1 / 1.5},
    "mlx_lm.server": {FOLLOW_UP: 2, BURST: 5, SWEEP: 2, COLD: None},
}
Times = dict[str, float]


def chat(url: str, deadline: float) -> Times:
    messages, answers = workloads.long_chat("Handbook A"), []
    cold = seconds(lambda: answers.append(complete(url, messages, deadline, max_tokens=1)))
    follow_up = workloads.follow_up(messages, answers[0])
    return {COLD: cold, FOLLOW_UP: seconds(lambda: complete(url, follow_up, deadline + PATIENCE, max_tokens=1))}


def together(url: str, deadline: float, calls: list[tuple[workloads.Messages, dict[str, float]]]) -> float:
    with ThreadPoolExecutor(8) as pool:
        return seconds(lambda: list(pool.map(lambda call: complete(url, call[0], deadline, **call[1]), calls)))


def burst(url: str, deadline: float) -> Times:
    calls = [(m, {"max_tokens": 64, "temperature": 0.7, "seed": seed}) for seed, m in enumerate(workloads.burst())]
    return {BURST: together(url, deadline, calls)}


def sweep(url: str, deadline: float) -> Times:
    return {SWEEP: together(url, deadline, [(m, {"max_tokens": 8}) for m in workloads.sweep("Manual B")])}


def best_of(
    settings: list[Setting], name: str, workload: Callable[[str, float], Times]
) -> dict[str, tuple[float, Setting]]:
    best: dict[str, tuple[float, Setting]] = {}

    def attempt(setting: Setting) -> None:
        # A slower cold prompt may still lead to a faster follow-up.
        limit = best[name][0] * (2.5 if name == COLD else 1) if best else PATIENCE
        try:
            with serving(setting) as url:
                times = workload(url, time.monotonic() + limit)
        except TimeoutError:
            print(f"    {setting.peer} {setting.label}: {name} abandoned after {limit:.0f} s", flush=True)
            return
        for measure, took in times.items():
            print(f"    {setting.peer} {setting.label}: {measure} {took:.2f} s", flush=True)
            best[measure] = min(best.get(measure, (took, setting)), (took, setting), key=lambda pair: pair[0])

    for setting in settings:
        attempt(setting)
    if best:
        attempt(best[name][1])
    return best


def our_times() -> Times:
    cold, follow_up, _ = ours.cold_and_follow_up()
    return {COLD: cold, FOLLOW_UP: follow_up, BURST: ours.burst(), SWEEP: ours.sweep()}


def main() -> None:
    assert ask("Warm up", max_tokens=2).text
    runs, theirs = [our_times()], {}
    with tempfile.TemporaryDirectory() as folder:
        everyone = [*llama_settings(Path(folder)), *mlx_lm_settings(Path(folder))]
        for peer, group in itertools.groupby(everyone, key=lambda setting: setting.peer):
            settings = list(group)
            for name, workload in ((COLD, chat), (BURST, burst), (SWEEP, sweep)):
                theirs.setdefault(peer, {}).update(best_of(settings, name, workload))
    runs.append(our_times())
    for measure in runs[0]:
        mine = min(run[measure] for run in runs)
        print(f"  {measure}: {' and '.join(f'{run[measure]:.2f} s' for run in runs)}")
        for peer, results in theirs.items():
            if measure in results:
                took, setting = results[measure]
                target = TARGETS[peer.split()[0]][measure]
                report(f"  against {peer}", took / mine, f"{took:.2f} s ({setting.label})", target)
