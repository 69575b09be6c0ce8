"""A sweep's results and rows in SQLite: in a database of its own, and in the folder where runs are kept."""
