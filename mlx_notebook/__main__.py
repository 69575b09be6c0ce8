"""`python -m mlx_notebook` is the `mlx-notebook` command."""

from .cli.main import main

raise SystemExit(main())
