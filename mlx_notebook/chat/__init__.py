"""Sessions, replies, prompts, sweeps and recordings. No IPython and no mlx."""
