"""The `mlx-notebook` command."""
