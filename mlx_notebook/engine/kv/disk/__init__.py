"""KV in files, which outlives the process. Nothing here touches MLX, so it can run beside the engine's thread."""
