"""Choosing the runner for a model."""

from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.mlx_lm.runner import MlxLmRunner
from mlx_notebook.engine.runners.protocol import Runner


def load_runner(files: ModelFiles) -> Runner:
    """Load a model's weights. This is the only way in which the scheduler reaches a particular runner."""
    return MlxLmRunner(files)
