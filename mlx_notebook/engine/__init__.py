"""The local back end, which turns requests into events. The only package that imports mlx or mlx_lm."""
