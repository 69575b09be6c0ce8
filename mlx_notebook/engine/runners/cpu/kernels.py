"""Loading the native kernels in the form that suits this processor. Doing so changes nothing in MLX."""

import ctypes
import functools
import math
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from mlx_notebook.engine.decoding.logits import use_log_sum_exp
from mlx_notebook.engine.decoding.noise import LUCKY_BITS, Contenders, Noise, use_contenders
from mlx_notebook.engine.loading.control_groups import core_quota
from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.runners.cpu import compiler

TUNING_SWITCH = "MLX_NOTEBOOK_TUNE_CPU"
# Decoding is bound by memory bandwidth, and past this many threads a small model's steps are mostly waiting.
MAX_DEFAULT_THREADS = 16


@dataclass(frozen=True)
class Kernels:
    library: ctypes.CDLL
    form: str
    threads: int


@dataclass(frozen=True)
class NoKernels:
    reason: str
    is_a_fault: bool = False  # whether they should have been there, so that the user must be told

    @property
    def notice(self) -> str:
        return slow_notice(self.reason) if self.is_a_fault else ""


def slow_notice(reason: str) -> str:
    return f"Replies will be slow, as the tuned CPU path is off: {reason}, then restart."


@functools.cache
def native_kernels() -> Kernels | NoKernels:
    """The process's one copy of the kernels. The first call may compile them.

    That call also starts their threads, and has decoding use them.
    """
    if not device().is_cpu or sys.platform != "linux":
        return NoKernels("the fused runner is for Linux CPUs")
    if os.environ.get(TUNING_SWITCH) == "0":
        return NoKernels(f"{TUNING_SWITCH} is 0")
    try:
        form = best_form()
        kernels = load(find_library(form), form, thread_count())
    except OSError as error:
        return NoKernels(str(error), is_a_fault=True)
    _lend_to_decoding(kernels.library)
    return kernels


def _lend_to_decoding(library: ctypes.CDLL) -> None:
    # This kind of function keeps the GIL. Getting it back could take a hundred times as long as the call.
    function, address, count = ctypes.PYFUNCTYPE, ctypes.c_void_p, ctypes.c_int
    log_sum_exp = function(ctypes.c_float, address, count)(("log_sum_exp", library))
    types = *[ctypes.c_uint64] * 3, address, count, ctypes.c_float, ctypes.c_float, ctypes.c_uint32, address, address
    find = function(count, *types)(("find_contenders", library))

    def contenders(noise: Noise, position: int, logits: np.ndarray, lowest: float, near: float) -> Contenders:
        logits, (ids, bits) = np.ascontiguousarray(logits, np.float32), np.empty((2, logits.size), np.uint32)
        given = noise.seed, noise.turn, position, logits.ctypes.data, logits.size, lowest, near, LUCKY_BITS
        found = find(*given, ids.ctypes.data, bits.ctypes.data)
        return ids[:found], bits[:found]

    use_log_sum_exp(lambda logits: log_sum_exp(logits.ctypes.data, logits.size))
    use_contenders(contenders)


def device_name() -> str:
    """The device as `%chat status` shows it."""
    return f"{device().name} (tuned)" if isinstance(native_kernels(), Kernels) else device().name


def usable_forms() -> list[compiler.Form]:
    """The forms that this processor can run, the fastest first."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [form for form in compiler.FORMS.get(platform.machine(), ()) if features.issuperset(form.needs)]


def best_form() -> compiler.Form:
    if not (forms := usable_forms()):
        raise OSError("this processor lacks AVX2. Use a newer machine, or replay a recording")
    return forms[0]


def find_library(form: compiler.Form) -> Path:
    if (installed := Path(__file__).with_name(compiler.library_name(form))).exists():
        return installed
    try:
        # A wheel that was built on macOS has no kernels, and an edit to the C sources outdates them.
        return compiler.build(platformdirs.user_cache_path("mlx_notebook"), form)
    except OSError as error:
        raise OSError(f"its kernels are not built and {error}. Run `pip install ziglang`") from None


def load(path: Path, form: compiler.Form, threads: int) -> Kernels:
    """Open a library and start its threads. Do it only once for each file."""
    library = ctypes.CDLL(str(path))
    return Kernels(library, form.name, library.start_pool(threads))


def thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    cores = len(os.sched_getaffinity(0))  # type: ignore[attr-defined,unused-ignore]
    # A container sees all of its host's cores, but is paused whenever it uses more than its quota.
    return math.ceil(min(cores, core_quota(), MAX_DEFAULT_THREADS))
