"""Loading weights, in the precision that is fastest on the device."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, get_total_parameters, load_adapters

from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import ModelFiles
from mlx_notebook.engine.runners.building.lazy_network import load_lazily
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.engine.runners.mlx_lm.vision import SeeingNetwork
from mlx_notebook.formatting import size

# Weights may take this share of free memory in float32. The rest is for caches and conversion.
FLOAT32_SHARE = 0.6


def load_weights(files: ModelFiles) -> tuple[Any, str]:
    """The network, and a notice for the user, which is empty unless it will be slower than it could be."""
    wants_float32 = tuning().is_on  # Only float32 products reach the tuned kernels.
    network = SeeingNetwork(files) if files.sight else load_lazily(files)
    tuning().patch_mlx_for(network)
    notice = ""
    if wants_float32:
        needed = 4 * get_total_parameters(network)
        if needed <= device().free_bytes() * FLOAT32_SHARE:
            network.set_dtype(mx.float32)
            # The type is set a second time because mxfp4 weights always unpack to bfloat16.
            dequantize_model(network).set_dtype(mx.float32)
        else:
            notice = (
                f"Replies will be slow: {files.spec.name} needs {size(needed)} in float32, the only precision "
                "that is fast on a CPU, and there is too little free memory. Use a smaller model."
            )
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
