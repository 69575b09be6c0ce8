"""Putting the native kernels under MLX for the mlx-lm runner, for as long as it has a model loaded."""

import ctypes
import functools
import importlib.util
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

import mlx.core as mx

from mlx_notebook.engine.runners.cpu.kernels import NoKernels, native_kernels, slow_notice
from mlx_notebook.engine.runners.cpu.operations import Operations


class Tuning:
    """The patches change the one mlx that the process has, so use `tuning()`, which gives their one owner."""

    def __init__(self) -> None:
        self.operations: Operations | None = None
        self.notice = ""  # why the path is off although it applies, for the user
        self._lock = threading.RLock()
        self._users = 0
        self._patches = ExitStack()
        if isinstance(kernels := native_kernels(), NoKernels):
            self.notice = kernels.notice
            return
        self._library = kernels.library
        try:
            _give_blas(self._library)
            with _redirected_products(self._library):
                self.operations = Operations(self._library)
        except OSError as error:
            self.notice = slow_notice(str(error))

    @property
    def is_on(self) -> bool:
        return self.operations is not None

    def patch_mlx_for(self, network: object) -> None:
        """Keep MLX patched, if the path is on, until this network and every other that asked has been freed."""
        if self.operations is None:
            return
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._patches.enter_context(_redirected_products(self._library))
                self._patches.enter_context(self.operations.installed())
                # On a CPU, mx.compile runs g++ for seconds and gains nothing.
                if is_compile_enabled():
                    mx.disable_compile()
                    self._patches.callback(mx.enable_compile)
        weakref.finalize(network, self._release).atexit = False

    def fast_operations(self) -> AbstractContextManager[None]:
        """Within it, networks that this thread calls use the native attention and sigmoid, if MLX is patched."""
        return self.operations.active() if self.operations else nullcontext()

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._patches.close()


@functools.cache
def tuning() -> Tuning:
    return Tuning()


def is_compile_enabled() -> bool:
    """MLX has no way to ask. But a compiled function is traced only once, and is built only when evaluated."""
    calls: list[None] = []

    def negate(array: mx.array) -> mx.array:
        calls.append(None)
        return -array

    compiled = mx.compile(negate)
    for _ in range(3):  # The first compiled function of a thread is traced twice.
        compiled(mx.array(0.0))
    return len(calls) < 3


def _give_blas(library: ctypes.CDLL) -> None:
    # Importing the package would load it globally, and take over SciPy's copy of the same symbols.
    package = importlib.util.find_spec("scipy_openblas32")
    if package is None or package.origin is None:
        raise OSError("OpenBLAS is missing. Run `pip install scipy-openblas32`")
    blas = ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libscipy_openblas.so"))
    # Our own pool divides the work between the cores, so OpenBLAS's threads would only compete with it.
    blas.scipy_openblas_set_num_threads(1)
    library.use_blas(blas.scipy_cblas_sgemm, blas.scipy_cblas_sgemv)


@contextmanager
def _redirected_products(library: ctypes.CDLL) -> Iterator[None]:
    """Within it, MLX's float32 matrix products go to native/mlx/matmul.c."""
    library.redirect_import.restype = ctypes.c_void_p
    if not (original := library.redirect_import(b"cblas_sgemm", library.tuned_sgemm)):
        raise OSError("this build of MLX does not call a BLAS library. Install mlx[cpu] with pip")
    pointer = ctypes.c_void_p(original)  # It is made now, since the block may end as Python tears its modules down.
    try:
        yield
    finally:
        library.redirect_import(b"cblas_sgemm", pointer)
