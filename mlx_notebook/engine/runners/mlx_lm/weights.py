"""Loading weights, in the precision that is fastest on the device."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import load_adapters

from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.lazy_network import load_lazily
from mlx_notebook.engine.runners.cpu.precision import make_fast


def load_weights(files: ModelFiles) -> tuple[Any, str]:
    """The network, and a notice for the user, which is empty unless it will be slower than it could be."""
    network = load_lazily(files)
    notice = make_fast(network, files.spec.name)
    if files.adapter:
        network = load_adapters(network, str(files.adapter))
    network.eval()
    # Evaluating only parameters() would leave the rope tables lazy.
    mx.eval(network.state)
    return network, notice


def weight_bytes(network: Any) -> int:
    return sum(array.nbytes for _, array in tree_flatten(network.parameters()))


def precision(network: Any) -> str:
    if _is_quantised(network):
        return "quantised"
    largest = max((array for _, array in tree_flatten(network.parameters())), key=lambda array: array.size)
    return str(largest.dtype).rpartition(".")[2]


def _is_quantised(network: nn.Module) -> bool:
    return any(hasattr(module, "bits") for module in network.modules())
