"""Sweeps: one template, sent once for each row of a table."""
