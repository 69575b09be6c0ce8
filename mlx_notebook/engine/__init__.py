"""Messages and options in, plain events out. The only package that imports mlx or mlx_lm."""
