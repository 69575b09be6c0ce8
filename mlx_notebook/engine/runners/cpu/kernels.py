"""Loading the native kernels and putting them under MLX's matrix products."""

import ctypes
import importlib.util
import os
import platform
from pathlib import Path

import platformdirs

from mlx_notebook.engine.runners.cpu import compiler


def load() -> ctypes.CDLL:
    """Tune the mlx that is already imported. Raises OSError with the cause and the remedy."""
    if platform.machine() == "x86_64" and not {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        raise OSError("this processor lacks AVX2. Use a newer machine, or replay a recording")
    blas = _open_blas()
    kernels = ctypes.CDLL(str(_find_kernels()))
    kernels.use_blas(blas.scipy_cblas_sgemm, blas.scipy_cblas_sgemv)
    if not kernels.redirect_import(b"cblas_sgemm", kernels.tuned_sgemm):
        raise OSError("this build of MLX does not call a BLAS library. Install mlx[cpu] with pip")
    kernels.start_pool(_thread_count())
    return kernels


def _find_kernels() -> Path:
    cache = platformdirs.user_cache_path("mlx_notebook")
    for folder in (Path(__file__).parent, cache):
        if (path := folder / compiler.library_name()).exists():
            return path
    try:
        # A wheel that was built on macOS has no kernels, and an edit to the C sources outdates them.
        return compiler.build(cache)
    except OSError as error:
        raise OSError(f"its kernels are not built and {error}. Run `pip install ziglang`") from None


def _open_blas() -> ctypes.CDLL:
    # Importing the package would load it globally, and take over SciPy's copy of the same symbols.
    package = importlib.util.find_spec("scipy_openblas32")
    if package is None or package.origin is None:
        raise OSError("OpenBLAS is missing. Run `pip install scipy-openblas32`")
    blas = ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libscipy_openblas.so"))
    # Our own pool divides the work between the cores, so OpenBLAS's threads would only compete with it.
    blas.scipy_openblas_set_num_threads(1)
    return blas


def _thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        return int(asked)
    # Decoding is bound by memory bandwidth, which a few cores saturate.
    return min(len(os.sched_getaffinity(0)), 8)  # type: ignore[attr-defined,unused-ignore]
