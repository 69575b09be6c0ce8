"""Values that every layer shares. Nothing here imports more than the standard library."""
