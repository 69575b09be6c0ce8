"""Building mlx-lm's network for a model, which is where both runners start."""

from typing import Any

from mlx_lm.utils import load_model

from mlx_notebook.engine.loading.config_meaning import corrections, window_of_every_layer
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.loading.weight_files import read_header


def load_lazily(files: ModelFiles) -> tuple[Any, dict[str, Any]]:
    """The network, whose weights are checked but not yet read, and the config that it was built from."""
    tensor_names = {name for path in files.weight_files for name in read_header(path)}
    network, config = load_model(
        files.folder,
        lazy=True,
        model_config=corrections(files.config, tensor_names),
        trust_remote_code=files.trust_remote_code,
    )
    if window_of_every_layer(config) and not config.get("model_file"):
        # This cannot be done through `layer_types`, since mlx-lm wants at least one layer without a window there.
        network.model.swa_idx = 0
        for layer in network.layers:
            layer.use_sliding = True
    return network, config
