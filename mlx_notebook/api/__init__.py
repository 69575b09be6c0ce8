"""The Python API: `Session`, `Sweep` and the functions that the package exports."""
