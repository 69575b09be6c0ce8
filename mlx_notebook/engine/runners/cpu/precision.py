"""Putting an MLX network in the precision that is fastest on the device."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import dequantize_model, get_total_parameters

from mlx_notebook.engine.loading.device import device
from mlx_notebook.engine.runners.cpu.tuning import tuning
from mlx_notebook.formatting import size

# Weights may take this share of free memory in float32. The rest is for caches and conversion.
FLOAT32_SHARE = 0.6


def make_fast(network: nn.Module, name: str) -> str:
    """Returns a notice for the user, which is empty unless the network will be slower than it could be."""
    tuning().patch_mlx_for(network)
    if not tuning().is_on:
        return ""
    # Only float32 products reach the tuned kernels.
    if (needed := 4 * get_total_parameters(network)) > device().free_bytes() * FLOAT32_SHARE:
        return (
            f"Replies will be slow: {name} needs {size(needed)} in float32, the only precision "
            "that is fast on a CPU, and there is too little free memory. Use a smaller model."
        )
    network.set_dtype(mx.float32)
    # The type is set a second time because mxfp4 weights always unpack to bfloat16.
    dequantize_model(network).set_dtype(mx.float32)
    return ""
