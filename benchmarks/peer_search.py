"""Finding llama-server's best setting for a workload, without running a loser to its end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.peer_servers import PATIENCE, PeerFailedError, Setting

# A setting that takes at most this many times the best may yet win on another run, or on a larger model.
CLOSE = 1.1


@dataclass(frozen=True)
class Trial:
    """One run of a workload: the seconds of each of its measures, and the server's peak memory in bytes."""

    setting: Setting
    seconds: dict[str, float]
    peak_memory: int
    peer: str = ""


def search(
    settings: list[Setting], attempt: Callable[[Setting, float], Trial], abandon: bool, rivals: Sequence[Trial] = ()
) -> list[Trial]:
    """Try each setting in turn, and return the trials that finished.

    `attempt` is given a limit in seconds, at which it raises TimeoutError. With `abandon`, which suits a workload
    of one measure, that limit is just above the best time so far, which may be among another peer's `rivals`.
    """
    trials: list[Trial] = []
    for setting in settings:
        times = [took for trial in (*rivals, *trials) for took in trial.seconds.values()]
        limit = CLOSE * min(times) if abandon and times else PATIENCE
        try:
            trials.append(attempt(setting, limit))
            outcome = ", ".join(f"{measure.lower()} {took:.3f} s" for measure, took in trials[-1].seconds.items())
        except TimeoutError:
            outcome = f"abandoned after {limit:.3f} s"
        except PeerFailedError as error:
            outcome = f"FAILED, as {error}"
        print(f"      {setting}: {outcome}", flush=True)
    return trials


def best(trials: list[Trial], measure: str) -> Trial:
    return min(trials, key=lambda trial: trial.seconds[measure])


def contenders(trials: list[Trial]) -> list[Setting]:
    """The settings that won a measure or came close, the fastest first."""

    def is_close(trial: Trial) -> bool:
        return any(took <= CLOSE * best(trials, name).seconds[name] for name, took in trial.seconds.items())

    ranked = sorted(filter(is_close, trials), key=lambda trial: sum(trial.seconds.values()))
    return list(dict.fromkeys(trial.setting for trial in ranked))
