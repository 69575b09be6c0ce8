"""Loading weights, in the precision that is fastest on the device."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, get_total_parameters, load_adapters, load_model

from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.loading.model_files import Source
from mlx_notebook.formatting import size

# Weights may take this share of free memory in float32. The rest is for caches and conversion.
FLOAT32_SHARE = 0.6


def load_weights(source: Source) -> tuple[Any, str]:
    """The network, and a notice when it will be slower than it could be."""
    network, _ = load_model(source.folder, lazy=True, trust_remote_code=source.trust_remote_code)
    notice = ""
    if device().tuned:
        # Only float32 products reach BLAS.
        needed = 4 * get_total_parameters(network)
        if needed <= device().free_bytes() * FLOAT32_SHARE:
            network.set_dtype(mx.float32)
            dequantize_model(network).set_dtype(mx.float32)  # again, as mxfp4 unpacks to bfloat16
        else:
            notice = (
                f"Replies will be slow: {source.spec.name} needs {size(needed)} in float32, the only precision "
                "that is fast on a CPU, and there is too little free memory. Use a smaller model."
            )
    if source.adapter:
        network = load_adapters(network, str(source.adapter))
    network.eval()
    mx.eval(network.state)  # parameters() alone would leave the rope tables lazy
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
