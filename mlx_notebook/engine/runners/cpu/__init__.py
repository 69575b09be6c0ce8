"""Native kernels that speed up MLX's operations on Linux CPUs. Metal and CUDA never use them."""
