"""The runner for every model that mlx-lm implements, on its own networks and cache classes."""
