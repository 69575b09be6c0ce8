"""The tuned path for MLX on Linux CPUs. Metal and CUDA never use it."""
