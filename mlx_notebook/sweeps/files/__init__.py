"""Saved sweeps."""
