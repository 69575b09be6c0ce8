"""Native kernels for Linux CPUs: the fused runner's, and those that speed up MLX. Metal and CUDA never use them."""
