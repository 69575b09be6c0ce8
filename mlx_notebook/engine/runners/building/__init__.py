"""Building a network from mlx-lm's code, so that it computes what transformers does with the same files."""
