"""`mlx-notebook diff`: what changed in a notebook's prompts since a git revision, and what that did."""
