"""Compiling grammars in a process of their own, to learn whether the kernel can afford to.

llguidance is native code that nothing can interrupt. Some short schemas overflow its stack, and others take it minutes
and gigabytes. Only a process can be stopped, or can crash, without harm.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import llguidance
import psutil

MAX_CPU_SECONDS = 0.7
MAX_MEGABYTES = 150
_POLL_SECONDS = 0.01


class TooCostlyError(ValueError):
    """The trial was stopped, or crashed."""


def errors_of(grammars: list[str]) -> list[str]:
    """llguidance's complaint about each grammar, which is empty if it has none. Raises TooCostlyError."""
    # With -I and -S, Python starts in milliseconds, and no file in the user's folder can shadow a module.
    program, packages = Path(__file__).with_name("grammar_trial_program.py"), Path(llguidance.__file__).parents[1]
    command = [sys.executable, "-I", "-S", str(program), str(packages)]
    with tempfile.TemporaryFile() as given:
        given.write(json.dumps(grammars).encode())
        given.seek(0)
        # In a session of its own, it does not get the interrupts that Jupyter sends to the kernel's group.
        trial = subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        )
    with trial:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, _ = trial.communicate(timeout=_POLL_SECONDS)
                    break
                with suppress(psutil.Error):  # It may have ended just now.
                    process = psutil.Process(trial.pid)
                    if sum(process.cpu_times()[:2]) > MAX_CPU_SECONDS:
                        raise TooCostlyError(f"compiling it takes more than the limit of {MAX_CPU_SECONDS} s")
                    if process.memory_info().rss > MAX_MEGABYTES * 10**6:
                        raise TooCostlyError(f"compiling it takes more than the limit of {MAX_MEGABYTES} MB")
        finally:
            trial.kill()
    if trial.returncode or not output:
        raise TooCostlyError(f"the grammar compiler crashed on it (status {trial.returncode})")
    return list(json.loads(output))
