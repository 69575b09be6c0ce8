"""Sessions, turns, replies and sweeps. Nothing here imports IPython or mlx."""
