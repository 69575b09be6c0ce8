"""The runner for llama-shaped models on Linux CPUs. Its whole forward pass is one call to cpu/native/fused/."""
