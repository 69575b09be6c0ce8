"""`python -m mlx_notebook` is the `mlx-notebook` command."""

from mlx_notebook.cli.main import main

raise SystemExit(main())
