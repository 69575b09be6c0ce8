"""Following the variables, files and defaults that replies read, from one cell's run to the next."""
