"""Choosing the runner for a model."""

from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.cpu.kernels import NoKernels, native_kernels
from mlx_notebook.engine.runners.fused.packing import UnsupportedError
from mlx_notebook.engine.runners.fused.runner import FusedRunner
from mlx_notebook.engine.runners.mlx_lm.runner import MlxLmRunner
from mlx_notebook.engine.runners.protocol import Runner


def load_runner(files: ModelFiles) -> Runner:
    """Load a model's weights. This is the only way in which the scheduler reaches a particular runner."""
    if isinstance(kernels := native_kernels(), NoKernels):
        return MlxLmRunner(files, kernels.reason)
    try:
        return FusedRunner(files, kernels)
    except UnsupportedError as lacking:
        reason = f"the fused runner does not implement {lacking}"
    return MlxLmRunner(files, reason)
